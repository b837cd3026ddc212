"""Cutting a global order into each rank's batches. These are pure functions of lists.

Every rank cuts the same order, so no communication is needed. A position counts the samples that all ranks together
have consumed. Invariant: cutting the rest of an order from a position that was yielded gives the remaining batches, and
with another number of ranks or batch size it still gives each remaining sample once.

Only the end of an order needs care. By default, the last global batch is cut into unequal shards. If it has fewer
samples than there are ranks, an evaluation moves samples into it from the step before. Training keeps the global
batches of one process, so there a rank with no sample gets a repeat, which counts for nothing (`uneven_steps.py`).
`last_batch.py` has the other ways to end an order.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from fabric._data.reading.source import UnevenStep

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
    moves_samples: ClassVar[bool | None] = None
    """Whether a last step with too few samples takes some from the step before. None: only in an evaluation."""

    def samples(
        self,
        order: Iterator[Any],
        head: list[Any],
        position: int,
        size: int,
        drop_last: bool,
        is_evaluation: Callable[[], bool],
    ) -> Iterator[RankBatch]:
        """Batches of `size` from the samples of `order` that follow `position`.

        Repeats come from `head`, the order's start. `is_evaluation` is called only if the cut depends on it, and late.
        """
        global_size = size * self.ranks
        if self.strided:
            own_rows = slice(self.rank, None, self.ranks)
        else:
            own_rows = slice(self.rank * size, (self.rank + 1) * size)

        rows = list(itertools.islice(order, position, position + global_size))
        while len(rows) == global_size:
            next_rows = list(itertools.islice(order, global_size))
            can_move = 0 < len(next_rows) < self.ranks and size > 1 and not drop_last
            if can_move and (is_evaluation() if self.moves_samples is None else self.moves_samples):
                # Move samples from this step to the last one, until that has one for each rank.
                kept = global_size - (self.ranks - len(next_rows))
                next_rows = rows[kept:] + next_rows
                position += kept
                yield from self._own_batch(self._shards(rows[:kept]), head[:1], position)
            else:
                position += global_size
                yield rows[own_rows], position, None
            rows = next_rows

        if rows and not drop_last:
            yield from self._last_samples(rows, head, position, size)

    def _last_samples(self, rows: list[Any], head: list[Any], position: int, size: int) -> Iterator[RankBatch]:
        """This rank's part of a global batch that is not full."""
        yield from self._own_batch(self._shards(rows), head[:1], position + len(rows))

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

    def sample_steps(self, samples: int, size: int, drop_last: bool) -> int:
        """How many batches the method `samples` yields on this rank, for an order of that many samples."""
        full_steps, remainder = divmod(samples, size * self.ranks)
        return full_steps if drop_last or remainder == 0 else full_steps + 1
