"""What a set-up loader reads from: a private copy of the user's loader, and the seeds that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fabric._core import torch_private
from fabric._core.seeds import derive
from fabric._data.batch_sharder import UnevenStep
from fabric._data.cursor import Order
from fabric._data.nested import call_set_epoch_seeded, has_set_epoch, nested_objects
from fabric._parallel.rank_random import RankRandom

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
    can_read_ahead = False
    """Whether a batch can be taken early without changing the random state or the saved state."""
    shuffles = True
    """False if all orders are known to be equal."""

    def __init__(self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int) -> None:
        """`rank` and `ranks` count data-parallel ranks. `index` is the loader's place in set-up order."""
        self.rank = rank
        self.ranks = ranks
        self.seed = seed
        self.index = index
        # With a generator of its own, starting a pass draws nothing from the loop's random state.
        self.loader = copy_loader(loader, generator=torch.Generator())
        self._datasets_with_epoch = [part for part in nested_objects(loader.dataset) if has_set_epoch(part)]
        self.dataset_epoch: int | None = None
        """The epoch that the data sets were last given."""

    def seed_for(self, *parts: int | str) -> int:
        """A seed that depends on this loader and on `parts`."""
        return derive(self.seed, self.index, *parts)

    def set_dataset_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the data sets that have it."""
        self.dataset_epoch = epoch
        if self._datasets_with_epoch:
            call_set_epoch_seeded(self._datasets_with_epoch, epoch, self.seed_for("data", epoch))

    def _prepare_datasets(self, order: Order) -> None:
        # A side pass leaves the data sets alone if it can, since the main pass is reading them.
        if not order.variant or order.epoch != self.dataset_epoch:
            self.set_dataset_epoch(order.epoch)

    @abstractmethod
    def read(self, order: Order, position: int, saved: dict[str, Any], is_evaluation: Callable[[], bool]) -> Reading:
        """The rest of a pass. `saved` is the state that an earlier reading returned at that position.

        `is_evaluation` says whether the last steps may hold other samples than they do in one process.
        """

    @abstractmethod
    def check_can_resume(self, saved: dict[str, Any]) -> None:
        """Raise if this loader cannot continue from a state that was saved within an epoch."""

    @abstractmethod
    def __len__(self) -> int:
        """This rank's number of batches in an epoch."""
