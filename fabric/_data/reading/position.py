"""Values that name an order of the data and a position in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Order:
    """Names one order of the data. Together with the loader's seed, it determines every random draw of a pass."""

    epoch: int
    """What samplers and data sets are given in `set_epoch`."""
    variant: int = 0
    """0 for the epoch's own order. A side pass has another number, and so another shuffle."""

    @property
    def seed_parts(self) -> tuple[int, ...]:
        """What goes into the seeds of a pass in this order."""
        return (self.epoch, self.variant) if self.variant else (self.epoch,)


@dataclass
class Position:
    """A place from which a pass can begin."""

    epoch: int
    order: Order
    samples: int = 0
    """How many samples of the epoch all ranks together have consumed."""
    source_state: Callable[[], dict[str, Any]] = dict
    """Returns what else the source needs to continue from here, such as a stream's state dict."""

    @staticmethod
    def start_of(epoch: int) -> "Position":
        """The beginning of an epoch."""
        return Position(epoch, Order(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Plain values."""
        state = {**(self.source_state() if self.samples else {}), "epoch": self.epoch, "position": self.samples}
        if self.order.variant:
            state["order"] = [self.order.epoch, self.order.variant]
        return state
