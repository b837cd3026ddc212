"""Collectives in a job whose other ranks are all like this one, and the bytes that a ring would send for them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric._core.tensors.operator_arguments import tensors_in
from fabric._estimate import torch_private
from fabric._estimate.tensors.arguments import by_name

# By the start of an operator's name: how many times a rank sends its input's size, in a group of n.
_TIMES_SENT: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "allgather": lambda n: n - 1,
    "reduce": lambda n: (n - 1) / n,
    "alltoall": lambda n: (n - 1) / n,
    "broadcast": lambda n: (n - 1) / n,
    "scatter": lambda n: (n - 1) / n,
    "gather": lambda n: 1,
    "send": lambda n: 1,
}


def bytes_sent(operator: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """For an operator of c10d, or one of the functional collectives that DTensor uses."""
    name = operator.__name__.replace("_", "")
    times = next((times for start, times in _TIMES_SENT.items() if name.startswith(start)), None)
    if times is None:
        return 0
    if operator.namespace == "c10d":
        size, inputs = _group_of(args).size(), _inputs_of(args)
    else:
        group = by_name(operator, args, kwargs)["group_name"]
        size, inputs = torch_private.group_named(group).size(), tensors_in(args[0])
    return int(times(size) * sum(tensor.nbytes for tensor in inputs)) if size > 1 else 0


def echo(operator: Any, args: Any, copy: Callable[[Tensor, Tensor], object]) -> Any:
    """Run an operator of c10d as if each rank had given this rank's tensors. A reduction changes no value."""
    outputs, inputs = tensors_in(args[0]), _inputs_of(args)
    if inputs and outputs and inputs[0] is not outputs[0]:
        for position, output in enumerate(outputs):
            source = inputs[position % len(inputs)]
            if output.is_contiguous() and source.is_contiguous() and output.numel() and source.numel():
                _repeat_into(output.view(-1), source.view(-1), copy)
    work = torch_private.finished_work()
    returned = torch_private.result_count(operator)
    return (args[0], work) if returned == 2 else work if returned else None


def _repeat_into(output: Tensor, source: Tensor, copy: Callable[[Tensor, Tensor], object]) -> None:
    source = source[: len(output)]
    if source.data_ptr() == output.data_ptr():  # FSDP gathers into the tensor that holds its own shard
        output = output[len(source) :]
    repeats = len(output) // len(source)
    copy(output[: repeats * len(source)].view(repeats, len(source)), source)


def _group_of(args: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))


def _inputs_of(args: Any) -> list[Tensor]:
    """An operator of c10d takes outputs and then inputs, or only tensors that it changes in place."""
    return tensors_in(args[1]) or tensors_in(args[0])
