"""Deciding which layers of a model tensor parallelism splits, and how. Nothing here changes the model.

A plan maps patterns of module names to styles. A `*` stands for any text, dots included.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from fabric._core.config.optional import is_transformers_model
from fabric._parallel.placement import param_owners
from fabric._parallel.tensor.latent_attention import SharedRotaryKey
from fabric.errors import ConfigError

Plan = Mapping[str, Any]

# These are transformers' names. True means that the layer's input and its output are both whole on every rank.
_COLWISE = {"colwise": False, "colwise_gather_output": True, "colwise_rep": True, "embedding_colwise": True}
_ROWWISE = {"rowwise": False, "rowwise_split_input": True, "rowwise_rep": True, "embedding_rowwise": True}
_PER_HEAD = "replicated_with_grad_allreduce"
_STYLE_NAMES = (*_COLWISE, *_ROWWISE, _PER_HEAD)
_LATENT_ATTENTION = "mla_kv_a_proj"
_PEFT_PREFIX = "base_model.model."
_EXAMPLE = "MeshStrategy(tensor_plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'})"


class Split(NamedTuple):
    """One entry of a plan, applied to one module."""

    name: str
    style: Any
    """One of torch's `ParallelStyle`s."""


def check_plan(plan: Any) -> Plan:
    """Return a user's plan, provided that it has the right form."""
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise ConfigError(f"tensor_plan={plan!r} is not valid. Map patterns of names to styles, as in {_EXAMPLE}.")
    for pattern, style in plan.items():
        if not isinstance(style, ParallelStyle) and style not in _STYLE_NAMES:
            raise ConfigError(
                f"tensor_plan has the style {style!r} for {pattern!r}. Give an instance of torch's ParallelStyle, "
                f"or one of: {', '.join(_STYLE_NAMES)}."
            )
    return plan


def splits_of_plan(model: nn.Module, plan: Plan) -> dict[nn.Module, Split]:
    """The modules that a user's plan splits."""
    splits: dict[nn.Module, Split] = {}
    for pattern, style in plan.items():
        matches = list(matching(model.named_modules(), pattern))
        if not matches:
            layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
            raise ConfigError(
                f"The pattern {pattern!r} of tensor_plan matches no module of this {type(model).__name__}. Its linear "
                f"layers are named like {layers[:8]}. A model that needs another plan can have it as its `tensor_plan`."
            )
        splits |= {module: Split(name, _torch_style(style, module)) for name, module in matches}
    return splits


def splits_of_transformers(model: nn.Module, has_experts: bool = False) -> dict[nn.Module, Split]:
    """The modules that the transformers models in this one split by their own plans, besides any experts."""
    splits = {}
    for prefix, inner in model.named_modules():
        if not is_transformers_model(inner):
            continue
        for pattern, style in (getattr(inner, "tp_plan", None) or {}).items():
            matches = list(matching(inner.named_modules(), pattern))
            names_parameters = not matches and any(matching(inner.named_parameters(), pattern))
            if names_parameters or (matches and style not in (*_STYLE_NAMES, _LATENT_ATTENTION)):
                raise ConfigError(
                    f"{type(inner).__name__}'s own plan splits {pattern!r} as {style!r}, which is not supported. "
                    f"Give a plan for its other layers, as in {_EXAMPLE}."
                )
            for name, module in matches:
                parent = inner.get_submodule(name.rpartition(".")[0])
                torch_style = SharedRotaryKey(parent) if style == _LATENT_ATTENTION else _torch_style(style, module)
                splits[module] = Split(f"{prefix}.{name}".lstrip("."), torch_style)
    splits = _without_special_embeddings(model, splits)
    # A plan may name just the head.
    if not has_experts and not any(_is_rowwise_linear(module, split) for module, split in splits.items()):
        raise ConfigError(
            f"This {type(model).__name__} has no plan for tensor parallelism. Name the layers to split, as in "
            f"{_EXAMPLE}. To leave this model whole, set `model.tensor_plan = {{}}`."
        )
    return splits


def _is_rowwise_linear(module: nn.Module, split: Split) -> bool:
    return isinstance(split.style, RowwiseParallel) and hasattr(module, "in_features")


def _without_special_embeddings(model: nn.Module, splits: dict[nn.Module, Split]) -> dict[nn.Module, Split]:
    """An embedding with a forward of its own stays whole, and so does a head that is tied to a layer that does."""
    kept = {m: split for m, split in splits.items() if type(m) is nn.Embedding or not isinstance(m, nn.Embedding)}
    inside = {inner: module for module in kept for inner in module.modules()}
    for slots in param_owners(model).values():
        if not all(owner in inside for owner, _ in slots):
            for owner, _ in slots:
                kept.pop(inside.get(owner, model), None)
    return kept


def matching(named: Iterator[tuple[str, Any]], pattern: str) -> Iterator[tuple[str, Any]]:
    """What a pattern matches, without anything that lies inside another match. peft's prefix may be left out."""
    outer = None
    for name, value in named:
        if outer is not None and name.startswith(f"{outer}."):
            continue
        if fnmatchcase(name, pattern) or fnmatchcase(name.removeprefix(_PEFT_PREFIX), pattern):
            outer = name
            yield name, value


def _torch_style(style: Any, module: nn.Module) -> Any:
    if not isinstance(style, str):
        return style
    if style == _PER_HEAD:  # each rank has other heads. To a norm over the last dimension, those are like other rows
        return SequenceParallel(sequence_dim=0, use_local_output=True)
    if style in _COLWISE:
        return ColwiseParallel(output_layouts=Replicate() if _COLWISE[style] else None)
    has_whole_input = _ROWWISE[style] or isinstance(getattr(module, "base_layer", module), nn.Embedding)
    return RowwiseParallel(input_layouts=Replicate() if has_whole_input else None)


def has_split_features(style: Any) -> bool:
    """Whether the model's own code gets a plain tensor that holds only this rank's part of the layer's features."""
    return isinstance(style, ColwiseParallel) and style.use_local_output and style.output_layouts[0].is_shard(-1)
