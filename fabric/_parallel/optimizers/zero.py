"""ZeRO stage 1: each parameter has one rank, its owner, that keeps its optimizer state and steps it.

torch's ZeroRedundancyOptimizer builds a second optimizer from the class and its defaults, which fails for many, and
leaves the user's own behind. Here the user's optimizer just never sees the gradients that other ranks step, and each
owner then broadcasts its parameters. That is right only for an optimizer that treats each parameter by itself:
`known_classes` lists those. It also needs the parameters in one order on all ranks, which `parameter_order` sees
to.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core.tensors import tree
from fabric._core.tensors.quantized import is_quantized
from fabric._parallel.optimizers.step import OptimizerStep, parameters_of
from fabric.errors import CheckpointError, UsageError

_ONLY_A_SHARD = (
    "Under ZeRO, optimizer.state_dict() holds only the state that this rank keeps. To save all of it, call "
    "fabric.save(path, {'model': model, 'optimizer': optimizer}) on every rank."
)


def has_state_by_parameter(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state dict has torch's layout, with no tensors beside `state` and `param_groups`."""
    saved = optimizer.state_dict()
    others = [value for key, value in saved.items() if key not in ("state", "param_groups")]
    return "state" in saved and not any(isinstance(leaf, Tensor | dict) for _, leaf in tree.leaves(others))


class StateOnAnotherRank(dict[str, Any]):
    """An empty entry of a state dict, which keeps `torch.save` from passing one rank's shard off as the whole."""

    def __missing__(self, key: str) -> NoReturn:
        raise UsageError(_ONLY_A_SHARD)

    @override
    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError(_ONLY_A_SHARD)

    def __copy__(self) -> "StateOnAnotherRank":
        return StateOnAnotherRank()

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateOnAnotherRank":
        return StateOnAnotherRank()


class ZeROStep(OptimizerStep):
    """Each rank steps the parameters that it owns."""

    needs_all_ranks = True

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        super().__init__(optimizer)
        self._comm = comm
        self._owners: dict[Tensor, int] = {}
        self._has_stepped = False

    @override
    def on_parameters_matched(self, were_reordered: bool) -> None:
        if were_reordered and not self._has_stepped:  # the optimizer may have been set up before its model
            self._owners = {}
        self._assign_owners()

    def _owner(self, parameter: Tensor) -> int:
        if parameter not in self._owners:
            self._assign_owners()
        return self._owners[parameter]

    def _assign_owners(self) -> None:
        """Give out the parameters that have no owner yet: the largest first, each to the rank that owns least."""
        parameters = parameters_of(self.optimizer)
        self._owners = {p: self._owners[p] for p in parameters if p in self._owners}
        for trained in (True, False):  # frozen ones have no state until they are unfrozen, so they count apart
            alike = [parameter for parameter in parameters if parameter.requires_grad == trained]
            loads = [0] * self._comm.size
            for parameter in sorted(alike, key=lambda p: (p not in self._owners, -p.numel())):
                owner = self._owners.setdefault(parameter, loads.index(min(loads)))
                loads[owner] += parameter.numel()

    @override
    def owns(self, parameter: Tensor) -> bool:
        return self._owner(parameter) == self._comm.rank

    @override
    @contextmanager
    def updating(self) -> Iterator[None]:
        stepped = [parameter for parameter in parameters_of(self.optimizer) if parameter.grad is not None]
        self._has_stepped = True
        hidden = {parameter: parameter.grad for parameter in stepped if not self.owns(parameter)}
        try:
            for parameter in hidden:
                parameter.grad = None
            yield
        finally:
            for parameter, grad in hidden.items():
                parameter.grad = grad
        self._broadcast_from_owners(stepped, "optimizer.step")

    @override
    def after_update_outside_step(self, method: str, used_gradients: bool) -> None:
        """Only its owner has the state from which a parameter's new value follows."""
        parameters = [p for p in parameters_of(self.optimizer) if p.requires_grad or not is_quantized(p)]
        self._broadcast_from_owners(parameters, f"optimizer.{method}")

    def _broadcast_from_owners(self, parameters: Iterable[Tensor], call: str) -> None:
        by_owner: list[list[Tensor]] = [[] for _ in range(self._comm.size)]
        for parameter in parameters:
            by_owner[self._owner(parameter)].append(parameter)
        with self._comm.call(call):
            for rank, owned in enumerate(by_owner):
                self._comm.broadcast_coalesced(owned, rank)

    @override
    def on_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """This rank's shard, with a stand-in for each entry that another rank has. A save merges those of all ranks."""
        state = dict(state_dict["state"])
        has_state = any(state.values())
        for index, parameter in enumerate(parameters_of(self.optimizer)):
            if not self.owns(parameter):
                state.pop(index, None)
                if has_state and parameter.requires_grad:
                    state[index] = StateOnAnotherRank()
        return {**state_dict, "state": state}

    @override
    def check_is_whole(self, state_dict: Any) -> None:
        """A rank may load its own shard. With another's, its parameters would start afresh."""
        state = state_dict.get("state") if isinstance(state_dict, Mapping) else None
        if not isinstance(state, Mapping):
            return
        owners = {index: self._owner(p) for index, p in enumerate(parameters_of(self.optimizer)) if p.requires_grad}
        with_state = {owner for index, owner in owners.items() if state.get(index)}
        without_state = {owner for index, owner in owners.items() if not state.get(index)}
        if len(with_state) == 1 and self._comm.rank in without_state and with_state.isdisjoint(without_state):
            raise CheckpointError(
                f"This state dict has state only for the parameters that rank {min(with_state)} steps under ZeRO, so "
                "it is another rank's shard. Save with fabric.save(). To load it anyway, and have the other parameters "
                "start afresh, call optimizer.load_state_dict() before set-up."
            )
