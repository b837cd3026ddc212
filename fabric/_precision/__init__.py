"""What a `Precision` does to a model: the dtypes of its weights, and the casts around its forward.

Each file is imported when it is first named, so `32-true` loads none.
"""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric._precision import casting, float8, library_dtypes, weight_dtypes

__all__ = ["casting", "float8", "library_dtypes", "weight_dtypes"]

import_on_first_use(__name__, {})
