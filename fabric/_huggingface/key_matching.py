"""Which key of a model each key of a file of pretrained weights stands for.

Nothing is guessed from how names look. A key that the model has is taken as it is. Otherwise the model says which other
names it answers to, through the attributes that transformers and peft define, and that any module may have:

- `base_model_prefix`: the file may lack this prefix, or have it where the model does not.
- `get_base_model()`, and `base_layer` or `original_module` on a layer: the wrappers of an adapter, which a file of the
  base model knows nothing of. What they add to the model is not expected in that file.
- `_keys_to_ignore_on_load_missing` and `_keys_to_ignore_on_load_unexpected`: patterns of keys that do not count.
- The conversions that transformers has on record for it (`transformers_names`).
- `peft_config`: an adapter's file has the names that peft would save the first adapter under.
"""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._checkpoint.state.capture import live_state_dict, without_compile_prefix
from fabric._core.tensors import torch_private
from fabric._huggingface import transformers_names, weight_checks
from fabric._huggingface.export_adapters import prefix_in_file
from fabric._huggingface.plain_copy import plain_copy
from fabric._quantization.find import weight_keys
from fabric.errors import CheckpointKeyError, ConfigError

Rename = Callable[[str], str | None]


class Match(NamedTuple):
    """A saved state dict under the model's keys. Keys that the model has no use for are kept, to be reported."""

    values: Mapping[Any, Any]
    omitted: set[str]
    """The model's keys that the file need not have, and those that are mismatched."""
    mismatched: dict[str, tuple[list[int], list[int]]]
    """The model's keys that are left out for their shape, each with the file's shape and the model's."""
    has_key_of_model: bool
    base: Any
    """The model without peft's wrapper."""


def match(saved: Mapping[Any, Any], module: nn.Module, rename: Rename | None, holds_adapter: bool) -> Match:
    """`holds_adapter` says that the file has an adapter's weights, and not those of its base."""
    values = saved if rename is None else _renamed(saved, rename)
    names = _Names(module, holds_adapter)
    if not holds_adapter and not names.live.issuperset(values):
        values = transformers_names.converted(values, names.base, names.by_base_name)
    elif not holds_adapter and (unfit := {key: values[key] for key in names.of_another_shape(values)}):
        # Some conversions keep the name, and transpose or trim the tensor.
        converted = transformers_names.converted(unfit, names.base, names.by_base_name)
        values = {**values, **{key: converted[key] for key in unfit if key in converted}}
    matched: OrderedDict[Any, Any] = OrderedDict()
    torch_private.copy_state_dict_metadata(saved, matched)
    for key, value in values.items():
        if without_compile_prefix(str(key)) in names.live:
            matched[without_compile_prefix(key)] = value
    for key, value in values.items():
        name = without_compile_prefix(str(key))
        targets = names.targets_of(name)
        for target in targets:
            matched.setdefault(target, value)
        if not targets and name not in names.live and not names.is_ignored(name):
            matched[key] = value
    if not holds_adapter:
        names.add_copies_of_tied_weights(matched)

    omitted = {key for key in names.live if key not in matched and names.may_be_missing(key, holds_adapter)}
    if holds_adapter:
        if names.prompt_encoder is not None and "prompt_embeddings" in values:
            weight_checks.check_prompt_is_not_computed(names.prompt_encoder)
    elif not omitted.isdisjoint(names.of_adapters) and not names.of_adapters.issuperset(matched):
        weight_checks.check_adapters_ignore_the_base(module)
    unused = [key for key in matched if key not in names.live]
    weight_checks.check_scales_are_used(matched, names.entries, unused, module)
    mismatched = {}
    for key in names.of_another_shape(matched):
        mismatched[key] = list(matched.pop(key).shape), list(names.entries[key].shape)
    return Match(matched, omitted.union(mismatched), mismatched, len(unused) < len(matched), names.base)


def _renamed(saved: Mapping[Any, Any], rename: Rename) -> OrderedDict[Any, Any]:
    sources: dict[str, Any] = {}
    for key in saved:
        name = rename(key)
        if name is None:
            continue
        if not isinstance(name, str):
            raise ConfigError(f"rename({key!r}) returned {name!r}. Return the model's key, or None to leave it out.")
        if name in sources:
            raise CheckpointKeyError(f"rename gives both {sources[name]!r} and {key!r} the name {name!r}.")
        sources[name] = key
    return OrderedDict((name, saved[key]) for name, key in sources.items())


class _Names:
    """A model's keys, and the other names that they may have in a file."""

    def __init__(self, module: nn.Module, holds_adapter: bool) -> None:
        self.entries = {without_compile_prefix(key): value for key, value in live_state_dict(module).items()}
        """The model's state dict."""
        self._quantized = set(map(without_compile_prefix, weight_keys(module)))
        self.live = {*self.entries, *self._quantized}
        """Its keys, and those under which a file may hold the parts of its quantized weights."""
        self._modules = {
            torch_private.without_wrapper_names(f"{name}.".lstrip(".")): inner
            for name, inner in module.named_modules(remove_duplicate=False)
        }
        """Each submodule, by the prefix of its keys."""
        self.base = getattr(module, "get_base_model", lambda: module)()
        self._base_path = next((path for path, inner in self._modules.items() if inner is self.base), "")
        adapter = next(iter(getattr(module, "peft_config", None) or ()), None)
        self.prompt_encoder = self._modules.get(f"prompt_encoder.{adapter}.")
        """The first adapter's, if it learns a prompt."""
        self._prefix = f"{getattr(self.base, 'base_model_prefix', None) or ''}.".lstrip(".")

        self.by_base_name: dict[str, list[str]] = {}
        """For each key that the model had before adapters were added, the keys that stand for it now."""
        self.of_adapters: set[str] = set()
        """The keys that adapters have added, and that have no counterpart in the base model."""
        for key in sorted(self.live):
            if (name := self._name_in_base(key)) is None:
                self.of_adapters.add(key)
            else:
                self.by_base_name.setdefault(name, []).append(key)
        self._by_adapter_name = _keys_of_adapter(module, adapter, self.entries) if holds_adapter and adapter else {}
        self._prefix_in_file = prefix_in_file(module)
        self._in_adapter_file = set(self._by_adapter_name.values())
        buffers = (without_compile_prefix(name) for name, _ in module.named_buffers(remove_duplicate=False))
        self._computed = {self._name_in_base(name) for name in buffers if name not in self.live}
        """The buffers that are left out of the state dict."""

    def _name_in_base(self, key: str) -> str | None:
        """The key that this entry had before adapters were added, or None if it is an adapter's own."""
        if not key.startswith(self._base_path):
            return None
        path, kept = self._base_path, []
        parts = key.removeprefix(path).split(".")
        while parts:
            owner = self._modules.get(path)
            children = {} if owner is None else torch_private.child_slots(owner)
            if "base_layer" in children or "original_module" in children:
                if parts[0] not in ("base_layer", "original_module", "modules_to_save", "token_adapter"):
                    return None
                count = 2 if parts[0] == "modules_to_save" else 1  # a trained copy, under its adapter's name
            else:
                kept.append(parts[0])
                count = 1
            path, parts = path + ".".join(parts[:count]) + ".", parts[count:]
        return ".".join(kept)

    def _spellings(self, name: str) -> list[str]:
        return [name, self._prefix + name, name.removeprefix(self._prefix)]

    def targets_of(self, name: str) -> list[str]:
        """The model's keys that get this entry of a file."""
        if name in self._by_adapter_name:
            return [self._by_adapter_name[name]]
        if self._by_adapter_name and (key := name.removeprefix(self._prefix_in_file)) in self.live:
            return [key]  # a trained weight of the base
        for spelling in self._spellings(name):
            if spelling in self.by_base_name:
                return self.by_base_name[spelling]
        return []

    def add_copies_of_tied_weights(self, matched: dict[Any, Any]) -> None:
        """A file stores a tied head only as the embedding. Its copy in `modules_to_save` is not tied, but needs it."""
        by_tensor = {id(entry): matched[key] for key, entry in self.entries.items() if key in matched}
        for keys in self.by_base_name.values():
            tensors = {key: id(self.entries[key]) for key in keys if isinstance(self.entries.get(key), Tensor)}
            found = [by_tensor[tensor] for tensor in tensors.values() if tensor in by_tensor]
            for key, tensor in tensors.items():
                if found and tensor not in by_tensor:
                    matched[key] = found[0]

    def of_another_shape(self, matched: Mapping[Any, Any]) -> list[str]:
        """The keys whose shapes differ, but for those that are quantized, lazy, or resized by their own code."""
        return [
            key
            for key, entry in self.entries.items()
            if isinstance(entry, Tensor)
            and is_tensor(matched.get(key))
            and not (key in self._quantized or nn.parameter.is_lazy(entry))
            and matched[key].shape != entry.shape
            and not any(key.startswith(path) and _may_resize(inner) for path, inner in self._modules.items())
        ]

    def is_ignored(self, name: str) -> bool:
        """Whether an entry that the model lacks is one that older versions of a Hugging Face model used to save."""
        if not hasattr(self.base, "base_model_prefix"):
            return False
        if not self._computed.isdisjoint(self._spellings(name)) or name.endswith("rotary_emb.inv_freq"):
            return True
        return _matches_any(name, getattr(self.base, "_keys_to_ignore_on_load_unexpected", None))

    def may_be_missing(self, key: str, holds_adapter: bool) -> bool:
        """Whether the model's key keeps its value if the file lacks it."""
        if holds_adapter and self.of_adapters:
            return key not in self._in_adapter_file
        if key in self.of_adapters:
            return True
        return _matches_any(self._name_in_base(key) or key, getattr(self.base, "_keys_to_ignore_on_load_missing", None))


def _keys_of_adapter(module: Any, adapter: str, entries: Mapping[str, Any]) -> dict[str, str]:
    """For each name in an adapter's file, the model's key. peft is asked to save meta tensors, one for each key."""
    from peft import get_peft_model_state_dict

    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Tensor)}
    stand_ins = {key: torch.empty(entry.shape, device="meta") for key, entry in tensors.items()}
    plain = plain_copy(module, stand_ins)
    plain.peft_config = {name: copy.copy(config) for name, config in module.peft_config.items()}
    plain.peft_config[adapter].inference_mode = True  # or a prompt's encoder would be run
    saved = get_peft_model_state_dict(plain, dict(stand_ins), adapter, save_embedding_layers=False)
    keys = {stand_in: key for key, stand_in in stand_ins.items()}
    return {prefix_in_file(module) + name: keys[tensor] for name, tensor in saved.items() if tensor in keys}


def _may_resize(module: nn.Module) -> bool:
    """Whether a module has loading code that is not torch's own, or is one of torch's quantization observers."""
    return weight_checks.has_own_loading_code(module) or type(module).__module__.startswith("torch.ao.")


def _matches_any(name: str, patterns: Collection[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
