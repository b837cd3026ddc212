"""Dealing out the batches of a custom batch sampler, whose sizes and contents are kept wherever they can be."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch
from fabric._data.reading.source import UnevenStep


@dataclass(frozen=True)
class CustomBatchSharder(BatchSharder):
    """Picks the batches of one rank from an order of batches."""

    equal_shapes: bool = False
    """Where `exact` is None, never split a batch. XLA needs that."""

    def batches(
        self, order: Iterator[Any], head: list[Any], position: int, is_evaluation: Callable[[], bool]
    ) -> Iterator[RankBatch]:
        """Every N-th of the batches that follow `position`. Repeats come from `head`, the order's first batches."""
        order = _skip_batches(order, position)
        step = list(itertools.islice(order, self.ranks))
        while step:
            next_step = list(itertools.islice(order, self.ranks))
            if len(next_step or step) < self.ranks and self._splits_batches(next_step, is_evaluation):
                remaining = step + next_step
                step = _split_batches(remaining, self.ranks)[: self.ranks]
                # The rest is taken as a resumed run would find it, so that both split it in the same way.
                next_step = list(_skip_batches(iter(remaining), _sample_count(step)))
            position += _sample_count(step)
            repeats = [] if self.exact or self.rank < len(step) else list(head[self.rank % len(head)])[: len(step[-1])]
            if self.exact is not False:
                yield from self._own_batch(step, repeats, position)
            elif self.rank < len(step):
                yield step[self.rank], position, None
            else:
                yield repeats, position, UnevenStep((), len(repeats))
            step = next_step

    def _splits_batches(self, next_step: list[Any], is_evaluation: Callable[[], bool]) -> bool:
        """Whether to cut this step anew, with `next_step` if there is one, since the last of them lacks batches."""
        if self.exact is not None:
            return self.exact
        if self.equal_shapes:
            return False
        return not next_step or (_sample_count(next_step) < self.ranks and is_evaluation())


def _sample_count(batches: list[Any]) -> int:
    return sum(map(len, batches))


def _split_batches(batches: list[Any], ranks: int) -> list[Any]:
    """Halve batches, the largest first, until their number is a multiple of `ranks`. The samples keep their order."""
    batches_needed = math.ceil(len(batches) / ranks) * ranks
    if _sample_count(batches) < batches_needed:
        return batches
    batches = list(batches)
    while len(batches) < batches_needed:
        largest = max(range(len(batches)), key=lambda index: (len(batches[index]), index))
        batch = list(batches[largest])
        middle = len(batch) // 2
        batches[largest : largest + 1] = [batch[:middle], batch[middle:]]
    return batches


def _skip_batches(order: Iterator[Any], samples: int) -> Iterator[Any]:
    """The batches that follow the first `samples` samples. The first of them may be the end of a batch."""
    for batch in order:
        if len(batch) > samples:
            yield list(batch)[samples:] if samples else batch
        samples = max(0, samples - len(batch))
