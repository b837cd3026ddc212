"""The record of a GPU's allocations, and of the bytes that it sends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fabric._estimate.result import Part


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory of one storage. Its part is often known only later, as when a product turns out to be a gradient."""

    part: Part
    nbytes: int = 0
    counts: bool = True


class Ledger:
    """Keeps each change of size, so that the peak can be divided into parts at the end."""

    def __init__(self) -> None:
        self.part = Part.ACTIVATIONS
        """The part that new allocations belong to."""
        self.sent = 0
        self._changes: list[tuple[Allocation, int]] = []
        self._total = self._peak = self._changes_at_peak = 0
        self._watches_peak = True

    def resize(self, allocation: Allocation, nbytes: int) -> None:
        """Allocate, or with 0, free."""
        growth, allocation.nbytes = nbytes - allocation.nbytes, nbytes
        if growth and allocation.counts:
            self._changes.append((allocation, growth))
            self._total += growth
            if self._total > self._peak and self._watches_peak:
                self._peak, self._changes_at_peak = self._total, len(self._changes)

    def leave_out(self, allocation: Allocation) -> None:
        """Stop counting memory that a real job would have on the host."""
        nbytes = allocation.nbytes
        self.resize(allocation, 0)
        allocation.nbytes, allocation.counts = nbytes, False

    @contextmanager
    def allocating(self, part: Part) -> Iterator[None]:
        """A block whose new tensors belong to `part`."""
        before, self.part = self.part, part
        try:
            yield
        finally:
            self.part = before

    @contextmanager
    def ignoring_peak(self) -> Iterator[None]:
        """A block in which only what remains afterwards counts."""
        self._watches_peak = False
        try:
            yield
        finally:
            self._watches_peak = True

    def parts_at_peak(self) -> dict[Part, int]:
        parts = dict.fromkeys(Part, 0)
        for allocation, growth in self._changes[: self._changes_at_peak]:
            parts[allocation.part] += growth
        return parts
