"""Batch norm's collectives as torch operators, so that `torch.compile` keeps a model in one graph."""

from typing import Any

import torch
from torch import Tensor

from fabric._parallel.batch_norm.statistics import EXCHANGES, Exchange

_TAGS = (torch.Tag.cudagraph_unsafe,)  # the host takes part in each call


def gather(row: Tensor, exchange: Exchange) -> Tensor:
    """`exchange.gather_with_gradient`, in a form that the compiler can trace."""
    return _gather(row, exchange.key, exchange.size)


@torch.library.custom_op("fabric::gather_batch_norm_rows", mutates_args=(), tags=_TAGS)
def _gather(row: Tensor, key: Tensor, ranks: int) -> Tensor:
    return EXCHANGES[int(key)].gather(row).clone()


@torch.library.custom_op("fabric::batch_norm_row_gradient", mutates_args=(), tags=_TAGS)
def _row_gradient(gradient: Tensor, key: Tensor) -> Tensor:
    exchange = EXCHANGES[int(key)]
    return exchange.sum_gradient(gradient)[exchange.rank].clone()


def _keep_key(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _row_gradient(gradient, *ctx.saved_tensors), None, None


_gather.register_fake(lambda row, key, ranks: row.new_empty(ranks, *row.shape))
_gather.register_autograd(_backward, setup_context=_keep_key)
_row_gradient.register_fake(lambda gradient, key: gradient.new_empty(gradient.shape[1:]))
