"""Loading any other object that has `state_dict` and `load_state_dict`: an EMA, a scheduler, a wrapping optimizer.

Only the object can tell whether a state fits, so its earlier state dict is kept on the CPU, to be loaded again if the
load fails.

It is first given CPU tensors. An object that copies them into its own is then done, with no device memory spent. One
that keeps them has thereby freed its old ones, and is loaded a second time, with those tensors on their devices.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format import tensors
from fabric._checkpoint.load.optimizer_order import OrderRestorer
from fabric._checkpoint.load.optimizers import old_state_off_device
from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source, Staged
from fabric._checkpoint.state.capture import KERNEL_OPTIONS
from fabric._core.tensors import tree
from fabric._data.loader import FabricLoader
from fabric.errors import CheckpointError


class ObjectRestorer(Restorer):
    """The load of one object. The `omitted` entries keep their values. An optimizer has an `order`."""

    is_undoable = True

    def __init__(
        self,
        source: Source,
        target: Any,
        saved: Any,
        path: tree.Path,
        omitted: Collection[Any] = (),
        order: OrderRestorer | None = None,
    ) -> None:
        self._source, self._target, self._saved, self._path = source, target, saved, path
        self._omitted, self._order = omitted, order
        self._kept: dict[Any, Any] = {}
        self._backup: Staged | None = None

    @override
    def check(self) -> None:
        before = self._target.state_dict()
        self._kept = {name: before[name] for name in self._omitted if name in before}
        if self._order is None:
            self._staged = self._source.stage(self._saved, before, self._path)
        else:
            self._staged = self._stage_optimizer(before, self._order.parameters)

    def _stage_optimizer(self, before: Any, parameters: list[Tensor]) -> Staged:
        """Treat the state dict of a wrapped optimizer, wherever it is nested, as `OptimizerRestorer` would."""
        options = {at: leaf for at, leaf in tree.leaves(before) if "param_groups" in at and at[-1] in KERNEL_OPTIONS}
        saved = tree.map_leaves(options.get, self._saved)
        counters, shaped_like = [], {}
        for at, tensor in tensors.by_path(saved, self._path).items():
            if at[-3:-2] != ("state",) or at[-2] not in range(len(parameters)):
                continue
            parameter = parameters[at[-2]]
            if at[-1] == "step":
                counters.append(at)
            elif tensor.shape == parameter.shape and not self._source.layouts.differs_from(at, parameter):
                shaped_like[at] = parameter
        staged = self._source.stage(saved, before, self._path, shaped_like)
        for at in counters if options else ():  # torch puts them where the kernels want them
            staged.devices.pop(at, None)
        return staged

    @override
    def apply(self) -> None:
        self._backup = Staged.backup(self._target.state_dict(), self._path)
        try:
            self._load(self._staged)
        except Exception as error:
            raise self._source.refusal(self._path, error) from error

    @override
    def undo(self) -> None:
        if self._backup is None:
            return
        self._load(self._backup)
        if _outline(self._target.state_dict()) != _outline(self._backup.values):  # it adds what it is given
            raise CheckpointError(f"the {type(self._target).__name__} has kept entries that it did not have before.")

    def _load(self, staged: Staged) -> None:
        try:
            self._load_once(staged, on_device=())
        except RuntimeError:
            if not staged.devices:
                raise
            self._load_once(staged, staged.devices)  # it computes with the saved tensors and its own together
        if staged.devices:
            kinds = {at: t.device.type for at, t in tensors.by_path(self._target.state_dict(), self._path).items()}
            if misplaced := {at for at, device in staged.devices.items() if kinds.get(at) != device.type}:
                self._load_once(staged, misplaced)

    def _load_once(self, staged: Staged, on_device: Collection[tree.Path]) -> None:
        with old_state_off_device(self._target):
            # The object may pop or change entries, and the staged containers may be needed again.
            values = _copy_containers(staged.on_devices(only=on_device))
            if self._kept:
                values.update(_copy_containers(self._kept))
            self._target.load_state_dict(values)


@dataclass
class GeneratorState:
    """Gives a `torch.Generator` the two methods that `ObjectRestorer` calls."""

    generator: torch.Generator

    def state_dict(self) -> Tensor:
        return self.generator.get_state()

    def load_state_dict(self, state: Tensor) -> None:
        self.generator.set_state(state)


class LoaderRestorer(Restorer):
    """The load of a set-up loader, which can tell beforehand whether a state fits.

    Loading its own state would not undo a load: after a `break`, the next pass would then continue the old epoch.
    """

    def __init__(self, source: Source, loader: FabricLoader, saved: Any, path: tree.Path) -> None:
        self._source, self._loader, self._saved, self._path = source, loader, saved, path

    @override
    def check(self) -> None:
        self._state = self._source.read(self._saved)
        try:
            self._loader._checked_state(self._state)
        except Exception as error:
            raise self._source.refusal(self._path, error) from error

    @override
    def apply(self) -> None:
        self._loader.load_state_dict(self._state)


def _outline(state: Any) -> dict[tree.Path, bool]:
    """The paths of a state dict, and which of them hold None."""
    return {path: leaf is None for path, leaf in tree.leaves(state)}


def _copy_containers(node: Any) -> Any:
    if not isinstance(node, dict | list):
        return node
    return tree.rebuild(node, [(key, _copy_containers(value)) for key, value in tree.children(node) or ()])
