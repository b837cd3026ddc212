"""Cutting the end of an order for XLA, which needs the same shapes on all ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import override

from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch


class EqualShapesSharder(BatchSharder):
    """Gives all ranks batches of one size, each of which is all real or all repeats. For `exact=None` only."""

    @override
    def _moves_samples(self, is_evaluation: Callable[[], bool]) -> bool:
        return False

    @override
    def _last_samples(self, rows: list[Any], head: list[Any], position: int, size: int) -> Iterator[RankBatch]:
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

    @override
    def sample_steps(self, samples: int, size: int, drop_last: bool) -> int:
        remainder = samples % (size * self.ranks)
        takes_two_steps = remainder > 0 and not drop_last and self._equal_shard_size(remainder, size) is None
        return super().sample_steps(samples, size, drop_last) + takes_two_steps
