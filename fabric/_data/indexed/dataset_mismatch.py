"""Telling a fault from a harmless difference, once the ranks have found that their orders or data sets differ."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from fabric._comm.communicator import Communicator
from fabric._core.tensors import tree
from fabric._data.reading.digests import digest
from fabric._data.reading.same_samples import are_same_samples, fields
from fabric.errors import MismatchError

_MANY_ROWS = 2048


class _Table(Protocol):
    dataset: Any
    is_arrow: bool

    def rows(self, count: int) -> list[Any]: ...


def refuse_other_order(summaries: list[list[str]]) -> None:
    """Raise unless all ranks have the same summary of their order."""
    for rank, summary in enumerate(summaries):
        if summary != summaries[0]:
            raise MismatchError(
                "The ranks' loaders differ, so their shards would overlap.\n"
                f"  rank 0: {', '.join(summaries[0])}\n"
                f"  rank {rank}: {', '.join(summary)}\n"
                "Build the loader alike on every rank (seed before a random split). If each rank has data of its "
                "own, pass use_distributed_sampler=False."
            )


def refuse_other_epoch(own: list[str], theirs: list[str], rank: int) -> None:
    """Raise if two ranks train on different epochs, which have different orders. Each list has those two."""
    if own[0] != theirs[0] and own[1] != theirs[1]:
        raise MismatchError(
            f"Rank {rank} trains on epoch {own[0]} of this loader, but another rank on epoch {theirs[0]}, so their "
            "shards overlap. A pass that only some ranks make, or two peeks in a row, takes those ranks to the next "
            "epoch. Call loader.set_epoch(epoch) on all ranks before the loop, or set up a second loader for that."
        )


def refuse_other_samples(tables: Sequence[_Table], rows: int, comm: Communicator) -> None:
    """Raise if an index means another sample on another rank, judging by that many rows. All ranks call this."""
    own = [(_is_definite(table), fields(table.rows(rows), are_batched=False)) for table in tables]
    everyone = comm.all_gather_object(own)
    for table, *by_rank in zip(tables, *everyone, strict=False):
        samples = [found for _, found in by_rank]
        differing = [rank for rank, found in enumerate(samples) if not are_same_samples(samples[0], found, 2)]
        if not differing:
            continue
        rank, name = differing[0], type(table.dataset).__name__
        if all(is_definite for is_definite, _ in by_rank) or _has_moved_rows(table, rank, comm):
            raise MismatchError(
                f"The ranks' data sets differ: a {name} holds other samples on rank {rank} than on rank 0 at "
                "the same indices, so some would be missed, and held-out ones could be trained on. Give each split "
                "or shuffle the same seed on all ranks, as in random_split(data, sizes, generator=torch.Generator()"
                ".manual_seed(0)): torch's own generator differs by rank while an iterator over a set-up loader "
                "is in use. If each rank has data of its own, pass use_distributed_sampler=False."
            )


def _is_definite(table: _Table) -> bool:
    """Whether any difference is a fault. Other data sets may hold random tensors, or paths on a local disk."""
    return table.is_arrow or isinstance(table.dataset, Subset) or _is_list_without_tensors(table.dataset)


def _is_list_without_tensors(dataset: Any) -> bool:
    if not isinstance(dataset, list | tuple | range):
        return False
    return not any(isinstance(leaf, Tensor | np.ndarray) for _, leaf in tree.leaves(dataset[:1]))


def _has_moved_rows(table: _Table, rank: int, comm: Communicator) -> bool:
    """Whether a sample of rank 0 is at another index on `rank`. All ranks call this."""
    own = _places(map(digest, table.rows(_MANY_ROWS))) if comm.rank in (0, rank) else {}
    everyone = comm.all_gather_object(own)
    return any(everyone[rank].get(row, place) != place for row, place in everyone[0].items())


def _places(rows: Iterable[str | None]) -> dict[str | None, int]:
    """The place of each row that occurs once."""
    rows = list(rows)
    counts = Counter(rows)
    return {row: place for place, row in enumerate(rows) if counts[row] == 1}
