"""Small helpers for a training script."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric._core.process.seeds import seed_everything as seed_everything
    from fabric._report.report import Report
    from fabric.utilities.apply_func import move_data_to_device
    from fabric.utilities.data import AttributeDict, suggested_max_num_workers
    from fabric.utilities.distributed import is_shared_filesystem as is_shared_filesystem
    from fabric.utilities.enums import LightningEnum as LightningEnum
    from fabric.utilities.load import _lazy_load as _lazy_load
    from fabric.utilities.rank_zero import rank_zero_deprecation as rank_zero_deprecation
    from fabric.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn
    from fabric.utilities.throughput import Throughput, ThroughputMonitor, measure_flops
    from fabric.utilities.warnings import disable_possible_user_warnings as disable_possible_user_warnings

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

import_on_first_use(
    __name__,
    {
        "AttributeDict": ".data",
        "LightningEnum": ".enums",
        "Report": "fabric._report.report",
        "Throughput": ".throughput",
        "ThroughputMonitor": ".throughput",
        "_lazy_load": ".load",
        "disable_possible_user_warnings": ".warnings",
        "is_shared_filesystem": ".distributed",
        "measure_flops": ".throughput",
        "move_data_to_device": ".apply_func",
        "rank_zero_deprecation": ".rank_zero",
        "rank_zero_info": ".rank_zero",
        "rank_zero_only": ".rank_zero",
        "rank_zero_warn": ".rank_zero",
        "seed_everything": "fabric._core.process.seeds",
        "suggested_max_num_workers": ".data",
    },
)
