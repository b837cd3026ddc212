"""Loading a module. Its parameters and buffers are copied from the CPU in place, which takes no device memory.

Most entries are read first and then given to `load_state_dict`. Two kinds go from the file straight to their tensor,
and if there is loading code that would see them, `load_state_dict` is given that tensor itself:

- A parameter that has no memory yet only takes note of the file. Set-up reads each rank's shard of it.
- With `streams`, any plain tensor or DTensor of a module that has no loading code of its own. That takes no memory
  beside the model's, at the price that a read error leaves the model partly loaded.

Loading code of a module's own may rename or resize entries. Only it can tell whether those fit, so the module is then
backed up, and its keys are checked once that code has run.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._checkpoint.format import tensors
from fabric._checkpoint.format.lazy_tensor import LazyTensor, size_of
from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source, Staged, is_on_device
from fabric._checkpoint.load.ties import check_ties
from fabric._checkpoint.state.capture import live_state_dict, without_compile_prefix
from fabric._checkpoint.state.metrics import metric_states
from fabric._checkpoint.state.views import memory_key
from fabric._core.process import progress_bar
from fabric._core.tensors import quantized, shards, torch_private, tree
from fabric._core.tensors.torch_private import without_wrapper_names
from fabric._parallel.placement import is_deferred, is_empty
from fabric._setup import postponed_draws
from fabric._storage.paths import wrap_errors
from fabric.errors import CheckpointError, CheckpointKeyError

_SHARDING_HOOKS = ("torch.distributed.fsdp", "fabric._parallel")
"""The packages whose hooks only put shards in place."""


class ModuleRestorer(Restorer):
    """The load of one module. The `omitted` keys keep their values, in a strict load too."""

    def __init__(
        self,
        source: Source,
        module: nn.Module,
        saved: Any,
        path: tree.Path,
        omitted: Collection[str] = (),
        streams: bool = False,
    ) -> None:
        self._source, self._module, self._saved, self._path = source, module, saved, path
        self._omitted, self._streams = set(omitted), streams
        self.targets: dict[str, Tensor] = {}
        """After `check`, the module's tensors for which the checkpoint has a value."""
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        """After `apply`, the keys that only the module has, and those that only the checkpoint has."""
        self._values: OrderedDict[Any, Any] = OrderedDict()
        """What `load_state_dict` is given. A `Staged` entry is moved to its devices first."""
        self._unread: dict[str, Any] = {}
        """The entries that go from the file straight to their tensor."""
        self._quantized_keys: set[str] = set()
        """The entries that `_load_quantized` takes care of."""
        self._load_quantized: Callable[[], None] = lambda: None
        self._backup: Staged | None = None

    @override
    def check(self) -> None:
        source, module, saved = self._source, self._module, self._saved
        if not isinstance(saved, Mapping):
            raise source.mismatch(self._path, f"is a {type(saved).__name__} there, not a module's state dict")
        source.strategy.precision.widen_before_load(module, _rounded_by_load(module, saved))
        live = live_state_dict(module)
        found = _with_live_keys(saved, live)
        self._omitted = {key for key in live if without_compile_prefix(key) in self._omitted}
        if quantized.has_quantized_layers(module) or any(str(key).endswith("SCB") for key in found):
            from fabric._quantization.loading import QuantizedLoad

            load = QuantizedLoad(module, found)
            self._quantized_keys, self._load_quantized = load.keys, load.apply
            self._omitted |= load.keys | load.parameter_names
            live, found = ({k: v for k, v in entries.items() if k not in load.keys} for entries in (live, found))
        for key, value in live.items():
            if key in found and isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                self.targets[key] = value

        own_code = _own_loading_code(module)
        fits = self._check_fit(live, found, tuple(own_code))
        check_ties(found, self.targets)
        self._read(live, found, tuple(own_code))
        # Optimizer state follows its parameter, so one on the meta device must be loaded with the undoable parts.
        is_needed_early = any(target.is_meta for target in self.targets.values())
        self.is_undoable |= not fits or (not self._streams and (is_needed_early or self._may_fail(own_code)))

    def _check_fit(self, live: dict[str, Any], found: dict[str, Any], with_own_code: tuple[str, ...]) -> bool:
        """Raise if the keys or shapes do not fit. Returns False if the module's own code may yet make them fit."""
        wrong_shape = [key for key, value in self.targets.items() if getattr(found[key], "shape", None) != value.shape]
        missing = [key for key in live if key not in found and key not in self._omitted]
        unexpected = [key for key in found if key not in live]
        self._matches_no_key = bool(found and live) and len(unexpected) == len(found) and not self._quantized_keys
        doubtful = wrong_shape + (missing + unexpected if self._source.strict else [])
        may_be_renamed = self._matches_no_key and any(str(key).startswith(with_own_code) for key in found)
        if (doubtful or may_be_renamed) and all(str(key).startswith(with_own_code) for key in doubtful):
            return False
        for key in wrong_shape:
            self._source.check_shape(live[key], found[key], (*self._path, key))
        self._check_keys(missing, unexpected)
        return True

    def _check_keys(self, missing: list[str], unexpected: list[str]) -> None:
        source, what = self._source, tree.show_path(self._path, "state") if self._path else "the model"
        if source.strict and (missing or unexpected):
            raise CheckpointKeyError(
                f"{source.name} does not fit {what}: missing keys {missing[:8]}, unexpected keys {unexpected[:8]}. "
                f"Build the same model, {'' if self._path else 'give load_raw a `rename`, '}or pass strict=False."
            )
        if self._matches_no_key and set(unexpected).issuperset(self._saved):
            raise CheckpointKeyError(
                f"No key of {source.name} is one of {what}, so nothing would be loaded: it has {unexpected[:4]}, not "
                f"{missing[:4]}. Use fabric.load() for a state that holds a model, or give load_raw a `rename`."
            )

    def _read(self, live: dict[str, Any], found: dict[str, Any], with_own_code: tuple[str, ...]) -> None:
        source, module = self._source, self._module
        torch_private.copy_state_dict_metadata(self._saved, self._values)
        registered = {_local_memory_key(tensor) for tensor in (*module.parameters(), *module.buffers())}
        live = metric_states(module) | live
        entries: Iterable[tuple[str, Any]] = found.items()
        if not self._streams:
            entries = progress_bar.track("Reading weights", found.items(), lambda entry: size_of(entry[1]))
        for key, value in entries:
            has_own_code = str(key).startswith(with_own_code)
            is_registered = isinstance(live.get(key), Tensor) and _local_memory_key(live[key]) in registered
            if has_own_code and not is_registered:  # extra state, which that code keeps on the device that it is given
                self._values[key] = source.stage(value, live.get(key), (*self._path, without_compile_prefix(str(key))))
            elif key not in live:
                self._values[key] = value  # nothing will look at it
            elif is_registered and self._can_fill(key, value, self._streams and not has_own_code):
                self._unread[key] = value
                if has_own_code:
                    self._values[key] = None
            else:
                may_be_kept = has_own_code or key not in self.targets or self.targets[key].is_meta
                self._values[key] = source.read_like(value, live[key], keep=may_be_kept)

    def _can_fill(self, key: str, value: Any, streams: bool) -> bool:
        """Whether an entry can go from the file straight to its tensor."""
        target = self.targets.get(key)
        if target is None or not (isinstance(value, LazyTensor) or _is_plain(value)) or value.shape != target.shape:
            return False
        if self._waits_for_set_up(target):
            return True
        return streams and not target.is_meta and _is_plain(target if target.is_sparse else shards.to_local(target))

    def _waits_for_set_up(self, tensor: Tensor) -> bool:
        is_meta_parameter = type(tensor) is nn.Parameter and tensor.is_meta and tensor.numel() > 0
        return is_deferred(tensor) or (is_meta_parameter and self._source.strategy.shards_model)

    def _may_fail(self, own_code: dict[str, list[str]]) -> bool:
        """Whether `apply` does more than torch's and fabric's copies between dense tensors."""
        if not all(home.startswith(("torch.", "fabric.")) for homes in own_code.values() for home in homes):
            return True
        return not all(key in self._unread or _can_copy(live, self._values[key]) for key, live in self.targets.items())

    @override
    def apply(self) -> None:
        if self.is_undoable:
            self._backup = Staged.backup(self._entries_with_values(), self._path)
        self._fill_from_file()
        if not self.is_undoable and not self._streams:  # so nothing follows but copies into them
            postponed_draws.cancel(self.targets.values())
        self._materialize_meta_tensors()
        self._load_quantized()
        result = self._load(self._values, self._source.strict and not self._omitted)
        left_out = self._omitted | (self._unread.keys() - self._values.keys())
        omitted = set(map(without_wrapper_names, left_out))  # torch reports keys with those names
        self.missing, self.unexpected = (
            [k for k in keys if without_wrapper_names(k) not in omitted] for keys in result
        )
        self._check_keys(self.missing, self.unexpected)

    @override
    def undo(self) -> None:
        if self._backup is None:
            return
        values = self._backup.values
        for key in values:
            if key not in self.targets:
                values[key] = self._backup.child(key).on_devices()
        self._load(values, strict=False)

    def _entries_with_values(self) -> Any:
        """The entries of the live state dict that the load may change, but for tensors that have no memory."""
        entries = self._module.state_dict()
        entries.update(metric_states(self._module))
        for key, value in list(entries.items()):
            has_no_values = isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or is_empty(value))
            is_left_alone = key in self._omitted and key not in self._quantized_keys
            if has_no_values or is_left_alone:
                del entries[key]
        return entries

    def _load(self, values: Any, strict: bool) -> tuple[list[str], list[str]]:
        """Call `load_state_dict`, and return the missing and the unexpected keys."""
        module = self._module
        values.update({key: value.on_devices() for key, value in values.items() if isinstance(value, Staged)})
        devices = {name: tensor.device for name, tensor in _named_tensors(module) if is_on_device(tensor)}
        # torch's own method returns those keys. Another may not, and then has to check them itself.
        is_torchs = type(module).load_state_dict is nn.Module.load_state_dict
        result = module.load_state_dict(values, strict=strict and not is_torchs)
        for name, tensor in _named_tensors(module) if devices else ():
            if name in devices and tensor.is_cpu:  # loading code has assigned the CPU tensor that it was given
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, tensors.to_device(tensor, devices[name]))
        return result if isinstance(result, tuple) else ([], [])

    def _fill_from_file(self) -> None:
        keys = {self.targets[key]: key for key in self._unread}  # a tied weight is read once
        for target, key in progress_bar.track("Loading", keys.items(), lambda entry: size_of(entry[0])):
            if self._waits_for_set_up(target):
                from fabric._setup.deferred import load_later

                load_later(target, self._unread[key])
                continue
            postponed_draws.cancel([target])
            try:
                with wrap_errors("read", self._source.name):
                    index = shards.slices(shards.shard_bounds(target))
                    shards.read_into(shards.to_local(target).detach(), self._unread[key], index)
            except CheckpointError as error:
                raise type(error)(
                    f"The model is partly loaded, since {key!r} could not be read. Load it again before using it. "
                    f"{error}"
                ) from error
        for key in self._unread.keys() & self._values.keys():
            target = self.targets[key].detach()
            # Loading code may change what it is given, and a copy of a deferred tensor costs nothing.
            self._values[key] = target.clone() if is_deferred(target) else target

    def _materialize_meta_tensors(self) -> None:
        used = set()
        for key, tensor in self.targets.items():
            if tensor.is_meta and not shards.is_sharded(tensor) and not is_deferred(tensor):
                values = self._values[key]
                # Weights that were tied when saved, and are not tied here, must not share memory.
                must_copy = memory_key(values) in used
                used.add(memory_key(values))
                _swap_in(tensor, values.to(tensor.dtype, copy=must_copy))
                self._values[key] = tensor.detach()


def _own_loading_code(module: nn.Module) -> dict[str, list[str]]:
    """For the key prefix of each submodule that overrides or hooks its loading, the Python modules of that code."""
    found = {}
    for name, inner in module.named_modules():
        homes = [str(getattr(code, "__module__", "")) for code in torch_private.loading_code(inner)]
        if homes := [home for home in homes if home != nn.Module.__module__ and not home.startswith(_SHARDING_HOOKS)]:
            found[f"{name}." if name else ""] = homes
    return found


def _rounded_by_load(module: nn.Module, saved: Mapping[Any, Any]) -> list[Tensor]:
    """The module's 16-bit tensors that are saved in fp32."""
    if not any(tensor.itemsize == 2 for tensor in (*module.parameters(), *module.buffers())):
        return []
    live = live_state_dict(module)
    in_fp32 = [
        key for key, value in _with_live_keys(saved, live).items() if getattr(value, "dtype", 0) == torch.float32
    ]
    return [live[key] for key in in_fp32 if isinstance(live.get(key), Tensor) and live[key].itemsize == 2]


def _with_live_keys(saved: Mapping[Any, Any], live: dict[str, Any]) -> dict[Any, Any]:
    """The saved entries under the live module's keys, with tied weights that were saved once under all their keys."""
    live_keys = {without_compile_prefix(key): key for key in live}
    found = {live_keys.get(without_compile_prefix(str(key)), key): value for key, value in saved.items()}
    by_tensor = {id(live[key]): value for key, value in found.items() if isinstance(live.get(key), Tensor)}
    for key, tensor in live.items():
        if key not in found and id(tensor) in by_tensor:
            found[key] = by_tensor[id(tensor)]
    return found


def _can_copy(live: Tensor, saved: Any) -> bool:
    """Whether `live.copy_(saved)` is certain to work, given equal shapes."""
    if not isinstance(saved, Tensor) or saved.is_meta:
        return False
    live, saved = (shards.to_local(tensor) if shards.is_sharded(tensor) else tensor for tensor in (live, saved))
    return _is_plain(live) and _is_plain(saved)


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _local_memory_key(tensor: Tensor) -> Any:
    return id(tensor) if nn.parameter.is_lazy(tensor) else memory_key(shards.to_local(tensor))


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _swap_in(meta: Tensor, values: Tensor) -> None:
    """Give a meta tensor values in place, so that ties and optimizers still point to it."""
    filled = nn.Parameter(values, meta.requires_grad) if isinstance(meta, nn.Parameter) else values.detach()
    vars(filled).update(vars(meta))
    torch.utils.swap_tensors(meta, filled)
