"""From a bound strategy to running ranks.

There are two ways to launch. `start_here` makes the calling process one of the ranks. `spawn` starts a new process for
every rank, and the caller stays outside the job and waits for the result.
"""

import contextlib
import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fabric._checkpoint.averaging import average_over_ranks
from fabric._checkpoint.rescue import rescue
from fabric._comm import group
from fabric._comm.calls import RETURN
from fabric._core import seeds, shards, tree
from fabric._core.config import Config
from fabric._core.log import logger
from fabric._core.packing import pack, unpack
from fabric._launch import script, worker
from fabric._launch.cluster import FABRIC_RUN, LAUNCH, detect
from fabric._results import PackedResult, pack_result
from fabric._step.module import original
from fabric.errors import UsageError
from fabric.strategies import Strategy


def starts_at_once() -> bool:
    """Whether constructing a Fabric joins the job: under `fabric run`, other libraries expect the process group."""
    cluster = detect()
    has_options = Config().environment().keys() <= os.environ.keys()  # so do the ranks that the script itself starts
    return cluster is not None and cluster.launcher in (FABRIC_RUN, LAUNCH) and has_options


def spawns(strategy: Strategy) -> bool:
    """Whether launching means new processes for all ranks, with the caller left outside the job."""
    return strategy.start_method != "popen" and strategy.cluster is None


def start_here(strategy: Strategy) -> None:
    """Make this process a rank, starting the others from the script if nobody else has."""
    worker.end_of_imports()
    if strategy.started:
        return
    if strategy.cluster is not None or strategy.world_size == 1 or strategy.is_detached:
        strategy.start()
    else:
        group.leave()
        strategy.accelerator.before_launch(strategy.ranks.local_size, strategy.ranks.num_nodes)
        strategy.start(script.start_others(strategy.ranks.local_size, strategy.ranks.num_nodes))


def spawn(strategy: Strategy, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `function` on new ranks, and bring rank 0's result and trained weights back."""
    if strategy.started:
        raise UsageError(
            "This Fabric has been used in this process already, so it cannot launch. Use it inside the function only."
        )
    worker.end_of_imports()
    group.leave()
    strategy.accelerator.before_launch(strategy.ranks.local_size, strategy.ranks.num_nodes)
    packed = strategy.spawn(partial(_run_as_rank, strategy, seeds.state_for_ranks(), function, args, kwargs))
    if packed is None:  # the first rank ended with sys.exit(0)
        return None
    result, all_weights = packed.unpack()
    problems = [packed.problem] if packed.problem else []
    not_copied = []
    for module, weights in zip(_modules(args, kwargs), all_weights, strict=False):
        if not (problem := _copy_back(module, weights)):
            continue
        if _holds_weights(result, module):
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


def _holds_weights(result: Any, module: nn.Module) -> bool:
    """Whether the function has returned a model or a state dict, so that its caller does not rely on `module`.

    The function may have wrapped the module, as peft does, so keys are known only by their last part, such as `weight`.
    """
    endings = {name.rpartition(".")[2] for name, _ in module.named_parameters()}
    return any(
        isinstance(leaf, nn.Module) or (path and str(path[-1]).rpartition(".")[2] in endings)
        for path, leaf in tree.leaves(result)
    )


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


def _final_weights(module: nn.Module, strategy: Strategy) -> _Weights:
    """The module's weights as a checkpoint would hold them, on the CPU."""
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
        return _Weights(problem=problem)
    if strategy.replicas_differ:
        state_dict = average_over_ranks(state_dict, strategy.comm)
    state_dict = tree.map_tensors(lambda tensor: shards.full_tensor(tensor).cpu(), state_dict)
    try:
        return _Weights(*pack(state_dict))
    except Exception as error:
        return _Weights(problem=_describe(error))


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
    try:
        state_dict = unpack(weights.skeleton, weights.tensors)
        if not _is_plain_fit(module, state_dict):
            _rehearse(module, state_dict)
        module.load_state_dict(state_dict)
    except Exception as error:
        return _describe(error)
    return None


def _is_plain_fit(module: nn.Module, state_dict: dict[str, Any]) -> bool:
    """Whether both hold only tensors, with the same keys and shapes."""

    def shapes(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value.shape if type(value) is torch.Tensor else object() for key, value in entries.items()}

    return shapes(module.state_dict()) == shapes(state_dict)


def _rehearse(module: nn.Module, state_dict: dict[str, Any]) -> None:
    """Load a copy of the module, since torch loads what it can before it raises."""
    try:
        duplicate = copy.deepcopy(module)
    except Exception:  # not every module can be copied, and this one may still load
        if different := module.state_dict().keys() ^ state_dict.keys():
            raise KeyError(f"the ranks' model and this one differ in the key {min(different)!r}") from None
        return
    duplicate.load_state_dict(state_dict)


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
