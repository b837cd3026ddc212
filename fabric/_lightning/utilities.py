"""Lightning's small helpers, type aliases and flags that programs import."""

import os
import secrets
import socket
import sys
import time
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fabric._checkpoint.storage import StoragePath
from fabric._core import seeds, tree
from fabric._core.config import whole_number
from fabric._core.optional import installed_version
from fabric._core.torch_private import uncompiled
from fabric._data.loader import FabricLoader
from fabric._data.nested import sized_len
from fabric._step.module import FabricModule
from fabric._step.optimizer import FabricOptimizer
from fabric.accelerators import accelerator_named
from fabric.errors import ConfigError, LaunchError
from fabric.plugins import ClusterEnvironment, Precision
from fabric.strategies import Strategy
from fabric.utilities import peak_flops, rank_zero_only

_PATH: TypeAlias = str | Path
_DEVICE: TypeAlias = torch.device | str | int
_PLUGIN_INPUT: TypeAlias = Precision | ClusterEnvironment

TORCH_IS_RECENT = True
"""Lightning's flags ask for torch 2.6 at most, and fabric needs 2.9."""
_IS_WINDOWS = sys.platform == "win32"
_XLA_AVAILABLE = installed_version("torch_xla") is not None
_TENSORBOARD_AVAILABLE = installed_version("tensorboard") is not None
_BITSANDBYTES_AVAILABLE = installed_version("bitsandbytes") is not None


def _is_using_cli() -> bool:
    """Whether `fabric run` has started this process."""
    return os.environ.get("LT_CLI_USED") == "1"


def _unwrap_objects(collection: Any) -> Any:
    """Replace each set-up module, optimizer and loader in a nested collection with the original."""

    def unwrap(_: tree.Path, value: Any) -> Any:
        if isinstance(wrapper := uncompiled(value), FabricModule):
            return wrapper.module
        if isinstance(value, FabricOptimizer):
            return value._fabric_record.optimizer
        return value._original if isinstance(value, FabricLoader) else value

    return tree.map_leaves(unwrap, collection)


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The indices of that many GPUs, or of all, that no other process has locked. This initializes CUDA."""
    present = torch.cuda.device_count()
    if num_devices == 0:
        return []
    if not present or (num_devices != -1 and whole_number("num_devices", num_devices) > present):
        raise ConfigError(f"num_devices={num_devices} was asked for, but this machine has {present} CUDA device(s).")
    usable = []
    for index in range(present):
        try:
            torch.zeros((), device=torch.device("cuda", index))
        except RuntimeError:  # it is in exclusive mode, or full
            continue
        usable.append(index)
        if len(usable) == num_devices:
            return usable
    if num_devices != -1:
        raise LaunchError(f"num_devices={num_devices} was asked for, but only {usable} are free. Ask for fewer.")
    return usable


def get_available_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak FLOP/s in `dtype`, or None if that is not known."""
    return peak_flops(accelerator_named(device.type).model(device), dtype)


def is_shared_filesystem(strategy: Strategy, path: _PATH | None = None, timeout: float = 3) -> bool:
    """Whether all ranks see the same files at `path`, by default the working directory. All ranks must call this."""
    if strategy.world_size == 1 or (path is not None and not StoragePath.of(path).local):
        return True
    comm, own = strategy.comm, Path(path or ".").expanduser().resolve()
    with comm.call("is_shared_filesystem"):
        paths, exist = zip(*comm.all_gather_object((own, own.exists())), strict=True)
        if len(set(paths)) > 1:
            return False
        if not all(exist):
            raise FileNotFoundError(f"{own} does not exist on rank {exist.index(False)}. Give a path that all have.")
        probe = (own.parent if own.is_file() else own) / comm.broadcast(f".fabric-probe-{secrets.token_hex(4)}")
        comm.run_or_raise_all(probe.touch if comm.rank == 0 else lambda: None)
        try:
            deadline = time.monotonic() + timeout
            while not probe.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            return all(comm.all_gather_object(probe.exists()))
        finally:
            if comm.rank == 0:
                probe.unlink()


def get_filesystem(path: _PATH, **kwargs: Any) -> Any:
    """The fsspec file system of a path or URL."""
    from fsspec.core import url_to_fs

    return url_to_fs(str(path), **kwargs)[0]


def find_free_network_port() -> int:
    """A port that is free on this machine now."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def convert_to_tensors(data: Any, device: _DEVICE) -> Any:
    """Turn the numbers and NumPy arrays of a nested collection into tensors, and move all of it to `device`."""

    def convert(_: tree.Path, value: Any) -> Any:
        return torch.as_tensor(value) if isinstance(value, int | float | np.ndarray) else value

    return tree.move(tree.map_leaves(convert, data), torch.device(device))


def convert_tensors_to_scalars(data: Any) -> Any:
    """Turn the tensors of a nested collection, each of one element, into numbers."""

    def convert(tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            raise ConfigError(f"A tensor of shape {list(tensor.shape)} is not one number. Reduce it, as to its mean.")
        return tensor.item()

    return tree.map_tensors(convert, data)


def has_iterable_dataset(dataloader: object) -> bool:
    """Whether a loader reads a stream."""
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def has_len(dataloader: object) -> bool:
    """Whether `len` works on it."""
    return sized_len(dataloader) is not None


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """A `worker_init_fn` that gives each worker of each rank its own seed for Python, NumPy and torch."""
    seeds.seed_host(seeds.derive(torch.initial_seed(), worker_id, rank_zero_only.rank if rank is None else rank))
