"""Checking that an index means the same sample on all ranks, as it must if they are to divide the indices.

No sample is fetched: that could be slow or random, or open a file that workers must not inherit. Instead the ranks
compare a few rows of what their data sets hold, such as a `Subset`'s indices or a list of files.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from fabric._comm.communicator import Communicator
from fabric._core import tree
from fabric._core.optional import is_instance
from fabric._data.digests import are_same_samples, digest, fields
from fabric._data.nested import nested_objects
from fabric.errors import MismatchError

_FEW_ROWS, _MANY_ROWS = 16, 2048
_SEQUENCES = (list, tuple, range, np.ndarray, Tensor)


def check_same_dataset(dataset: Any, comm: Communicator) -> None:
    """Raise if the ranks have split or shuffled the data in different ways. All ranks call this."""
    parts = [dataset] if isinstance(dataset, _SEQUENCES) else nested_objects(dataset)
    tables = [table for table in map(_Table, parts) if table.columns]
    with comm.call("setup_dataloaders"):
        own = [(table.is_definite, fields(table.rows(_FEW_ROWS), are_batched=False)) for table in tables]
        everyone = comm.all_gather_object(own)
        for table, *by_rank in zip(tables, *everyone, strict=False):
            samples = [found for _, found in by_rank]
            differing = [rank for rank, found in enumerate(samples) if not are_same_samples(samples[0], found, 2)]
            if not differing:
                continue
            rank = differing[0]
            if all(is_definite for is_definite, _ in by_rank) or _has_moved_rows(table, rank, comm):
                raise MismatchError(
                    f"The ranks' data sets differ: a {table.name} holds other samples on rank {rank} than on rank 0 at "
                    "the same indices, so some would be missed, and held-out ones could be trained on. Give each split "
                    "or shuffle the same seed on all ranks, as in random_split(data, sizes, generator=torch.Generator()"
                    ".manual_seed(0)): torch's own generator differs by rank while an iterator over a set-up loader "
                    "is in use. If each rank has data of its own, pass use_distributed_sampler=False."
                )


class _Table:
    """What one data set holds for each of its samples."""

    def __init__(self, dataset: Any) -> None:
        self.name = type(dataset).__name__
        self._is_arrow = is_instance(dataset, "datasets.arrow_dataset", "Dataset")
        self.columns = [dataset.with_format("arrow")] if self._is_arrow else _columns(dataset)
        self.is_definite = self._is_arrow or isinstance(dataset, Subset) or _is_list_without_tensors(dataset)
        """Whether any difference is a fault. Other data sets may hold random tensors, or paths on a local disk."""

    def rows(self, count: int) -> list[Any]:
        """At most `count` rows, from all over the data set."""
        length = len(self.columns[0])
        count = min(count, length)
        indices = [number * length // count for number in range(count)]
        if self._is_arrow:
            return self.columns[0][indices].to_pylist() if indices else []
        if len(self.columns) == 1:
            return [_item(self.columns[0], index) for index in indices]
        return [[_item(column, index) for column in self.columns] for index in indices]


def _columns(dataset: Any) -> list[Any]:
    """The sequences in a data set that have an item for each sample."""
    if isinstance(dataset, _SEQUENCES):
        return [dataset]
    if isinstance(dataset, Subset):
        return [dataset.indices]
    if isinstance(dataset, TensorDataset):
        return list(dataset.tensors)
    return [value for value in vars(dataset).values() if _is_column(value, dataset)]


def _is_column(value: Any, dataset: Any) -> bool:
    if not (isinstance(value, _SEQUENCES) or _is_pandas(value)) or getattr(value, "ndim", 1) == 0 or not len(value):
        return False
    return _length(dataset) == len(value) and not isinstance(_item(value, 0), Dataset)


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def _item(column: Any, index: int) -> Any:
    return column.iloc[index : index + 1].to_numpy() if _is_pandas(column) else column[index]


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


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
