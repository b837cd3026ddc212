"""Checking that the ranks have one order of indices, and that an index means the same sample on all of them.

No sample is fetched: that could be slow or random, or open a file that workers must not inherit. Instead the ranks
compare a few rows of what their data sets hold, such as a `Subset`'s indices or a list of files.
"""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from fabric._comm.communicator import Communicator
from fabric._core.config.optional import is_instance
from fabric._data.reading.digests import digest
from fabric._data.reading.nested import nested_objects, sized_len
from fabric._data.training import Pass

_FEW_ROWS = 16
_SEQUENCES = (list, tuple, range, np.ndarray, Tensor)


def check_same_data(order: list[str], dataset: Any, comm: Communicator) -> None:
    """Raise if the ranks have different summaries of their `order`, or different data sets. All ranks call this."""
    parts = [dataset] if isinstance(dataset, _SEQUENCES) else nested_objects(dataset)
    tables = [table for table in map(_Table, parts) if table.columns]
    with comm.call("setup_dataloaders"):
        everyone = comm.all_gather_object((order, digest([table.rows(_FEW_ROWS) for table in tables])))
        if any(theirs != everyone[0] or theirs[1] is None for theirs in everyone):
            from fabric._data.indexed import dataset_mismatch

            dataset_mismatch.refuse_other_order([theirs for theirs, _ in everyone])
            dataset_mismatch.refuse_other_samples(tables, _FEW_ROWS, comm)


def compare_order(run: Pass, index: int, comm: Communicator) -> None:
    """Raise if another rank trains on the loader with this `index` in another epoch's order. It waits for no rank."""
    store: Any = comm.watchdog.part_of_store("orders")
    if store is not None:
        key = f"{store.add(str(comm.rank), 1)}/{index}/{run.steps_at_batch}"
        own = [str(run.position.epoch), str(run.position.source_state()["begins"])]
        if (first := store.compare_set(key, "", "/".join(own)).decode().split("/")) != own:  # the first rank's stays
            from fabric._data.indexed import dataset_mismatch

            dataset_mismatch.refuse_other_epoch(own, first, comm.rank)


class _Table:
    """What one data set holds for each of its samples."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.is_arrow = is_instance(dataset, "datasets.arrow_dataset", "Dataset")
        self.columns = [dataset.with_format("arrow")] if self.is_arrow else _columns(dataset)

    def rows(self, count: int) -> list[Any]:
        """At most `count` rows, from all over the data set."""
        length = len(self.columns[0])
        count = min(count, length)
        indices = [number * length // count for number in range(count)]
        if self.is_arrow:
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
    return sized_len(dataset) == len(value) and not isinstance(_item(value, 0), Dataset)


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def _item(column: Any, index: int) -> Any:
    return column.iloc[index : index + 1].to_numpy() if _is_pandas(column) else column[index]
