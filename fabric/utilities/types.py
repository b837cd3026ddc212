"""Lightning's names for types."""

from pathlib import Path
from typing import TypeAlias

import torch
from torch.distributed import ProcessGroup, ReduceOp
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

__all__ = [
    "_DEVICE",
    "_PATH",
    "CollectibleGroup",
    "LRScheduler",
    "Optimizable",
    "ProcessGroup",
    "ReduceOp",
    "Steppable",
]

CollectibleGroup: TypeAlias = ProcessGroup
Optimizable: TypeAlias = Optimizer
Steppable: TypeAlias = Optimizer
_DEVICE: TypeAlias = torch.device | str | int
_PATH: TypeAlias = str | Path
