"""Lightning's helpers and names for jobs of several ranks."""

import secrets
import time
from pathlib import Path

from torch.distributed import ReduceOp, group
from torch.distributed import is_initialized as _distributed_is_initialized

from fabric._core.config.lazy_names import explain_lacking
from fabric._storage.paths import StoragePath
from fabric.strategies import Strategy
from fabric.utilities.types import _PATH

__all__ = ["ReduceOp", "_distributed_is_initialized", "group", "is_shared_filesystem"]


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


explain_lacking(
    __name__,
    {
        **dict.fromkeys(
            ("_all_gather_ddp_if_available", "_gather_all_tensors"), "Use fabric.all_gather() or gather()."
        ),
        **dict.fromkeys(("_sync_ddp", "_sync_ddp_if_available"), "Use fabric.all_reduce()."),
        "DistributedSamplerWrapper": "Give your sampler to the DataLoader: fabric.setup_dataloaders() shards any.",
    },
)
