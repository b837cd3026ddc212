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
class _Kind:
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
    kind: _Kind
    was_used: bool = False

    def note_use(self) -> None:
        """Called when the loader gets further than a peek."""
        if self.was_used:
            return
        kind, self.was_used = self.kind, True
        kind.after_used = max(kind.after_used, self.index + 1)
        kind.next_index = max(kind.next_index, kind.after_used)
        kind.unused = 0

    def exchange(self, index: int) -> None:
        """Hand the number of a loader that has not been used back, for the one that a checkpoint has."""
        if self.kind.next_index == self.index + 1 > self.kind.after_used > 0:
            self.kind.next_index = self.index
        self.index = self.saved_index = index


class LoaderNumbering:
    """Hands out the numbers. Each rank has its own, since one rank may set up a loader alone."""

    def __init__(self) -> None:
        self._count = 0
        self._kinds: dict[str, _Kind] = {}

    def take(self, loader: DataLoader[Any]) -> LoaderNumber:
        """The number for a loader that is being set up."""
        kind = self._kinds.setdefault(_describe(loader), _Kind())
        place = kind.unused
        kind.unused += 1
        if not kind.after_used and place == len(kind.first):
            kind.first.append(self._count)
            self._count += 1
        index = kind.next_index if kind.after_used else kind.first[place]
        kind.next_index = index + 1
        return LoaderNumber(index, kind.first[place] if place < len(kind.first) else index, kind)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, for a checkpoint."""
        kinds = {name: {"first": list(kind.first), "after_used": kind.after_used} for name, kind in self._kinds.items()}
        return {"count": self._count, "kinds": kinds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the numbering of a saved run."""
        self._count = max(self._count, state["count"])
        for name, saved in (state["kinds"] if "kinds" in state else _kinds_of_older_state(state)).items():
            kind = self._kinds.setdefault(name, _Kind())
            kind.first = saved["first"] + kind.first[len(saved["first"]) :]
            kind.after_used = saved["after_used"]
            if kind.after_used:
                kind.next_index, kind.unused = max(kind.after_used, kind.first[-1] + 1), 0


def _kinds_of_older_state(state: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints list the loaders that were alive. The others of a kind counted on from `count`."""
    kinds: dict[str, Any] = {}
    for loader in state["loaders"]:
        kind = kinds.setdefault(loader["description"], {"first": [], "after_used": 0})
        kind["first"].append(loader["index"])
        if loader["epoch"] or loader["description"] in state["dropped"]:
            kind["after_used"] = state["count"]
    return kinds


def _describe(loader: DataLoader[Any]) -> str:
    """Text that is the same for loaders that are built alike."""
    dataset = loader.dataset
    has_length = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    length = len(dataset) if has_length else None  # type: ignore[arg-type]
    return f"{type(dataset).__name__}, length {length}, {type(loader.sampler).__name__}"
