"""Holding data, and asking about loaders."""

from typing import Any

from torch.utils.data import IterableDataset
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric._data.reading.nested import sized_len as sized_len
from fabric._launch.detect.cores import usable_cores


class AttributeDict(dict[str, Any]):
    """A dict whose entries are attributes too.

    Example:
        ```python
        state = AttributeDict(model=model, step=0)
        state.step += 1
        fabric.save("last.ckpt", state)
        ```
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This AttributeDict has no {name!r}. It has: {', '.join(map(str, self))}.")
        return self[name]

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    @override
    def __delattr__(self, name: str) -> None:
        self.__getattr__(name)  # raises AttributeError for a missing name
        del self[name]


def suggested_max_num_workers(local_world_size: int) -> int:
    """How many loader workers a rank can keep busy: its share of the cores minus one for itself, and at least 1.

    Example:
        `DataLoader(dataset, num_workers=suggested_max_num_workers(8))` on a machine that runs eight ranks.
    """
    return max(1, usable_cores() // whole_number("local_world_size", local_world_size) - 1)


def has_iterable_dataset(dataloader: object) -> bool:
    """Whether a loader reads a stream."""
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def has_len(dataloader: object) -> bool:
    """Whether `len` works on it."""
    return sized_len(dataloader) is not None
