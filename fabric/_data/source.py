"""What a set-up loader reads from: a private copy of the user's loader, and where its randomness comes from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fabric._core.seeds import derive

Item = tuple[Any, int, int]
"""A batch, the position after it, and how many of its last rows are repeats."""


class Source(ABC):
    """Reads one pass of a loader from any position."""

    per_rank: bool
    """Whether each rank has an order and a position of its own."""
    reads_ahead = False
    """Whether a batch can be taken early without changing the random state or the saved one."""

    def __init__(self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int) -> None:
        self.rank, self.ranks, self.seed, self.index = rank, ranks, seed, index
        # A copy made without its constructor, so a subclass keeps its arguments and its own __iter__.
        self.loader: Any = object.__new__(type(loader))
        # With its own generator, starting a pass draws nothing from the loop's random state.
        vars(self.loader).update(vars(loader), generator=torch.Generator(), _iterator=None)

    def derive(self, *parts: int | str) -> int:
        """A seed that is particular to this loader."""
        return derive(self.seed, self.index, *parts)

    @abstractmethod
    def read(self, epoch: int, position: int, saved: dict[str, Any] | None) -> Iterator[Item]:
        """The rest of a pass. `saved` is what `state` gave at that position."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What, beside the position, is needed to go on after the last batch read."""

    @abstractmethod
    def check(self, saved: dict[str, Any]) -> None:
        """Raise if this loader cannot go on from a state that was saved within an epoch."""

    @abstractmethod
    def __len__(self) -> int: ...
