"""Values that name an order of the data and a position in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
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


@dataclass(eq=False)
class Cursor:
    """A position from which a pass can begin."""

    epoch: int
    order: Order
    position: int = 0
    """How many samples all ranks together have consumed."""
    source_state: Callable[[], dict[str, Any]] = dict
    """Returns what else the source needs to continue from this position, such as a stream's state dict."""
    companions: list["Cursor"] = field(default_factory=list)
    """The positions of the iterators that were created together with this one, as in `zip(loader, loader)`."""

    @staticmethod
    def start_of(epoch: int) -> "Cursor":
        """The beginning of an epoch."""
        return Cursor(epoch, Order(epoch))

    @staticmethod
    def from_state_dict(state: dict[str, Any]) -> "Cursor":
        """The reverse of `state_dict`."""
        order = Order(*state["order"]) if "order" in state else Order(state["epoch"])
        companions = [Cursor.from_state_dict(companion) for companion in state.get("companions", [])]
        source_state = {key: value for key, value in state.items() if key not in ("order", "companions")}
        return Cursor(state["epoch"], order, state["position"], source_state.copy, companions)

    def state_dict(self) -> dict[str, Any]:
        """Plain values. The keys `order` and `companions` are left out where a loop runs one pass at a time."""
        state = self.source_state() if self.position else {}
        state = {**state, "epoch": self.epoch, "position": self.position}
        if self.order.variant:
            state["order"] = [self.order.epoch, self.order.variant]
        if self.companions:
            state["companions"] = [companion.state_dict() for companion in self.companions]
        return state
