"""Comparing the ranks at a save. Hyperparameters and replicas must be equal, and other values may differ."""

import hashlib
import pickle
from collections.abc import Collection
from numbers import Real
from typing import Any

from torch import Tensor

from fabric._checkpoint.save.divergence import checksums, diverged_tensors
from fabric._checkpoint.state.capture import KERNEL_OPTIONS, Capture
from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, tree
from fabric._core.tensors.packing import TensorPickler
from fabric._step.engine import GradientEngine
from fabric._step.gradients.registry import OptimizerRecord
from fabric.strategies import Strategy


def disagreement(engine: GradientEngine, capture: Capture) -> str | None:
    """The message of an error, if the ranks differ in what is being saved. All ranks call this, and get the same one.

    Only what was set up is compared. Nothing keeps any other module equal, so it may differ by design.
    """
    strategy = engine.strategy
    if strategy.comm.size == 1:
        return None
    # This comes first, since it makes replicas diverge too.
    if message := _differing_hyperparameter(capture.affected_optimizers(), strategy):
        return message
    names = diverged_tensors(capture.parameters, strategy)
    if not names:
        return None
    shown = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
    return (
        f"The replicas of {len(names)} parameter(s) have diverged, and differ between ranks: {shown}. Look for code "
        "that changes weights or gradients on some ranks only or at random (draw in fabric.shared_rng()), or for a "
        "faulty device: fabric.diverged_parameters(model) checks this at any step. A tensor that each rank updates "
        "by itself belongs in a buffer."
    )


def other_values_differ(saved: Any, job_paths: Collection[tree.Path], comm: Communicator) -> bool:
    """Whether the ranks' trees may differ outside of `job_paths`. All ranks call this, and get the same answer."""
    parents = {path[:length] for path in job_paths for length in range(len(path))}

    def own_part(node: Any, path: tree.Path) -> Any:
        if path in parents:
            return [(key, own_part(value, (*path, key))) for key, value in tree.children(node) or ()]
        return None if path in job_paths else node

    def digest() -> bytes:
        own = TensorPickler(own_part(saved, ()))
        sums = checksums({number: one for number, one in enumerate(own.tensors) if not shards.is_sharded(one)})
        return hashlib.blake2b(own.skeleton + pickle.dumps(sums), digest_size=8).digest()

    return comm.size > 1 and len(comm.distinct_objects(comm.run_or_raise_all(digest))) > 1


def _differing_hyperparameter(records: Collection[OptimizerRecord], strategy: Strategy) -> str | None:
    own = {
        (record.number, type(record.optimizer).__name__, index, name): text
        for record in records
        for index, group in enumerate(record.optimizer.param_groups)
        for name, value in group.items()
        # Where replicas differ by design, so do the statistics that some optimizers keep in their groups.
        if name == "lr" or not (strategy.replicas_differ or name == "params" or name in KERNEL_OPTIONS)
        if (text := _as_text(value)) is not None
    }
    seen: dict[Any, str] = {}  # a dropped optimizer may have been collected on some ranks only
    for theirs in strategy.comm.distinct_objects(own):
        for key, text in theirs.items():
            if seen.setdefault(key, text) != text:
                _, optimizer, index, name = key
                return (
                    f"Group {index} of {optimizer} has {name}={seen[key]} on one rank and {name}={text} on another, so "
                    "the ranks do not take the same steps. Step the scheduler on every rank, and give "
                    "ReduceLROnPlateau a metric of all ranks: scheduler.step(fabric.all_reduce(loss))."
                )
    return None


def _as_text(value: Any) -> str | None:
    """A number, or a tuple of numbers such as `betas`, as text, in which NaN equals NaN. None for any other value."""
    if isinstance(value, tuple | list):
        items = [_as_text(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    if isinstance(value, Tensor) and value.dim() <= 1 and value.numel() == 1 and not shards.is_sharded(value):
        value = value.item()
    return repr(float(value)) if isinstance(value, Real) else None
