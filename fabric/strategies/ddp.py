"""Data parallelism through torch's DDP."""

import copy
import inspect
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from fabric._parallel.grad_sync import AllReduceGradSync, GradSync
from fabric._parallel.replicated.buckets import new_buckets
from fabric._parallel.replicated.ddp import DDPGradSync
from fabric.errors import ConfigError
from fabric.strategies.strategy import Strategy

_BUFFER_FLAGS = ("broadcast_buffers", "forward_sync_buffers")  # torch 2.13 renamed it
_REFUSED = {
    "device_mesh": "The model is replicated over all ranks. ModelParallelStrategy has a mesh.",
    "init_sync": "All ranks always start from rank 0's weights.",
    "mixed_precision": "Pass `precision` to Fabric.",
    "delay_all_reduce_named_params": "Use overlap=False.",
    "param_to_hook_all_reduce": "Use overlap=False.",
}


class DDPStrategy(Strategy):
    """Every rank holds the whole model, and gradients are averaged.

    Args:
        process_group_backend: By default the device's own, such as `"nccl"` on CUDA and `"gloo"` on the CPU.
        timeout: How long a rank waits for a slow one. 30 minutes by default.
        start_method: `"popen"` runs the script again for each rank. `"spawn"`, `"fork"` and `"forkserver"` need
            `launch(function)`.
        overlap: Reduce during backward, through torch's DDP. With False, reduce once after it.
        process_group: Train on these ranks alone, such as the learners beside an actor. Set-up, gradients, loaders and
            the checkpoints of set-up objects then involve only them. Ranks and collectives stay those of the job.
        **kwargs: Arguments of `torch.nn.parallel.DistributedDataParallel`.

    Example:
        ```python
        fabric = Fabric(devices=2, strategy=DDPStrategy(bucket_cap_mb=100))
        ```
    """

    name = "ddp"
    _of_group: "DDPStrategy | None" = None

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: str = "popen",
        overlap: bool = True,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(process_group_backend, timeout, start_method)
        flags = [kwargs.pop(flag, True) for flag in _BUFFER_FLAGS]
        self._broadcast_buffers = False not in flags
        known = inspect.signature(DistributedDataParallel.__init__).parameters.keys() - _REFUSED.keys()
        others = {name: kwargs.pop(name) for name in list(kwargs) if name not in known}
        self._take_lightnings_arguments(others, _REFUSED, implied={"init_sync": True})
        if not overlap and kwargs.keys() - {"find_unused_parameters"}:
            raise ConfigError(
                f"overlap=False does not use torch's DDP, so {sorted(kwargs)} would do nothing. Remove it."
            )
        self.overlap, self._ddp_options = overlap, kwargs
        self._process_group, self.trains_on_all_ranks = process_group, process_group is None

    @override
    def for_models(self) -> Strategy:
        """With a `process_group`, a twin whose whole job is that group. Its ranks make the first call together."""
        if self.trains_on_all_ranks:
            return self
        if self._of_group is None:
            comm = self.comm.for_group(self._process_group)
            twin = copy.copy(self)
            twin.trains_on_all_ranks, twin._comm = True, comm
            twin.ranks = replace(self.ranks, global_rank=comm.rank, world_size=comm.size)
            twin._mesh = twin.make_mesh()
            self._of_group = twin
        return self._of_group

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        comm, options = self.comm, self._ddp_options
        if self.overlap and any(parameter.requires_grad for parameter in module.parameters()):
            buckets = new_buckets(module, comm)
            if buckets is not None:
                return DDPGradSync(module, comm, self._broadcast_buffers, buckets, options)
        return AllReduceGradSync(module, comm, self._broadcast_buffers)
