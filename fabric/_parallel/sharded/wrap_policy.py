"""Choosing the blocks of a model that are sharded, or whose activations are recomputed, as units."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from fabric._parallel.placement import param_owners
from fabric.errors import ConfigError

Policy = Collection[type[nn.Module]] | Callable[..., bool]
"""A set of module classes, a predicate on a module, or one of the policies in `torch.distributed.fsdp.wrap`."""


def check_policy(name: str, policy: Any) -> Policy | None:
    """Return the user's value for the argument `name` as a policy."""
    if isinstance(policy, type):
        policy = {policy}
    if policy is None or callable(policy):
        return policy
    if not isinstance(policy, Collection) or not all(isinstance(kind, type) for kind in policy):
        raise ConfigError(f"{name}={policy!r} is not valid. Give a set of module classes, or a function of a module.")
    return policy


def blocks_to_shard(module: nn.Module, policy: Policy | None) -> list[nn.Module]:
    """The blocks to shard, inner ones first. One that shares a parameter with the outside is left to its parent."""
    blocks = _repeated_blocks(module) if policy is None else _matching_blocks(module, policy)
    owners = param_owners(module)
    parents: dict[nn.Module, list[nn.Module]] = {}
    for parent in module.modules():
        for child in parent.children():
            if child not in blocks and next(child.parameters(), None) is not None:  # a block gathers itself
                parents.setdefault(child, []).append(parent)

    def shares_nothing(block: nn.Module) -> bool:
        inside = set(block.modules())
        users = [owner for parameter in block.parameters() for owner, _ in owners[parameter]]
        users += [parent for inner in inside for parent in parents.get(inner, ())]
        return inside.issuperset(users)

    return [block for block in dict.fromkeys(blocks) if _has_forward(block) and shares_nothing(block)]


def make_contiguous(module: nn.Module) -> None:
    """FSDP takes only contiguous parameters. A convolution still runs in `channels_last` if its input has that form."""
    for parameter in module.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def apply_activation_checkpointing(module: nn.Module, policy: Policy | None, checkpoint: Callable[..., Any]) -> None:
    """Run the chosen blocks through `checkpoint`."""
    if policy:
        from fabric._parallel.sharded.recomputation import checkpoint_blocks

        checkpoint_blocks(module, list(filter(_has_forward, _matching_blocks(module, policy))), checkpoint)


def _matching_blocks(module: nn.Module, policy: Policy) -> list[nn.Module]:
    """The submodules that a policy picks, each after those inside it."""
    inner_first = reversed(list(module.modules())[1:])
    if not callable(policy):
        return [submodule for submodule in inner_first if isinstance(submodule, tuple(policy))]
    if "recurse" not in inspect.signature(policy).parameters:
        return [submodule for submodule in inner_first if policy(submodule)]
    picked: list[nn.Module] = []

    def visit(submodule: nn.Module) -> int:
        """torch's own policies want the number of parameters that no inner block has taken. Returns that number."""
        numel = sum(parameter.numel() for parameter in submodule.parameters(recurse=False))
        numel += sum(map(visit, submodule.children()))
        if submodule is module or not policy(module=submodule, recurse=False, nonwrapped_numel=numel):
            return numel
        picked.append(submodule)
        return 0

    visit(module)
    return picked


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists that hold several modules of one class, such as a transformer's layers."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    counts = Counter(map(type, children))
    blocks = []
    for child in children:
        if is_list and counts[type(child)] > 1 and _has_forward(child):
            blocks.append(child)
        else:
            blocks += _repeated_blocks(child)
    return blocks


def _has_forward(module: nn.Module) -> bool:
    """A container such as `ModuleList` is never called, so hooks on it would never run."""
    return type(module).forward is not nn.Module.forward
