"""What a set-up loader reads from: a private copy of the user's loader, and the seeds that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from fabric._core.process.seeds import derive
from fabric._core.tensors import torch_private
from fabric._data.reading.nested import has_set_epoch, nested_objects
from fabric._data.reading.position import Order
from fabric._parallel.randomness.rank_random import RankRandom

Shares = tuple[float, ...] | None
"""Each rank's number of real samples over the ranks' mean number. None if all are 1."""


class UnevenStep(NamedTuple):
    """Describes a step in which the ranks do not all have the same number of real samples."""

    sizes: tuple[int, ...]
    """Each rank's number of real samples. Empty with `exact=False`, under which the ranks count alike."""
    padding: int = 0
    """How many of the last rows of this rank's batch are repeats."""
    has_repeats: bool = False
    """True on all ranks if those of size 0 have a batch of repeats, which must not count."""

    @property
    def shares(self) -> Shares:
        """What each rank's gradients are multiplied by."""
        return tuple(size * len(self.sizes) / sum(self.sizes) for size in self.sizes) or None


Item = tuple[Any, int, UnevenStep | None]
"""A batch, the position after it, and how the ranks' batches differ in that step, if they do."""
Reading = tuple[Generator[Item, None, None], Callable[[], dict[str, Any]]]
"""The items of a pass, and a function that returns the state needed to continue after the last item read."""


def copy_loader(loader: DataLoader[Any], **changes: Any) -> Any:
    """The same loader, without its workers. No constructor is called, so a subclass keeps its arguments."""
    duplicate = object.__new__(type(loader))
    vars(duplicate).update(vars(loader), **changes)
    torch_private.forget_persistent_workers(duplicate)
    return duplicate


class Source(ABC):
    """Reads this rank's batches, in any order and from any position. Several readings may be open at once."""

    rank_random: RankRandom
    """Given at set-up."""
    per_rank: bool
    """Whether each rank has an order and a position of its own."""

    def __init__(self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int) -> None:
        """`rank` and `ranks` count data-parallel ranks. `index` is the loader's number (`numbering.py`)."""
        self.rank = rank
        self.ranks = ranks
        self.seed = seed
        self.index = index
        # With a generator of its own, starting a pass draws nothing from the loop's random state.
        self.loader = copy_loader(loader, generator=torch.Generator())
        self.original = loader
        self.can_read_ahead = loader.num_workers > 0
        """Whether a batch can be taken early without changing the random state or the saved state."""
        self.epoch_link = None
        """The samplers and data sets that have `set_epoch`, if there are any."""
        if any(map(has_set_epoch, nested_objects(loader.batch_sampler, loader.sampler, loader.dataset))):
            from fabric._data.reading.set_epoch import EpochLink

            self.epoch_link = EpochLink(loader)

    def seed_for(self, *parts: int | str) -> int:
        """A seed that depends on this loader and on `parts`."""
        return derive(self.seed, self.index, *parts)

    @abstractmethod
    def read(self, order: Order, position: int, saved: dict[str, Any], is_evaluation: Callable[[], bool]) -> Reading:
        """The rest of a pass. `saved` is the state that an earlier reading returned at that position.

        `is_evaluation` says whether the last steps may hold other samples than they do in one process.
        """

    @abstractmethod
    def __len__(self) -> int:
        """This rank's number of batches in an epoch."""
