"""The optimizer step of SlowMo: ranks step on their own, and meet every `period` steps for a slow momentum step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private
from fabric._core.tensors.flat import buckets, flatten, unflatten
from fabric._parallel.optimizers.step import OptimizerStep, parameters_of
from fabric._parallel.placement import persistent_buffers
from fabric.errors import UsageError


class SlowMoStep(OptimizerStep):
    """See `SlowMoStrategy` for the update rule."""

    may_skip_on_device = False  # a skipped step does not count towards the period
    needs_all_ranks = True

    def __init__(self, optimizer: Optimizer, comm: Communicator, period: int, momentum: float, slow_lr: float) -> None:
        super().__init__(optimizer)
        self._comm, self._period, self._momentum, self._slow_lr = comm, period, momentum, slow_lr
        self._steps = 0
        """The steps taken in this period."""
        self._starts: dict[int, Tensor] = {}
        """The trained parameters at the start of this period, by their index in the optimizer."""
        self._momenta: dict[int, Tensor] = {}

    @override
    def step(self, call_step: Callable[[], Any]) -> Any:
        if self._steps == 0:
            parameters = enumerate(parameters_of(self.optimizer))
            self._starts = {index: p.detach().clone() for index, p in parameters if p.requires_grad}
        result = call_step()
        self._steps += 1
        if self._steps >= self._period:
            self._steps = 0
            with self._comm.call("optimizer.step"), torch.no_grad():
                self._slow_step()
        return result

    @override
    def after_update_outside_step(self, method: str, used_gradients: bool) -> None:
        if used_gradients:
            raise UsageError(
                f"{type(self.optimizer).__name__}.{method}() has stepped the weights, but SlowMo counts its period "
                "in calls of optimizer.step(), so the ranks would never average their weights. Call step(), or use "
                "strategy='ddp'."
            )

    def _buffers(self) -> list[Tensor]:
        slots = [slot for module in self.modules for slot in persistent_buffers(module).values()]
        buffers = [getattr(owner, name) for owner, name in slots]
        return [buffer for buffer in buffers if buffer is not None]

    def _slow_step(self) -> None:
        parameters = parameters_of(self.optimizer)
        trained = [p for index, p in enumerate(parameters) if p.requires_grad or index in self._starts]
        _average([*trained, *filter(Tensor.is_floating_point, self._buffers())], self._comm)
        rates: list[Any] = [group.get("lr") for group in self.optimizer.param_groups for _ in group["params"]]
        for index, start in self._starts.items():
            parameter, rate = parameters[index], 1.0 if rates[index] is None else float(rates[index])
            if not rate:
                continue
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            momentum = (start.to(dtype) - parameter.to(dtype)) / rate
            if index in self._momenta:
                momentum.add_(self._momenta[index], alpha=self._momentum)
            parameter.copy_(start.to(dtype).sub_(momentum, alpha=self._slow_lr * rate))
            self._momenta[index] = momentum
        self._starts = {}

    @override
    def extra_state(self) -> tuple[Any, Any]:
        common = {"steps": self._steps, "starts": self._starts, "momenta": self._momenta}
        tensors = [tensor.detach() for tensor in (*parameters_of(self.optimizer), *self._buffers())]
        return common, {"tensors": tensors, "optimizer": self.optimizer.state_dict()}

    @override
    @torch.no_grad()
    def load_extra_state(self, common: Any, own: Any) -> None:
        parameters = parameters_of(self.optimizer)

        def on_device(saved: dict[int, Tensor]) -> dict[int, Tensor]:
            return {index: tensor.to(parameters[index].device, copy=True) for index, tensor in saved.items()}

        self._momenta = on_device(common["momenta"]) if common else {}
        if not own:  # on another number of ranks, a new period starts from the average
            self._steps, self._starts = 0, {}
            return
        self._steps, self._starts = common["steps"], on_device(common["starts"])
        for tensor, saved in zip((*parameters, *self._buffers()), own["tensors"], strict=True):
            tensor.copy_(saved)
        self.optimizer.load_state_dict(own["optimizer"])


def _average(tensors: Iterable[Tensor], comm: Communicator) -> None:
    for bucket in buckets(tensor.data for tensor in tensors):
        flat = flatten(bucket)
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        comm.average_(flat)
        torch_private.foreach_copy_(bucket, unflatten(flat, bucket))
