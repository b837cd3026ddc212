"""Finding which parameter has taken the place of which, once sharding, quantizing or materializing made new ones."""

from typing import Any

from torch import Tensor, nn

from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import is_managed_by_fsdp, parameter_slots
from fabric._parallel.placement import Slot, parameter_in, slots_by_name
from fabric.errors import ConfigError


class ReplacedParameters:
    """A module's parameters as they were before set-up, with the slots and the names that each had."""

    def __init__(self, before: dict[str, tuple[Slot, Tensor]]) -> None:
        """`before` has each name's slot, and the parameter that was in it."""
        self._slots: dict[Tensor, list[tuple[Slot, str]]] = {}
        for name, (slot, parameter) in before.items():
            self._slots.setdefault(parameter, []).append((slot, name))

    def _find_slots(self, module: nn.Module) -> dict[Tensor, list[Slot]]:
        """Where each parameter's successor is now: in the same slot, or else under the same name."""
        by_name = slots_by_name(module)
        live = set(by_name.values())
        found: dict[Tensor, list[Slot]] = {}
        for parameter, places in self._slots.items():
            slots = [slot if slot in live else by_name.get(name) for slot, name in places]
            found[parameter] = [slot for slot in dict.fromkeys(slots) if slot is not None]
        return found

    def tie_again(self, module: nn.Module) -> None:
        """`parallelize_module` gives each owner of a tied parameter one of its own. Undo that where it is possible."""
        for slots in self._find_slots(module).values():
            for slot in slots[1:]:
                _tie(slots[0], slot)

    def successors_and_removed(self, module: nn.Module) -> tuple[dict[Tensor, Tensor], dict[Tensor, str]]:
        """The `successors` and the `removed` of a `SetupResult`."""
        kept, successors, removed = set(module.parameters()), {}, {}
        for parameter, slots in self._find_slots(module).items():
            if parameter in kept:
                continue
            if slots:
                successors[parameter] = parameter_in(slots[0])
            else:
                _, removed[parameter] = self._slots[parameter][0]
        return successors, removed


def _tie(first: Slot, second: Slot) -> None:
    kept, other = parameter_in(first), parameter_in(second)
    if other is kept:
        return
    owner, name = second
    if _layout(kept) != _layout(other) or is_managed_by_fsdp(owner):
        raise ConfigError(
            f"parallelize_fn has untied {type(owner).__name__}.{name} from {type(first[0]).__name__}.{first[1]}. "
            "Shard both the same way, and tie them again before any fully_shard call."
        )
    parameter_slots(owner)[name] = kept


def _layout(parameter: Any) -> tuple[Any, ...]:
    sharding = (parameter.device_mesh, parameter.placements) if is_sharded(parameter) else None
    return parameter.shape, sharding
