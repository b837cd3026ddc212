"""Loading an optimizer whose state dict has torch's layout. `objects.py` loads those with any other.

torch's `load_state_dict` builds the new state on the device while the old one is still there. To stay below the
memory that training needs, the old state is freed first.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from typing_extensions import override

from fabric._checkpoint.format import tensors
from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load.optimizer_order import OrderRestorer
from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source, Staged, is_on_device
from fabric._checkpoint.state.capture import KERNEL_OPTIONS
from fabric._checkpoint.state.zero_shards import is_share_of_rank_zero
from fabric._core.process import progress_bar
from fabric._core.tensors import quantized, tree
from fabric._parallel.optimizers.step import optimizers_in, state_of
from fabric._step.optimizer import find_record
from fabric.errors import CheckpointError

# Options that torch has added over the years, and fills in itself when a state dict lacks them.
_LATER_OPTIONS = {*KERNEL_OPTIONS, "differentiable", "maximize", "decoupled_weight_decay"}
_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class OptimizerRestorer(Restorer):
    """The load of one optimizer, which comes after that of its `order`."""

    is_undoable = True

    def __init__(self, source: Source, order: OrderRestorer, saved: Any, path: tree.Path) -> None:
        self._source, self._order, self._saved, self._path = source, order, saved, path
        self._optimizer = order.optimizer
        self._is_torchs = type(order.optimizer).__module__.startswith("torch.")
        self._state: dict[Any, Any] = {}
        """Each parameter's state, by its index. State that belongs to no parameter is `Staged`."""
        self._devices: dict[Tensor, dict[Any, torch.device]] = {}
        """By parameter and key, the destination of state that does not simply follow its parameter."""
        self._backup: Staged | None = None

    @override
    def check(self) -> None:
        source, optimizer, saved, path = self._source, self._optimizer, self._saved, self._path
        record = find_record(optimizer)
        lacking_options = self._check_fit(saved["param_groups"], path)
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self._order.parameters, strict=True))
        if KEY not in source.saved:  # fabric's own checkpoints hold all ranks' state
            self._check_is_whole(parameters)

        rest = {key: value for key, value in saved.items() if key != "state"}  # the groups, and what a subclass adds
        live = optimizer.state_dict() if len(rest) > 1 else {"param_groups": optimizer.param_groups}
        self._rest = source.stage(rest, {key: live.get(key) for key in rest}, path)
        same_kernels = {}
        for group, live_group in zip(self._rest.values["param_groups"], optimizer.param_groups, strict=True):
            is_same = all(bool(group.get(name)) == bool(live_group.get(name)) for name in ("fused", "capturable"))
            same_kernels.update(dict.fromkeys(group["params"], is_same))
            group.update({name: live_group[name] for name in KERNEL_OPTIONS & live_group.keys()})
            for name in lacking_options:  # only with strict=False. Without them it could not step
                group.setdefault(name, live_group[name])

        for index, values in progress_bar.track("Reading optimizer state", saved["state"].items()):
            at, parameter = (*path, "state", index), parameters.get(index)
            if parameter is None:
                self._state[index] = source.stage(values, state_of(optimizer).get(index), at)
            elif record is None or record.step.owns(parameter):
                self._state[index] = self._read_state(parameter, values, at)
                if same_kernels[index] and isinstance(values, Mapping):
                    self._devices[parameter] = self._destinations(parameter, values, at)

    def _check_fit(self, groups: Any, path: tree.Path) -> list[str]:
        """Raise unless the groups fit. Returns the options that the saved ones lack."""
        source, optimizer = self._source, self._optimizer
        there = [len(group["params"]) for group in groups]
        here = [len(group["params"]) for group in optimizer.param_groups]
        if there != here:
            raise source.mismatch(path, f"has groups of {there} parameters there, but of {here} here")
        # A wrapper's own defaults need not be in the groups, which belong to the optimizer that it wraps.
        options = getattr(optimizer, "defaults", {}).keys() & optimizer.param_groups[0].keys()
        lacking = sorted(options - _LATER_OPTIONS - groups[0].keys())
        if source.strict and lacking:
            name = type(optimizer).__name__
            raise source.mismatch(path, f"is the state of another optimizer than {name}: it lacks {lacking}")
        return [name for name in lacking if all(name in group for group in optimizer.param_groups)]

    def _check_is_whole(self, parameters: dict[Any, Tensor]) -> None:
        """Raise if `torch.save` has written one rank's share of the state under ZeRO."""
        trained = {index: p for index, p in parameters.items() if p.requires_grad and not is_lazy(p)}
        has_state = [index in self._saved["state"] for index in trained]
        if is_share_of_rank_zero([parameter.numel() for parameter in trained.values()], has_state):
            raise CheckpointError(
                f"{self._source.name} has optimizer state for only {sum(has_state)} of {len(trained)} parameters, "
                "which are rank 0's shard under ZeRO. Save with fabric.save() on all ranks. To have the other "
                "parameters start afresh, call optimizer.load_state_dict() before set-up."
            )
        if record := find_record(self._optimizer):
            record.step.check_is_whole(self._saved)

    def _read_state(self, parameter: Tensor, saved: Any, path: tree.Path) -> Any:
        """All of one parameter's state."""
        read = functools.partial(self._read, parameter)
        entries = saved.values() if isinstance(saved, Mapping) else ()
        may_be_quantized = any(isinstance(one, Mapping) or quantized.is_quantized_wrapper(one) for one in entries)
        if not (entries and (may_be_quantized or quantized.is_low_bit_optimizer(self._optimizer))):
            return tensors.map_with_paths(read, saved, path)
        from fabric._quantization import optimizer_state

        items = []
        for key, value in saved.items():
            if not optimizer_state.is_quantized_state(self._optimizer, key, value):
                items.append((key, tensors.map_with_paths(read, value, (*path, key))))
                continue
            self._source.check_shape(parameter, torch.empty(optimizer_state.saved_shape(value), device="meta"), path)
            items.append((key, optimizer_state.read(self._optimizer, parameter, key, value)))
        return tree.rebuild(saved, items)

    def _read(self, parameter: Tensor, path: tree.Path, saved: Any) -> Tensor:
        """One tensor of a parameter's state, on the CPU, and sharded as it will be."""
        layouts = self._source.layouts
        if self._is_torchs and path[-1] in _SHAPED_LIKE_THE_PARAMETER:
            self._source.check_shape(parameter, saved, path)
        like_parameter = path[-1] != "step" and saved.shape == parameter.shape
        if like_parameter and not self._is_torchs:
            like_parameter = not layouts.differs_from(path, parameter)
        template = parameter if like_parameter else layouts.template(path, saved.shape, parameter)
        tensor = self._source.read_like(saved, template)
        if type(tensor) is Tensor and like_parameter and not parameter.is_contiguous():
            # Fused kernels need the parameter's memory format.
            return torch.empty_like(parameter, dtype=tensor.dtype, device="cpu").copy_(tensor)
        return tensor

    def _destinations(self, parameter: Tensor, saved: Mapping[Any, Any], path: tree.Path) -> dict[Any, torch.device]:
        """Where the state was, if some of it was on a device. It tells, for instance, which counters are on the CPU."""
        if getattr(self._optimizer, "is_paged", False):  # bitsandbytes' paged state only looks as if it is on the CPU
            return {}
        if is_on_device(parameter):
            devices = {key: self._source.layouts.device((*path, key)) for key, one in saved.items() if is_tensor(one)}
            if any(device != tensors.CPU for device in devices.values()):
                return devices
        live = state_of(self._optimizer).get(parameter)
        if not isinstance(live, Mapping):
            return {}
        return {key: value.device for key, value in live.items() if isinstance(value, Tensor) and not value.is_meta}

    @override
    def apply(self) -> None:
        self._backup = Staged.backup(self._optimizer.state_dict(), self._path, copied=has_own_loading(self._optimizer))
        with old_state_off_device(self._optimizer):
            state = {key: v.on_devices() if isinstance(v, Staged) else v for key, v in self._state.items()}
            self._optimizer.load_state_dict({**self._rest.on_devices(), "state": state})
        # torch moves all but `step` to the parameter's device, and a subclass may move nothing.
        for parameter, devices in self._devices.items():
            loaded = state_of(self._optimizer).get(parameter, {})
            for key, device in devices.items():
                if isinstance(loaded.get(key), Tensor):
                    loaded[key] = tensors.to_device(loaded[key], device)

    @override
    def undo(self) -> None:
        if self._backup is not None:
            with old_state_off_device(self._optimizer):
                self._optimizer.load_state_dict(self._backup.on_devices())


def has_own_loading(value: Any) -> bool:
    """Whether `value.load_state_dict` is any other method than that of torch's optimizers."""
    return type(value).load_state_dict is not Optimizer.load_state_dict


@contextmanager
def old_state_off_device(value: Any) -> Iterator[None]:
    """Free the device memory of the optimizer state that `value.load_state_dict` is about to replace.

    torch's own method replaces all of it, so it is dropped. Any other might keep or read some, so it waits on the
    CPU, and what is still in use afterwards moves back.
    """
    if not has_own_loading(value):
        value.state.clear()
        yield
        return
    moved = _move_saved_state_to_cpu(value)
    try:
        yield
    finally:
        in_use = {id(entry) for optimizer in optimizers_in(value) for entry in state_of(optimizer).values()}
        for entry, key, device in moved:
            if id(entry) in in_use and isinstance(entry.get(key), Tensor):
                entry[key] = tensors.to_device(entry[key], device)


def _move_saved_state_to_cpu(value: Any) -> list[tuple[dict[Any, Any], Any, torch.device]]:
    """Move the optimizer state that is part of `value.state_dict()`. A scheduler's optimizer, say, is left alone."""
    optimizers = optimizers_in(value)
    saved = {id(tensor) for tensor in tensors.by_path(value.state_dict()).values()} if optimizers else set()
    entries = [entry for optimizer in optimizers for entry in state_of(optimizer).values() if isinstance(entry, dict)]
    moved = []
    for entry in entries:
        for key, tensor in entry.items():
            if id(tensor) in saved and isinstance(tensor, Tensor) and is_on_device(tensor):
                moved.append((entry, key, tensor.device))
                entry[key] = tensors.to_device(tensor, tensors.CPU)
    return moved
