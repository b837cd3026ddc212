"""Cutting a global order into each rank's batches. These are pure functions of lists.

Every rank cuts the same order, so no communication is needed. A position counts the samples that all ranks together
have consumed. Invariant: cutting the rest of an order from a position that was yielded gives the remaining batches, and
with another number of ranks or batch size it still gives each remaining sample once.

Only the end of an order needs care. By default, the last global batch is cut into unequal shards. If it has fewer
samples than there are ranks, an evaluation moves samples into it from the step before. Training keeps the global
batches of one process, so there a rank with no sample gets a repeat, which counts for nothing (`uneven_steps.py`).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class UnevenStep(NamedTuple):
    """Describes a step in which the ranks do not all have the same number of real samples."""

    sizes: tuple[int, ...]
    """Each rank's number of real samples. Empty with `exact=False`, under which the ranks count alike."""
    padding: int = 0
    """How many of the last rows of this rank's batch are repeats."""
    has_repeats: bool = False
    """True on all ranks if those of size 0 have a batch of repeats, which must not count."""


RankBatch = tuple[list[Any], int, UnevenStep | None]
"""A rank's batch, the global position after that step, and how the step is uneven, if it is."""


@dataclass(frozen=True)
class BatchSharder:
    """Picks the batches of `rank`, which is one of `ranks`."""

    rank: int
    ranks: int
    exact: bool | None = None
    """True adds no repeats, even if a rank then has no batch. False fills the last step with repeats."""
    strided: bool = False
    """Take every N-th sample of a global batch, as `DistributedSampler` does, rather than a slice."""
    equal_shapes: bool = False
    """Where `exact` is None, give all ranks batches of one size, each of which is all real or all repeats."""

    def samples(
        self,
        order: Iterator[Any],
        head: list[Any],
        position: int,
        size: int,
        drop_last: bool,
        is_evaluation: Callable[[], bool],
    ) -> Iterator[RankBatch]:
        """Batches of `size` from the samples that follow `position`.

        Repeats come from `head`, the order's start. `is_evaluation` is called only if the cut depends on it, and late.
        """
        global_size = size * self.ranks
        if self.strided:
            own_rows = slice(self.rank, None, self.ranks)
        else:
            own_rows = slice(self.rank * size, (self.rank + 1) * size)

        rows = list(itertools.islice(order, global_size))
        while len(rows) == global_size:
            next_rows = list(itertools.islice(order, global_size))
            if 0 < len(next_rows) < self.ranks and size > 1 and not drop_last and self._moves_samples(is_evaluation):
                # Move samples from this step to the last one, until that has one for each rank.
                kept = global_size - (self.ranks - len(next_rows))
                next_rows = rows[kept:] + next_rows
                position += kept
                yield from self._own_batch(self._shards(rows[:kept]), head[:1], position)
            else:
                position += global_size
                yield rows[own_rows], position, None
            rows = next_rows

        if not rows or drop_last:
            return
        if self.exact is False:
            yield self._padded(rows, head, position + len(rows))
        elif self.exact is None and self.equal_shapes:
            yield from self._in_equal_shapes(rows, head, position, size)
        else:
            yield from self._own_batch(self._shards(rows), head[:1], position + len(rows))

    def _moves_samples(self, is_evaluation: Callable[[], bool]) -> bool:
        """Whether a last step with too few samples takes some from the step before it."""
        if self.exact is None:
            return not self.equal_shapes and is_evaluation()
        return self.exact

    def _shards(self, rows: list[Any]) -> list[list[Any]]:
        """Each rank's part of a global batch of any size. The first ranks get one more if it does not divide."""
        if self.strided:
            return [rows[rank :: self.ranks] for rank in range(self.ranks)]
        size, remainder = divmod(len(rows), self.ranks)
        bounds = [rank * size + min(rank, remainder) for rank in range(self.ranks + 1)]
        return [rows[start:end] for start, end in itertools.pairwise(bounds)]

    def _own_batch(self, shards: list[Any], repeats: list[Any], position: int) -> Iterator[RankBatch]:
        """This rank's shard of a step. If it has none, it gets `repeats`, or with `exact` nothing."""
        sizes = (*map(len, shards), *[0] * (self.ranks - len(shards)))
        if len(set(sizes)) == 1:
            yield shards[self.rank], position, None
        elif sizes[self.rank]:
            yield shards[self.rank], position, UnevenStep(sizes, has_repeats=0 in sizes and not self.exact)
        elif not self.exact:
            yield repeats, position, UnevenStep(sizes, len(repeats), has_repeats=True)

    def _padded(self, rows: list[Any], head: list[Any], position: int) -> RankBatch:
        """This rank's part of a global batch that is filled with the fewest repeats that make it divide."""
        repeats = list(itertools.islice(itertools.cycle(head), -len(rows) % self.ranks))
        padding = sum(self._shards([False] * len(rows) + [True] * len(repeats))[self.rank])
        return self._shards(rows + repeats)[self.rank], position, UnevenStep((), padding)

    def _in_equal_shapes(self, rows: list[Any], head: list[Any], position: int, size: int) -> Iterator[RankBatch]:
        """The last samples, in one step if some number of ranks can share them equally, and otherwise in two."""
        shard_size = self._equal_shard_size(len(rows), size)
        if shard_size is None:
            kept = len(rows) - len(rows) % self.ranks
            position += kept
            yield self._shards(rows[:kept])[self.rank], position, None
            rows, shard_size = rows[kept:], 1
        shards = [rows[start : start + shard_size] for start in range(0, len(rows), shard_size)]
        yield from self._own_batch(shards, head[:1] * shard_size, position + len(rows))

    def _equal_shard_size(self, samples: int, size: int) -> int | None:
        """The smallest batch size, up to `size`, with which that many samples fill whole batches of one step."""
        candidates = range(math.ceil(samples / self.ranks), size + 1)
        return next((candidate for candidate in candidates if samples % candidate == 0), None)

    def sample_steps(self, samples: int, size: int, drop_last: bool) -> int:
        """How many batches the method `samples` yields on this rank, for an order of that many samples."""
        full_steps, remainder = divmod(samples, size * self.ranks)
        if drop_last or remainder == 0:
            return full_steps
        can_move_samples = size > 1 and full_steps > 0
        if self.exact and remainder <= self.rank and not can_move_samples:
            return full_steps  # nothing is left for this rank in the last step
        if self.exact is None and self.equal_shapes and self._equal_shard_size(remainder, size) is None:
            return full_steps + 2
        return full_steps + 1

    def batches(
        self, order: Iterator[Any], head: list[Any], position: int, is_evaluation: Callable[[], bool]
    ) -> Iterator[RankBatch]:
        """Every N-th of a custom batch sampler's batches. Repeats come from `head`, the order's first batches."""
        step = list(itertools.islice(order, self.ranks))
        while step:
            next_step = list(itertools.islice(order, self.ranks))
            if len(next_step or step) < self.ranks and self._splits_batches(next_step, is_evaluation):
                remaining = step + next_step
                step = _split_batches(remaining, self.ranks)[: self.ranks]
                # The rest is taken as a resumed run would find it, so that both split it in the same way.
                next_step = list(skip_batches(iter(remaining), _sample_count(step)))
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


def skip_batches(order: Iterator[Any], samples: int) -> Iterator[Any]:
    """The batches that follow the first `samples` samples. The first of them may be the end of a batch."""
    for batch in order:
        if len(batch) > samples:
            yield list(batch)[samples:] if samples else batch
        samples = max(0, samples - len(batch))
