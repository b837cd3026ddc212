"""Giving a model's batch-norm layers a forward that uses the global batch in training mode.

A layer keeps its class, its attributes and its state dict. It gets a `forward` of its own, and a `__getstate__` that
leaves both out again, so that a copy or a pickle is a plain torch module.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from fabric._core.process.log import logger
from fabric._core.tensors.torch_private import BatchNorm, check_batch_norm_input, is_exporting
from fabric._parallel.batch_norm.normalize import batch_norm
from fabric._parallel.batch_norm.statistics import Exchange
from fabric._parallel.mesh import Mesh

_SYNC = "_fabric_batch_norm"
_TORCHS_FORWARDS = (BatchNorm.forward, nn.SyncBatchNorm.forward)
_GLOBAL = "batch norm uses the global batch. To keep each rank's own statistics, pass sync_batchnorm=False to setup()"
_LOCAL = "batch norm uses each rank's own statistics ({}), so results depend on the number of ranks"


def set_up(module: nn.Module, mesh: Mesh, sync: bool, replicas_differ: bool) -> None:
    """Have the module's layers use the global batch or, without `sync`, undo that. All ranks call this together."""
    layers = {name: part for name, part in module.named_modules() if isinstance(part, BatchNorm)}
    is_enabled = sync and not replicas_differ
    for name, layer in layers.items():
        comm, job = mesh.data_comm, mesh.comm
        is_torchs_sync = isinstance(layer, nn.SyncBatchNorm)
        if is_enabled and is_torchs_sync and layer.process_group is not None:
            comm = job = mesh.comm.for_group(layer.process_group)
        # Left to itself, torch's layer would count tensor partners twice, and refuse the CPU.
        exchange = Exchange(comm, job, name) if is_enabled and (comm.size > 1 or is_torchs_sync) else None
        if is_synchronised(layer) or exchange is not None:
            (vars(layer).get(_SYNC) or _Sync(layer)).exchange = exchange

    if mesh.loss_count > 1 and mesh.comm.rank == 0:
        if is_enabled:
            _log_once(_GLOBAL, os.getpid())
        elif not all(isinstance(layer, nn.SyncBatchNorm) for layer in layers.values()):
            reason = "the strategy's replicas differ" if replicas_differ else "sync_batchnorm=False"
            _log_once(_LOCAL.format(reason), os.getpid())


def is_synchronised(layer: nn.Module) -> bool:
    """Whether this is a batch-norm layer that communicates in training mode."""
    return _SYNC in vars(layer) and vars(layer)[_SYNC].exchange is not None


@functools.cache
def _log_once(line: str, process: int) -> None:
    logger.info(line)


class _Sync:
    """What set-up adds to one layer."""

    def __init__(self, layer: BatchNorm) -> None:
        self.layer = layer
        self.exchange: Exchange | None = None
        self._users_forward = vars(layer).get("forward")
        self._own_forward = layer.forward
        self._is_torchs_forward = self._users_forward is None and type(layer).forward in _TORCHS_FORWARDS

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._forward(*args, **kwargs)

        vars(forward)["__wrapped__"] = layer.forward  # for `inspect.signature`, and for TorchScript to find the source
        vars(layer).update({_SYNC: self, "forward": forward, "__getstate__": self._plain_state})

    def _plain_state(self) -> dict[str, Any]:
        state = type(self.layer).__getstate__(self.layer)
        state = {name: value for name, value in state.items() if name not in (_SYNC, "forward", "__getstate__")}
        return state if self._users_forward is None else state | {"forward": self._users_forward}

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        layer, exchange = self.layer, self.exchange
        if exchange is None or not layer.training or is_exporting() or torch.jit.is_tracing():
            return self._own_forward(*args, **kwargs)
        if self._is_torchs_forward:
            return self._torchs_forward(*args, **kwargs)
        if not isinstance(layer, nn.SyncBatchNorm):
            with _ReplaceBatchNorm(functools.partial(_functional, exchange)):
                return self._own_forward(*args, **kwargs)
        layer.training = False  # only then does the forward that it inherits call F.batch_norm
        try:
            with _ReplaceBatchNorm(self._torchs_forward_in_place_of_functional):
                return self._own_forward(*args, **kwargs)
        finally:
            layer.training = True

    def _torchs_forward(self, input: Tensor) -> Tensor:
        """What torch's layers do in training mode, but without reading the number of batches from the device."""
        layer = self.layer
        assert self.exchange is not None
        check_batch_norm_input(layer, input)
        momentum: float | Tensor = layer.momentum or 0.0
        running_mean = running_var = None
        if layer.track_running_stats:
            running_mean, running_var = layer.running_mean, layer.running_var
            if layer.num_batches_tracked is not None:
                layer.num_batches_tracked.add_(1)
                if layer.momentum is None:  # a cumulative average
                    momentum = 1 / layer.num_batches_tracked.to(torch.promote_types(input.dtype, torch.float32))
        return batch_norm(
            self.exchange, input, running_mean, running_var, layer.weight, layer.bias, momentum, layer.eps
        )

    def _torchs_forward_in_place_of_functional(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._torchs_forward(input)


def _functional(
    exchange: Exchange,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` over the global batch."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return batch_norm(exchange, input, running_mean, running_var, weight, bias, momentum, eps)


class _ReplaceBatchNorm(TorchFunctionMode):
    """Open during one forward of a subclass that has its own, such as timm's, which adds an activation."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is F.batch_norm else func)(*args, **(kwargs or {}))
