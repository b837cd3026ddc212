"""Finding the modules that hold a model's experts, and refusing those that cannot be split. Nothing here changes it."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from fabric._core.config.optional import is_transformers_model
from fabric._parallel.experts import lora
from fabric._parallel.tensor.plan import matching
from fabric.errors import ConfigError

ExpertModules = Collection[type[nn.Module] | str]
"""Module classes, and patterns of module names as in a tensor plan."""

INTERFACE = (
    "A module of experts has an int `num_experts`, parameters whose first dimension has that size, and a "
    "forward(tokens, indices, weights), for shapes (tokens, features), (tokens, k) and (tokens, k)."
)
_STYLE_IN_EP_PLAN = "ep_dispatch_experts"


def check_expert_modules(given: Any) -> ExpertModules:
    """Return a user's `expert_modules`, provided that it has the right form."""
    if isinstance(given, type | str):
        given = [given]
    if not isinstance(given, Collection) or not all(isinstance(entry, type | str) for entry in given):
        raise ConfigError(
            f"expert_modules={given!r} is not valid. Give a set of module classes, or of patterns of module names "
            "such as 'blocks.*.experts'."
        )
    return given


def experts_to_split(model: nn.Module, given: Any, axis: str, size: int) -> dict[nn.Module, str]:
    """Each module of experts, or the adapter around it, with its name, provided that `size` ranks can divide them.

    `given` is the user's `expert_modules`, or None for transformers' plans. `axis` is the one that has this size.
    """
    found = _experts_of_transformers(model) if given is None else _named_experts(model, check_expert_modules(given))
    if not found and given is None and axis == "expert":
        raise ConfigError(
            f"expert={size} finds no experts in this {type(model).__name__}. Name the modules that hold them, as in "
            "MeshStrategy(expert_modules={Experts}). For a model that has none, set `model.expert_modules = []`."
        )
    if model in found:
        raise ConfigError(f"This {type(model).__name__} is itself a module of experts. Set up the model around it.")
    for module, name in found.items():
        _check_experts(module, name, axis, size)
    return found


def _named_experts(model: nn.Module, given: ExpertModules) -> dict[nn.Module, str]:
    found: dict[nn.Module, str] = {}
    for entry in given:
        if isinstance(entry, str):
            matches = {module: name for name, module in matching(model.named_modules(), entry)}
        else:
            matches = _instances(model, entry)
        if not matches:
            raise ConfigError(
                f"{entry!r} of expert_modules matches no module of this {type(model).__name__}. A model with other "
                "experts, or with none, can say so in an attribute, as in `model.expert_modules = []`."
            )
        found |= matches
    return {module: found[module] for module in model.modules() if module in found}  # a set's order differs by rank


def _instances(model: nn.Module, kind: type) -> dict[nn.Module, str]:
    found: dict[nn.Module, str] = {}
    seen = set()
    for name, module in model.named_modules():
        if isinstance(experts := lora.without_adapters(module), kind) and experts not in seen:
            seen.add(experts)
            found[module] = name
    return found


def _experts_of_transformers(model: nn.Module) -> dict[nn.Module, str]:
    found = {}
    for prefix, inner in model.named_modules():
        plan = getattr(inner, "ep_plan", None) if is_transformers_model(inner) else None
        for pattern in (pattern for pattern, style in (plan or {}).items() if style == _STYLE_IN_EP_PLAN):
            for name, module in matching(inner.named_modules(), pattern):
                found[module] = f"{prefix}.{name}".lstrip(".")
    return found


def _check_experts(module: nn.Module, name: str, axis: str, size: int) -> None:
    experts = lora.without_adapters(module)
    count = getattr(experts, "num_experts", None)
    if type(count) is not int or next(experts.parameters(), None) is None:
        raise ConfigError(f"{name!r}, a {type(experts).__name__}, lacks `num_experts` or parameters. {INTERFACE}")
    try:
        inspect.signature(experts.forward).bind("tokens", "indices", "weights")
    except TypeError as error:
        raise ConfigError(f"The forward of {name!r} does not take three arguments. {INTERFACE}") from error
    for inner_name, parameter in experts.named_parameters(prefix=name):
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            raise ConfigError(
                f"{inner_name!r} is a {type(parameter).__name__} of {parameter.dtype}, which {axis}={size} cannot "
                "split. For quantized experts, use `shard` alone."
            )
        if parameter.shape[:1] != (count,):
            raise ConfigError(f"{inner_name!r} has shape {list(parameter.shape)}, for {count} experts. {INTERFACE}")
    for inner_name, buffer in experts.named_buffers(prefix=name):
        if buffer.shape[:1] == (count,):
            raise ConfigError(
                f"The buffer {inner_name!r} has an entry for each expert, but only parameters are split. Make it a "
                "parameter with requires_grad=False, or move it to the router."
            )
    if len(dtypes := {str(parameter.dtype) for parameter in module.parameters() if parameter.requires_grad}) > 1:
        raise ConfigError(f"{name!r} trains parameters of {' and '.join(sorted(dtypes))}. Give them one dtype.")
    if count % size:
        raise ConfigError(
            f"{axis}={size} does not divide the {count} experts of {name!r}. Give `expert` a size that divides both "
            "that number and the ranks of shard, context and tensor, or use `shard` alone."
        )
    lora.check_adapters(module, name, size)
