"""Run your own PyTorch loop on CPU, CUDA or TPU, in one process or many."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use
from fabric._core.process import origin as _origin  # noqa: F401  # it notes the working directory, which may change
from fabric._version import __version__ as __version__

if TYPE_CHECKING:
    from fabric import accelerators as accelerators
    from fabric import errors as errors
    from fabric import fabric as fabric
    from fabric import loggers as loggers
    from fabric import plugins as plugins
    from fabric import strategies as strategies
    from fabric import utilities as utilities
    from fabric import wrappers as wrappers
    from fabric._core.process.seeds import seed_everything
    from fabric.fabric import Fabric
    from fabric.utilities.warnings import disable_possible_user_warnings as disable_possible_user_warnings
    from fabric.wrappers import is_wrapped

__all__ = ["Fabric", "is_wrapped", "seed_everything"]

import_on_first_use(
    __name__,
    {
        "Fabric": ".fabric",
        "disable_possible_user_warnings": ".utilities.warnings",
        "is_wrapped": ".wrappers",
        "seed_everything": "fabric._core.process.seeds",
    },
    lacking={
        **dict.fromkeys(
            ("Callback", "LightningDataModule", "LightningModule", "Trainer"),
            "It belongs to PyTorch Lightning, so keep importing it from `lightning`.",
        ),
        "pytorch": "PyTorch Lightning stays where it is: keep importing `lightning.pytorch`.",
    },
)
