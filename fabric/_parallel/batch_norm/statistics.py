"""The collectives of one batch-norm layer, and the global batch's statistics.

Each rank sends its own mean, variance and count. The variance of the global batch is then the mean of those variances
plus the variance of the means, which unlike E[x²] - E[x]² loses nothing when the mean is large.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fabric._comm.collectives.gradients import AllGather
from fabric._comm.communicator import Communicator
from fabric._comm.watchdog.call_log import BATCH_NORM

EXCHANGES: "weakref.WeakValueDictionary[int, Exchange]" = weakref.WeakValueDictionary()
"""Each `Exchange` by its `key`, since an operator in a compiled graph can be given no Python object."""


class Statistics(NamedTuple):
    """Those of the global batch, for each channel."""

    mean: Tensor
    variance: Tensor
    values_per_channel: Tensor


def as_row(mean: Tensor, variance: Tensor, count: int) -> Tensor:
    """What a rank sends."""
    return torch.cat([mean, variance, mean.new_full((1,), count)])


def combine(rows: Tensor) -> Statistics:
    """The statistics of all ranks' rows together."""
    means, variances = rows[:, :-1].chunk(2, dim=1)
    counts = rows[:, -1:].detach()
    count = counts.sum().clamp(min=1)
    shares = counts / count
    mean = (shares * means).sum(0)
    return Statistics(mean, (shares * (variances + (means - mean).square())).sum(0), count)


class Exchange:
    """The collectives of one layer.

    Args:
        comm: The ranks whose samples make up the batch.
        job: All the ranks that run the layer. A call of theirs lets the watchdog find one that runs it alone.
        name: The layer's name in its model, which is the same on all ranks.
    """

    def __init__(self, comm: Communicator, job: Communicator, name: str) -> None:
        self._comm, self._job = comm, job
        self._subject = f"what the {BATCH_NORM} layer {name!r} sends"
        self.rank, self.size = comm.rank, comm.size
        self.key = torch.tensor(id(self), device="cpu")  # a tensor, so that all layers can share one compiled graph
        EXCHANGES[id(self)] = self

    @property
    def counts(self) -> bool:
        """False while this rank's batch only repeats other ranks' samples, which the statistics then leave out."""
        return self._comm.batch_share.value != 0

    def gather(self, row: Tensor) -> Tensor:
        """Every rank's row, unseen by autograd."""
        with self._job.call_in_pass(BATCH_NORM), self._comm.call_in_pass(BATCH_NORM):
            rows = self._comm.checked_all_gather_tensor(row if self.counts else torch.zeros_like(row), self._subject)
        if rows.is_cpu and rows[:, -1].sum() == 1:  # on a device, the host would have to wait to find out
            raise ValueError("Expected more than 1 value per channel when training, but all ranks together have 1.")
        return rows

    def gather_with_gradient(self, row: Tensor) -> Tensor:
        """Every rank's row, as a function of this one."""
        return AllGather.apply(row, self.gather, self.sum_gradient, self.rank)

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        """The sum of the ranks' gradients for something that all of them have."""
        with self._job.call_in_pass("backward"):
            return self._comm.sum_gradient(gradient, self._subject)
