"""Small helpers for a training script."""

from functools import partial
from typing import TYPE_CHECKING

from fabric._lightning import find_name
from fabric._report.report import Report
from fabric.utilities._peak_flops import peak_flops as peak_flops
from fabric.utilities.data import AttributeDict, move_data_to_device, suggested_max_num_workers
from fabric.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn
from fabric.utilities.throughput import Throughput, ThroughputMonitor, measure_flops

__all__ = [
    "AttributeDict",
    "Report",
    "Throughput",
    "ThroughputMonitor",
    "measure_flops",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
    "suggested_max_num_workers",
]

if TYPE_CHECKING:  # Lightning's names, which are imported on first use
    from lightning_utilities.core.enums import StrEnum

    from fabric._core.seeds import seed_everything as seed_everything
    from fabric._lightning.rank_zero import disable_possible_user_warnings as disable_possible_user_warnings
    from fabric._lightning.rank_zero import rank_zero_deprecation as rank_zero_deprecation
    from fabric._lightning.utilities import is_shared_filesystem as is_shared_filesystem
    from fabric.utilities.load import _lazy_load as _lazy_load

    LightningEnum = StrEnum
else:
    __getattr__ = partial(find_name, __name__)
