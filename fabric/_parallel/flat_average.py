"""Averaging gradients over the ranks in flat buffers, where DDP has not done so during the backward pass."""

import torch
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private
from fabric._core.tensors.flat import buckets, flatten, unflatten
from fabric._core.tensors.shards import to_local


@torch.no_grad()
def average(parameters: list[Tensor], comm: Communicator) -> None:
    """Make one all-reduce for each bucket of parameters."""
    for bucket in buckets(parameters):
        _average_bucket(bucket, comm)


def _average_bucket(parameters: list[Tensor], comm: Communicator) -> None:
    unused = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
    grads = [_dense_grad(parameter) for parameter in parameters]
    values = [to_local(grad) for grad in grads]
    # A flag for each parameter travels with the gradients, so that one that no rank used can keep a gradient of None.
    used = values[0].new_ones(len(parameters))
    for index in unused:
        used[index].zero_()
    flat = flatten([*values, used])
    comm.average_(flat)
    *averages, used = unflatten(flat, [*values, used])
    torch_private.foreach_copy_(values, averages)

    for parameter, grad in zip(parameters, grads, strict=True):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = grad.to_sparse(1)
    if unused:  # reading the flags waits for the device, so it is done only when it must be
        comm.flush_graph()
        used_anywhere = used.tolist()
        for index in unused:
            parameters[index].grad = grads[index] if used_anywhere[index] else None


def _dense_grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return torch.zeros_like(parameter)
    return parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
