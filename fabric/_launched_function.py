"""`launch(function)` on new ranks: what each rank does around the function, and how its trained weights come back."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fabric._checkpoint.save.rescue import rescue
from fabric._checkpoint.state.averaging import average_over_ranks
from fabric._comm.watchdog.call_log import RETURN
from fabric._core.process import seeds
from fabric._core.process.log import logger
from fabric._core.tensors import shards, tree
from fabric._core.tensors.packing import TensorPickler, pack, unpack
from fabric._launch.detect.cluster import detect
from fabric._results import PackedResult, pack_result
from fabric._step.module import original
from fabric.errors import UsageError
from fabric.strategies import Strategy


def run(strategy: Strategy, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `function` on new ranks, and bring rank 0's result and trained weights back."""
    packed = strategy.spawn(partial(_run_as_rank, strategy, seeds.state_for_ranks(), function, args, kwargs))
    if packed is None:  # the first rank ended with sys.exit(0)
        return None
    result, all_weights = packed.unpack()
    problems = [packed.problem] if packed.problem else []
    not_copied = []
    for module, weights in zip(_modules(args, kwargs), all_weights, strict=False):
        if not (problem := _copy_back(module, weights)):
            continue
        if _holds_weights(result, weights):
            logger.info("the %s that was passed to launch() is unchanged: %s", type(module).__name__, problem)
            continue
        with contextlib.suppress(Exception):  # if they have not arrived, that is the problem
            not_copied.append(unpack(weights.skeleton, weights.tensors))
        problems.append(
            f"The {type(module).__name__} that was passed to launch() is unchanged, because its trained weights "
            f"could not be copied back: {problem}\nBuild the model inside the function, or return it from there."
        )
    if problems:
        raise _error_with_work(problems, result, not_copied)
    return result


def _holds_weights(result: Any, weights: "_Weights") -> bool:
    """Whether the function has returned the trained model or its state dict, so that its caller has the weights.

    The function may have wrapped the module, as peft does, which changes the keys. So tensors are matched by shape.
    """
    returned = Counter(tuple(tensor.shape) for tensor in TensorPickler(result).tensors)
    return bool(returned) and Counter(weights.trained_shapes) <= returned


def _error_with_work(problems: list[str], result: Any, not_copied: list[dict[str, Any]]) -> UsageError:
    """The ranks have ended, so what they have sent goes into files, and the result is also the error's `result`."""
    lines = problems + [rescue("The trained state dict", state_dict) for state_dict in not_copied]
    if result is not None:
        lines.append(rescue("The function's result, which is also this error's `result`,", result))
    error = UsageError("\n".join(lines))
    vars(error)["result"] = result
    return error


def _run_as_rank(
    strategy: Strategy,
    random_state: dict[str, Any] | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> PackedResult | None:
    seeds.begin_rank(random_state)
    _unshare_tensors((args, kwargs))
    modules = _modules(args, kwargs)
    strategy.start(detect())
    result = tree.map_tensors(lambda tensor: tensor.detach(), function(*args, **kwargs))
    return pack_result((result, [_final_weights(module, strategy) for module in modules]), strategy)


@dataclass
class _Weights:
    """A module's state dict on its way to the caller. It is packed apart, so that its failure is not the result's."""

    skeleton: bytes = b""
    tensors: list[torch.Tensor] = field(default_factory=list)
    problem: str | None = None
    trained_shapes: list[tuple[int, ...]] = field(default_factory=list)


def _final_weights(module: nn.Module, strategy: Strategy) -> _Weights:
    """The module's weights as a checkpoint would hold them, on the CPU."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad] or module.parameters()
    weights = partial(_Weights, trained_shapes=[tuple(parameter.shape) for parameter in trained])
    problem = None
    try:
        state_dict = module.state_dict()
        if empty := [key for key, value in state_dict.items() if getattr(value, "is_meta", False)]:
            problem = f"{empty[0]!r} is on the meta device."
    except Exception as error:
        problem = _describe(error)
    if strategy.replicas_differ or (strategy.shards_model and _is_sharded(module)):  # all ranks go on, or none
        with strategy.comm.call(RETURN):
            if strategy.comm.any(RETURN, problem is not None):
                problem = next(filter(None, strategy.comm.all_gather_object(problem)))
    if problem:
        return weights(problem=problem)
    if strategy.replicas_differ:
        state_dict = average_over_ranks(state_dict, strategy.comm)
    state_dict = tree.map_tensors(lambda tensor: shards.full_tensor(tensor).cpu(), state_dict)
    try:
        return weights(*pack(state_dict))
    except Exception as error:
        return weights(problem=_describe(error))


def _is_sharded(module: nn.Module) -> bool:
    """FSDP may be showing a module's parameters unsharded, but it has also given the module a method."""
    has_dtensors = any(map(shards.is_sharded, (*module.parameters(), *module.buffers())))
    return has_dtensors or any(hasattr(inner, "reshard") for inner in module.modules())


def _copy_back(module: nn.Module, weights: _Weights) -> str | None:
    """Load the weights into the caller's module, all of them or none. Returns why not, if they are not loaded."""
    if weights.problem:
        return weights.problem
    if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
        return f"{empty[0]!r} is on the meta device here."
    earlier = None
    try:
        state_dict = unpack(weights.skeleton, weights.tensors)
        if _shapes(module.state_dict()) != _shapes(state_dict):  # torch loads what it can before it raises
            earlier = copy.deepcopy(module.state_dict())
        module.load_state_dict(state_dict)
    except Exception as error:
        if earlier is not None:
            module.load_state_dict(earlier)
        return _describe(error)
    return None


def _shapes(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Equal for two state dicts only if both hold nothing but plain tensors, with the same keys and shapes."""
    return {key: value.shape if type(value) is torch.Tensor else object() for key, value in state_dict.items()}


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _unshare_tensors(arguments: Any) -> None:
    """Copy the tensors that are in shared memory, to which all forked ranks would otherwise write at once."""
    for _, leaf in tree.leaves(arguments):
        candidates = [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, nn.Module) else [leaf]
        for tensor in candidates:
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and not tensor.is_sparse and tensor.is_shared():
                tensor.data = copy.deepcopy(tensor.data)


def _modules(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
    return [original(leaf) for _, leaf in tree.leaves((args, kwargs)) if isinstance(leaf, nn.Module)]
