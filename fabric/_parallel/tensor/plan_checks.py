"""Refusing a tensor-parallel plan under which the model would compute something else.

A colwise layer hands the model's own code a plain tensor with this rank's features alone. That is right only if the
code treats it as fewer whole heads. Sizes are checked at set-up, and the code is watched in its first forward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from typing_extensions import override

from fabric._core.tensors import tree
from fabric._parallel.tensor.plan import Split, has_split_features
from fabric.errors import ConfigError

_HEAD_COUNTS = ("heads", "nhead", "n_head", "n_heads", "num_heads", "num_attention_heads")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_CASTS = ("to", "float", "half", "bfloat16", "type_as", "contiguous")
_CUTS = ("chunk", "split", "split_with_sizes", "tensor_split", "narrow", "__getitem__", "glu")
_RESHAPES = ("view", "reshape", "unflatten")
_FUSED = (
    "For a fused projection, use a separate layer for each part, or give it 'colwise_gather_output' and the layer "
    "that follows 'rowwise_split_input'."
)


def check_layer(layer: Any, split: Split, size: int) -> None:
    """Raise unless torch's style can split this layer among `size` ranks."""
    name, style = split
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigError(
            f"{name!r} is a {type(layer).__name__}, but only nn.Linear and nn.Embedding can be split colwise or "
            "rowwise. Name the layers inside it, or use `shard` in place of `tensor`."
        )
    if type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        raise ConfigError(
            f"The weight of {name!r} is a {type(layer.weight).__name__}, which tensor parallelism cannot split. "
            "For a quantized model, use `shard` in place of `tensor`."
        )
    if not isinstance(layer, nn.Linear):
        return
    if has_split_features(style):
        features = layer.out_features
    elif isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard():
        features = layer.in_features
    else:
        return
    if features % size:
        raise ConfigError(f"tensor={size} does not divide the {features} features of {name!r}. Choose one that does.")


def check_heads(model: nn.Module, splits: dict[nn.Module, Split], size: int) -> None:
    """Raise if a layer would be split inside a head."""
    for layer, head_size in _colwise_layers(model, splits).items():
        if head_size is not None and (heads := layer.out_features // head_size) % size:
            raise ConfigError(
                f"tensor={size} does not divide the {heads} head(s) of {splits[layer].name!r}. Choose a size that "
                "divides the numbers of both query heads and key-value heads."
            )


def _colwise_layers(model: nn.Module, splits: dict[nn.Module, Split]) -> dict[Any, int | None]:
    """The linear layers that give a rank a part of their features, each with the size of its heads, if it has any."""
    found: dict[Any, int | None] = {}
    for parent in model.modules():
        children: list[Any] = [child for child in parent.children() if hasattr(child, "out_features")]
        layers = [child for child in children if child in splits and has_split_features(splits[child].style)]
        if not layers:
            continue
        # The module may also hold an MLP, whose first layer is wider than the queries and has no heads.
        square = [layer.out_features for layer in layers if layer.out_features == layer.in_features]
        query_features = max(square or [layer.out_features for layer in layers])
        head_size = _head_size(parent, query_features)
        for layer in layers:
            has_heads = head_size and layer.out_features <= query_features and layer.out_features % head_size == 0
            found[layer] = head_size if has_heads else None
    return found


def _head_size(attention: nn.Module, features: int) -> int | None:
    """The features of one head, if the module that holds the projections has an attribute that tells."""
    numbers = {name: value for name, value in vars(attention).items() if type(value) is int and value > 0}
    sizes = [numbers[name] for name in _HEAD_SIZES if name in numbers]
    sizes += [features // numbers[name] for name in _HEAD_COUNTS if name in numbers]
    return sizes[0] if sizes else None


def watch_first_forward(model: nn.Module, splits: dict[nn.Module, Split]) -> None:
    """Check the first thing that the model does with each colwise layer's output. Compiled code cannot be watched."""
    for layer, head_size in _colwise_layers(model, splits).items():
        _after_first_forward(layer, partial(_Features.wrap, splits[layer].name, head_size))
    _after_first_forward(model, _refuse_split_output)


def _after_first_forward(module: nn.Module, function: Callable[[Any], Any]) -> None:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        handle.remove()
        return function(output)

    handle = module.register_forward_hook(hook)


def _refuse_split_output(output: Any) -> None:
    for _, leaf in tree.leaves(output):
        if isinstance(leaf, _Features):
            raise ConfigError(
                f"The model returns the output of {leaf.layer_name!r}, of which a rank has only some features. "
                "Give that layer the style 'colwise_gather_output'."
            )


class _Features(Tensor):
    """The output of a colwise layer. Any operation on it is checked, and all but casts give a plain tensor."""

    plain: Tensor
    layer_name: str
    head_size: int | None

    @classmethod
    def wrap(cls, layer_name: str, head_size: int | None, output: Tensor) -> Tensor:
        plain = output.clone()  # torch may have wrapped it, to wait for a collective
        features: Any = plain.as_subclass(cls)
        features.plain, features.layer_name, features.head_size = plain, layer_name, head_size
        return features

    @classmethod
    @override
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain_args, plain_kwargs = tree.map_tensors(
            lambda t: t.plain if isinstance(t, cls) else t, (args, kwargs or {})
        )
        if not args or not isinstance(args[0], cls):
            return func(*plain_args, **plain_kwargs)
        features, operation = args[0], getattr(func, "__name__", "")
        try:
            result = func(*plain_args, **plain_kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if operation in _RESHAPES:
                raise features.wrong_shape(_sizes_given(plain_args, plain_kwargs)) from error
            if operation in _CUTS:
                raise features.wrong_cut() from error
            raise
        if operation in _CUTS:
            features.check_cut(result if isinstance(result, Tensor) else result[0])
        elif operation in _RESHAPES:
            features.check_reshape(_sizes_given(plain_args, plain_kwargs), result)
        elif operation in _CASTS:
            return cls.wrap(features.layer_name, features.head_size, result)
        return result

    def check_cut(self, part: Tensor) -> None:
        """Raise if the model has taken a stretch of the features. Every other one, as in `[..., ::2]`, is fine."""
        if part.dim() == self.plain.dim() and part.shape[-1] < self.plain.shape[-1] and part.stride(-1) == 1:
            raise self.wrong_cut()

    def check_reshape(self, sizes: list[int], result: Tensor) -> None:
        """Of the dimensions that the features are reshaped into, only the first may be smaller on a rank."""
        if result.dim() <= self.plain.dim():
            return
        trailing = (result.shape[start:] for start in reversed(range(self.plain.dim() - 1, result.dim())))
        factors = next((shape for shape in trailing if shape.numel() == self.plain.shape[-1]), None)
        if factors is None:  # the features that this rank lacks were made up for with other positions
            raise self.wrong_shape(list(result.shape))
        if len(factors) == 1 or sizes[-len(factors)] == -1:
            return
        is_fused = len(factors) == 3 and factors[0] == 3  # query, key and value
        has_other_heads = factors[-1] != self.head_size if self.head_size else -1 in sizes[-len(factors) :]
        if is_fused or has_other_heads:
            raise self.wrong_shape(list(result.shape))

    def wrong_cut(self) -> ConfigError:
        """The error for a model that takes these features for several projections, side by side."""
        return ConfigError(
            f"The model cuts the output of {self.layer_name!r} into parts, but a colwise split gives a rank one "
            f"stretch of its features, not a share of each part. {_FUSED}"
        )

    def wrong_shape(self, shape: list[int]) -> ConfigError:
        """The error for a model that counts on all of the layer's heads."""
        features = self.plain.shape[-1]
        own = f"{features} of its features"
        if self.head_size:
            own = f"{features // self.head_size} head(s) of size {self.head_size}"
        return ConfigError(
            f"The model reshapes the output of {self.layer_name!r} to {shape}, but a rank has {own}. Give the size of "
            f"a head and leave their number open, as in .view(batch, length, -1, head_dim). {_FUSED}"
        )


def _sizes_given(args: Any, kwargs: dict[str, Any]) -> list[int]:
    """The sizes in a call of one of `_RESHAPES`, with the -1 that leaves one open."""
    values = [*args[1:], *(value for name, value in kwargs.items() if name != "dim")]
    return list(values[-1]) if isinstance(values[-1], tuple | list) else values
