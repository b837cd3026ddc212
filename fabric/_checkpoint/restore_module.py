"""Loading a module. Its parameters and buffers are copied from the CPU in place, which takes no device memory.

Most entries are read first and then given to `load_state_dict`. Two kinds go from the file straight to their tensor,
and `load_state_dict` is given that tensor itself, so that its hooks and checks still run:

- A parameter that has no memory yet only takes note of the file. Set-up reads each rank's shard of it.
- With `streams`, any plain tensor or DTensor of a module that has no loading code of its own. That takes no memory
  beside the model's, at the price that a read error leaves the model partly loaded.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint import tensors, undo, weight_checks
from fabric._checkpoint.capture import live_state_dict, without_compile_prefix
from fabric._checkpoint.lazy_tensor import LazyTensor
from fabric._checkpoint.staging import Source, Staged, is_on_device
from fabric._checkpoint.storage import wrap_errors
from fabric._core import shards, torch_private, tree
from fabric._parallel import deferred
from fabric._parallel.full_weights import ShardFullTensors
from fabric._parallel.placement import is_deferred
from fabric._quantization.loading import QuantizedLoad
from fabric.errors import CheckpointError, CheckpointKeyError


class ModuleLoad:
    """The constructor reads the saved state dict and raises if it does not fit. `apply` changes the module."""

    def __init__(
        self,
        source: Source,
        module: nn.Module,
        saved: Any,
        path: tree.Path,
        omitted: Collection[str] = (),
        streams: bool = False,
    ) -> None:
        """The keys that the checkpoint has `omitted` on purpose keep their values, in a strict load too."""
        if not isinstance(saved, Mapping):
            raise source.mismatch(path, f"is a {type(saved).__name__} there, not a module's state dict")
        self._source, self._module = source, module
        source.strategy.precision.widen_before_load(module, _rounded_by_load(module, saved))
        live = live_state_dict(module)
        found = _with_live_keys(saved, live)
        matches_no_key = bool(found and live) and found.keys().isdisjoint(live)
        self._omitted = {key for key in live if without_compile_prefix(key) in omitted}
        self._quantized = QuantizedLoad(module, found)
        self._omitted |= self._quantized.keys | self._quantized.parameter_names
        live, found = ({k: v for k, v in keys.items() if k not in self._quantized.keys} for keys in (live, found))
        self.targets: dict[str, Tensor] = {
            key: value
            for key, value in live.items()
            if key in found and isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        """The module's tensors for which the checkpoint has a value."""
        self._values: OrderedDict[Any, Any] = OrderedDict()
        torch_private.copy_state_dict_metadata(saved, self._values)
        self._extra_state: dict[str, Staged] = {}
        """Entries that are no parameter or buffer. The module's own code keeps them, on the device that they have."""
        self._in_memory: set[str] = set()
        """Entries that are certainly no view of a mapped file."""
        self._unread: dict[str, Any] = {}
        """Entries that go from the file straight to their tensor."""

        registered = {_key(tensor) for tensor in (*module.parameters(), *module.buffers())}
        # A post-hook, which every FSDP module has, never sees the values and so cannot keep any.
        custom_prefixes = _custom_loading_prefixes(module, post_hooks=False)
        for key, value in found.items():
            if key in live:
                is_extra = not isinstance(live[key], Tensor) or _key(live[key]) not in registered
            else:
                is_extra = str(key).startswith(custom_prefixes)
            if is_extra and (str(key).startswith(custom_prefixes) or str(key).endswith("_extra_state")):
                at = (*path, without_compile_prefix(str(key)))
                self._extra_state[key] = source.stage(value, tensors.by_path(live.get(key), at), at)
                self._values[key] = self._extra_state[key].values
            elif key not in live:
                self._values[key] = value  # nothing will look at it
            elif not is_extra and self._can_fill(key, value, streams and not key.startswith(custom_prefixes)):
                self._unread[key], self._values[key] = value, live[key].detach()
            else:
                may_be_kept = key not in self.targets or key.startswith(custom_prefixes)
                self._values[key] = source.read_like(value, live[key], keep=may_be_kept)
                if isinstance(value, LazyTensor) or may_be_kept:
                    self._in_memory.add(key)
        self._check_fit(live, found, path)
        if matches_no_key and not source.strict and not self._custom_code_uses(list(found)):
            raise CheckpointKeyError(
                f"No key of {source.name} is one of {_describe(path)}, so nothing would be loaded: it has "
                f"{list(found)[:4]}, not {list(live)[:4]}. Use fabric.load() for a state that holds a model, or give "
                "load_raw a `rename` function."
            )
        if not streams:  # `key_matching` has checked the weights of `load_raw`
            weight_checks.check_ties(found, self.targets)

    def _can_fill(self, key: str, value: Any, streams: bool) -> bool:
        """Whether an entry can go from the file straight to its tensor."""
        target = self.targets.get(key)
        if target is None or not (isinstance(value, LazyTensor) or _is_plain(value)) or value.shape != target.shape:
            return False
        if self._waits_for_set_up(target):
            return True
        return streams and not target.is_meta and _is_plain(target if target.is_sparse else shards.to_local(target))

    def _waits_for_set_up(self, tensor: Tensor) -> bool:
        is_empty_parameter = type(tensor) is nn.Parameter and tensor.is_meta and tensor.numel() > 0
        return is_deferred(tensor) or (is_empty_parameter and self._source.strategy.shards_model)

    def _check_fit(self, live: dict[str, Any], found: dict[str, Any], path: tree.Path) -> None:
        source = self._source
        what = _describe(path)
        wrong_shape = [key for key, value in self.targets.items() if getattr(found[key], "shape", None) != value.shape]
        missing = [key for key in live if source.strict and key not in found and key not in self._omitted]
        unexpected = [key for key in found if source.strict and key not in live]
        doubtful = wrong_shape + missing + unexpected
        if doubtful and not self._custom_code_accepts(doubtful):
            for key in wrong_shape:
                source.check_shape(live[key], found[key], (*path, key))
            raise CheckpointKeyError(
                f"{source.name} does not fit {what}: missing keys {missing[:8]}, unexpected keys {unexpected[:8]}. "
                f"Build the same model, {'' if path else 'give load_raw a `rename` function, '}or pass strict=False."
            )

    def _custom_code_accepts(self, keys: list[Any]) -> bool:
        """A module with loading code of its own may rename or resize entries. Find out on a copy, on the CPU."""
        prefixes = _custom_loading_prefixes(self._module, post_hooks=True)
        if not all(str(key).startswith(prefixes) for key in keys):
            return False
        try:
            self._load_into(self._copy_on_cpu(), copy.copy(self._values))
        except Exception:
            return False
        return True

    def _custom_code_uses(self, keys: list[Any]) -> bool:
        """Whether loading code of the module's own takes any of these keys, none of which the module has."""
        prefixes = _custom_loading_prefixes(self._module, post_hooks=False)
        if not any(str(key).startswith(prefixes) for key in keys):
            return False
        try:
            _, unexpected = self._copy_on_cpu().load_state_dict(copy.copy(self._values), strict=False)
        except Exception:  # a module that cannot be copied may still load, and any other failure comes again
            return True
        return not set(unexpected).issuperset(keys)

    def _copy_on_cpu(self) -> nn.Module:
        own = (*self._module.parameters(), *self._module.buffers())
        on_cpu = {id(tensor): tensors.to_device(tensor, tensors.CPU) for tensor in own if is_on_device(tensor)}
        return copy.deepcopy(self._module, on_cpu)

    def may_fail(self) -> bool:
        """Whether `apply` does more than copy between dense tensors that are known to fit."""
        for inner in self._module.modules():
            homes = [str(getattr(code, "__module__", "")) for code in torch_private.loading_code(inner)]
            if not all(home.startswith(("torch.", "fabric.")) for home in homes):
                return True
        return not all(key in self._unread or can_copy(live, self._values[key]) for key, live in self.targets.items())

    def back_up(self) -> undo.Undo:
        """Copy what `apply` may change to the CPU."""
        live = live_state_dict(self._module)
        loaded = [value for key, value in live.items() if isinstance(value, Tensor) and key not in self._omitted]
        return undo.of_module(self._module, loaded)

    def apply(self) -> None:
        """Load the module."""
        self._fill_from_file()
        self._materialize_meta_tensors()
        self._quantized.apply()
        for key, staged in self._extra_state.items():
            self._values[key] = staged.on_devices()
        devices = {name: tensor.device for name, tensor in self._named_tensors() if is_on_device(tensor)}
        self._load_into(self._module, self._values)
        for name, tensor in self._named_tensors():
            if name in devices and tensor.is_cpu:  # custom loading code has assigned the CPU tensor that it was given
                owner, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(owner), attribute, tensors.to_device(tensor, devices[name]))

    def _fill_from_file(self) -> None:
        for key in self._unread:
            self._values[key] = None  # a parameter that has a view cannot be replaced in place
        for target, key in {self.targets[key]: key for key in self._unread}.items():  # a tied weight is read once
            if self._waits_for_set_up(target):
                deferred.load_later(target, self._unread[key])
                continue
            try:
                with wrap_errors("read", self._source.name):
                    index = shards.slices(shards.shard_bounds(target))
                    shards.read_into(shards.to_local(target).detach(), self._unread[key], index)
            except CheckpointError as error:
                raise type(error)(
                    f"The model is partly loaded, since {key!r} could not be read. Load it again before using it. "
                    f"{error}"
                ) from error
        for key in self._unread:
            target = self.targets[key].detach()
            # Loading code may change what it is given, and a copy of a deferred tensor costs nothing.
            self._values[key] = target.clone() if is_deferred(target) else target

    def _load_into(self, module: nn.Module, values: Any) -> None:
        if not (self._omitted and self._source.strict):
            module.load_state_dict(values, strict=self._source.strict)
            return
        missing, unexpected = module.load_state_dict(values, strict=False) or ((), ())
        if wrong := [key for key in (*missing, *unexpected) if key not in self._omitted]:
            raise CheckpointKeyError(f"{self._source.name} and the model differ in the keys {wrong[:8]}.")

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        return [*self._module.named_parameters(), *self._module.named_buffers()]

    def _materialize_meta_tensors(self) -> None:
        # A model that set-up will shard stays memory-mapped, so that each rank reads only the pages of its shards.
        copy_all = self._source.mapped and not self._source.strategy.shards_model
        used = set()
        for key, tensor in self.targets.items():
            if tensor.is_meta and not shards.is_sharded(tensor) and not is_deferred(tensor):
                memory = tensors.memory_key(self._values[key])
                # Weights that were tied when saved, and are not tied here, must not share memory.
                must_copy = memory in used or (copy_all and key not in self._in_memory)
                _swap_in(tensor, self._values[key].to(tensor.dtype, copy=must_copy))
                used.add(memory)
                self._values[key] = tensor.detach()


def _rounded_by_load(module: nn.Module, saved: Mapping[Any, Any]) -> list[Tensor]:
    """The module's 16-bit tensors that are saved in fp32."""
    if not any(tensor.itemsize == 2 for tensor in (*module.parameters(), *module.buffers())):
        return []
    live = live_state_dict(module)
    in_fp32 = [
        key for key, value in _with_live_keys(saved, live).items() if getattr(value, "dtype", 0) == torch.float32
    ]
    return [live[key] for key in in_fp32 if isinstance(live.get(key), Tensor) and live[key].itemsize == 2]


def can_copy(live: Tensor, saved: Any) -> bool:
    """Whether `live.copy_(saved)` is certain to work, given equal shapes."""
    if not isinstance(saved, Tensor) or saved.is_meta:
        return False
    if live.is_meta:
        return True
    live, saved = (shards.to_local(tensor) if shards.is_sharded(tensor) else tensor for tensor in (live, saved))
    if not (_is_plain(live) and _is_plain(saved)) or live.is_inference():
        return False
    return live.is_contiguous() or 0 not in live.stride()


def _describe(path: tree.Path) -> str:
    return tree.show_path(path, "state") if path else "the model"


def _key(tensor: Tensor) -> Any:
    return id(tensor) if nn.parameter.is_lazy(tensor) else tensors.memory_key(shards.to_local(tensor))


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _with_live_keys(saved: Mapping[Any, Any], live: dict[str, Any]) -> dict[Any, Any]:
    """The saved entries under the live module's keys, with tied weights that were saved once under all their keys."""
    live_keys = {without_compile_prefix(key): key for key in live}
    found = {live_keys.get(without_compile_prefix(str(key)), key): value for key, value in saved.items()}
    by_tensor = {id(live[key]): value for key, value in found.items() if isinstance(live.get(key), Tensor)}
    for key, tensor in live.items():
        if key not in found and id(tensor) in by_tensor:
            found[key] = by_tensor[id(tensor)]
    return found


def _custom_loading_prefixes(module: nn.Module, post_hooks: bool) -> tuple[str, ...]:
    """The key prefixes of the submodules that override or hook the loading of their state dict."""
    return tuple(
        f"{name}." if name else ""
        for name, inner in module.named_modules()
        if torch_private.has_custom_loading(inner, ignored_hooks=ShardFullTensors)
        or type(inner).load_state_dict is not nn.Module.load_state_dict
        or (post_hooks and torch_private.has_load_post_hooks(inner))
    )


def _swap_in(meta: Tensor, values: Tensor) -> None:
    """Give a meta tensor values in place, so that ties and optimizers still point to it."""
    filled = nn.Parameter(values, meta.requires_grad) if isinstance(meta, nn.Parameter) else values.detach()
    vars(filled).update(vars(meta))
    torch.utils.swap_tensors(meta, filled)
