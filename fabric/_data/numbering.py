"""Numbering the loaders of a Fabric, in such a way that a resumed run gives them the same numbers.

A loader's number goes into its seed, and is at first its place in set-up order. Loaders that are built alike are of one
kind. Once one of a kind has been used, later ones count on from its number, so a loader that is built anew in each
epoch gets a new shuffle, whatever else is set up. A checkpoint holds each kind's count.

A new loader that `set_epoch` starts at a later epoch takes the number of the first of its kind. It may be built anew in
each epoch, or be a lasting one that a resumed run sets up after the load. Both get the same orders, so there is no need
to tell which.
"""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


@dataclass
class Kind:
    """The loaders that are built alike."""

    first: list[int] = field(default_factory=list)
    """The numbers of those that were set up before any was used."""
    after_used: int = 0
    """One more than the highest number of any that has been used."""
    next_index: int = 0
    unused: int = 0
    """How many have been set up since one was last taken into use."""


@dataclass
class LoaderNumber:
    """The number that one loader was given."""

    index: int
    saved_index: int
    """The number that it takes if `set_epoch` starts it at a later epoch."""
    kind: Kind
    was_used: bool = False

    def note_use(self) -> None:
        """Called when the loader gets further than a peek."""
        if self.was_used:
            return
        kind, self.was_used = self.kind, True
        kind.after_used = max(kind.after_used, self.index + 1)
        kind.next_index = max(kind.next_index, kind.after_used)
        kind.unused = 0


class LoaderNumbering:
    """Hands out the numbers. Each rank has its own, since one rank may set up a loader alone."""

    def __init__(self) -> None:
        self.count = 0
        self.kinds: dict[str, Kind] = {}

    def take(self, loader: DataLoader[Any]) -> LoaderNumber:
        """The number for a loader that is being set up."""
        kind = self.kinds.setdefault(_describe(loader), Kind())
        place = kind.unused
        kind.unused += 1
        if not kind.after_used and place == len(kind.first):
            kind.first.append(self.count)
            self.count += 1
        index = kind.next_index if kind.after_used else kind.first[place]
        kind.next_index = index + 1
        return LoaderNumber(index, kind.first[place] if place < len(kind.first) else index, kind)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, for a checkpoint."""
        kinds = {name: {"first": list(kind.first), "after_used": kind.after_used} for name, kind in self.kinds.items()}
        return {"count": self.count, "kinds": kinds}


def _describe(loader: DataLoader[Any]) -> str:
    """Text that is the same for loaders that are built alike."""
    dataset = loader.dataset
    has_length = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    length = len(dataset) if has_length else None  # type: ignore[arg-type]
    return f"{type(dataset).__name__}, length {length}, {type(loader.sampler).__name__}"
