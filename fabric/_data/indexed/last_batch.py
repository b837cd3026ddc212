"""Other ways to cut the end of an order: for `exact=True`, for `exact=False`, and for XLA."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from typing_extensions import override

from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch
from fabric._data.reading.source import Source, UnevenStep
from fabric.errors import ConfigError


def sharder_class(exact: bool | None, equal_shapes: bool) -> type[BatchSharder]:
    """The kind of sharder that cuts the end of an order as these options ask."""
    if exact is None:
        return EqualShapesSharder if equal_shapes else BatchSharder
    return ExactSharder if exact else PaddingSharder


class ExactSharder(BatchSharder):
    """For `exact=True`. It cuts as for an evaluation, and a rank that still has no sample ends a step early."""

    moves_samples = True

    @override
    def sample_steps(self, samples: int, size: int, drop_last: bool) -> int:
        full_steps, remainder = divmod(samples, size * self.ranks)
        can_move_samples = size > 1 and full_steps > 0
        if remainder <= self.rank and not can_move_samples:
            return full_steps  # nothing is left for this rank in the last step
        return super().sample_steps(samples, size, drop_last)


def check_equal_steps(source: Source, strategy_name: str) -> None:
    """Raise if some ranks may have a step less than others with `exact=True`, as they always may in a stream."""
    if hasattr(source, "sharder"):
        first, last = (_of_rank(source, rank) for rank in (0, source.ranks - 1))
        if first.length() is None or len(first) == len(last):
            return
    raise ConfigError(
        f"With exact=True some ranks would end a step early here, and under {strategy_name} the others' forward would "
        "wait for them. Use a larger batch, or drop exact=True and leave out the last loader.padding rows."
    )


def _of_rank(source: Any, rank: int) -> Any:
    twin = copy.copy(source)
    twin.sharder = dataclasses.replace(source.sharder, rank=rank)
    return twin


class PaddingSharder(BatchSharder):
    """For `exact=False`. It fills the last global batch with the fewest repeats that make it divide."""

    moves_samples = False

    @override
    def _last_samples(self, rows: list[Any], head: list[Any], position: int, size: int) -> Iterator[RankBatch]:
        repeats = list(itertools.islice(itertools.cycle(head), -len(rows) % self.ranks))
        padding = sum(self._shards([False] * len(rows) + [True] * len(repeats))[self.rank])
        yield self._shards(rows + repeats)[self.rank], position + len(rows), UnevenStep((), padding)


class EqualShapesSharder(BatchSharder):
    """XLA's default. It gives all ranks batches of one size, each of which is all real or all repeats."""

    moves_samples = False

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
