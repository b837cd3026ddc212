"""Telling the parameters that a filter or an export must not leave out."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from fabric._parallel.optimizers.step import parameters_of


def trained_by(optimizers: Iterable[Optimizer]) -> set[Tensor]:
    """The parameters that these optimizers step."""
    return {parameter for optimizer in optimizers for parameter in parameters_of(optimizer) if parameter.requires_grad}
