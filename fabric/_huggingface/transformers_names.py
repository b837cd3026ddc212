"""Translating between a model's weights and the published ones, where transformers has since renamed or fused them.

From version 5, `from_pretrained` converts as it loads: ViT's and Pythia's weights get new names, and Mixtral's experts
become one tensor. `save_pretrained` converts back. Its own tables and converters are used here, so nothing in
this file knows a model.
"""

import copy
import importlib
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._checkpoint.format.lazy_tensor import LazyTensor, Region
from fabric._core.tensors import shards
from fabric._huggingface import lazy_conversions
from fabric._huggingface.plain_copy import plain_copy
from fabric.errors import CheckpointError


def converted(saved: Mapping[str, Any], model: nn.Module, keys: Collection[str]) -> Mapping[str, Any]:
    """`saved` as `from_pretrained` would see it, if `model`, which has these `keys`, is a model of transformers."""
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    if not hasattr(modeling, "get_model_conversion_mapping") or not isinstance(model, modeling.PreTrainedModel):
        return saved
    loading = importlib.import_module("transformers.core_model_loading")
    transforms = modeling.get_model_conversion_mapping(plain_copy(model))
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    result, known = {}, dict.fromkeys(keys, True)
    conversions: dict[str, _Conversion] = {}
    for key in sorted(saved, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            result[key] = saved[key]
        elif pattern is None:
            result[name] = saved[key]
        else:
            conversion = conversions.setdefault(name, _Conversion(name, by_pattern[pattern], model))
            conversion.sources.append((key, pattern, saved[key]))
    for conversion in conversions.values():
        result |= conversion.results()
    return result


def published(plain: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors as `save_pretrained` would write them. One that is only renamed is the same object.

    `plain` is a `plain_copy` of the model.
    """
    modeling: Any = sys.modules["transformers.modeling_utils"]
    if not hasattr(modeling, "revert_weight_conversion"):
        return dict(tensors)
    plain._weight_conversions = None  # those of its class, and not those that the file it came from happened to need
    return modeling.revert_weight_conversion(plain, dict(tensors))


class _Conversion:
    """Some tensors of a file, and the converter that makes one or more of the model's from them."""

    def __init__(self, name: str, converter: Any, model: nn.Module) -> None:
        self._name, self._converter, self._model = name, converter, model
        self.sources: list[tuple[str, str, Any]] = []
        """Each tensor's key, the converter's pattern that it matches, and the tensor."""

    def results(self) -> dict[str, LazyTensor]:
        """The model's tensors, still on disk."""
        if all(type(operation).__name__ in lazy_conversions.OPERATIONS for operation in self._converter.operations):
            return self._run([lazy_conversions.Rearranged.of(saved) for *_, saved in self.sources])
        metas = [torch.empty(saved.shape, dtype=saved.dtype, device="meta") for *_, saved in self.sources]
        return {name: _Converted(self, name, outline) for name, outline in self._run(metas).items()}

    def read(self) -> dict[str, Tensor]:
        return self._run([shards.read(saved) for *_, saved in self.sources])

    def _run(self, tensors: list[Any]) -> dict[str, Any]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, _ in self.sources:
            converter.add_tensor(self._name, key, pattern, tensors.pop(0))
        try:
            results = converter.convert(self._name, model=self._model, config=self._model.config)
        except Exception as error:
            keys = [key for key, *_ in self.sources]
            raise CheckpointError(f"transformers cannot make {self._name!r} from {keys[:8]}: {error}") from error
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _Converted(LazyTensor):
    """One result of a conversion that needs values. To read any part of it, all of its sources are read."""

    def __init__(self, conversion: _Conversion, name: str, outline: Tensor) -> None:
        self._conversion, self._name = conversion, name
        self.shape, self.dtype = outline.shape, outline.dtype

    @override
    def _fill(self, target: Tensor, index: Region) -> None:
        target.copy_(self._conversion.read()[self._name][index])
