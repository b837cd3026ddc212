"""Keeping replicas equal in a loop that changes its final gradients differently on each rank.

A loop may add random noise to `.grad`, or this rank's own result of `autograd.grad`. So the ranks compare their
gradients once, at an optimizer's first clip and first step. If those differ, each such call makes them agree: after a
random draw on rank 0's, which has added the noise once as one process would, and otherwise on their mean.

Replicas that begin to differ only later are found by the next save.
"""

import enum
import math

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric._parallel.grad_sync import average_gradients
from fabric._step.gradients.grad_state import Phase
from fabric._step.gradients.registry import OptimizerRecord, Registry
from fabric.strategies import Strategy


class _Remedy(enum.Enum):
    NONE = enum.auto()
    BROADCAST = enum.auto()
    AVERAGE = enum.auto()


class HandEdits:
    """What is known of one Fabric's loop."""

    def __init__(self, strategy: Strategy, registry: Registry) -> None:
        self._registry, self._comm = registry, strategy.mesh.gradient_comm
        self._generators = strategy.rank_random.generators
        self._has_replicas = self._comm.size > 1 and not strategy.shards_model
        self._remedies: dict[str, dict[int, _Remedy]] = {"clip_gradients": {}, "optimizer.step": {}}
        """For each call, by the number of the optimizer."""
        self._random_state_after_pass: object = None

    def _random_state(self) -> object:
        return self._generators.get().with_count(0).checksum()  # which a block under `shared_rng` leaves as it is

    def after_pass(self) -> None:
        """Called at the end of each backward pass."""
        if self._has_replicas and len(self._remedies["optimizer.step"]) < self._registry.optimizer_count:
            self._random_state_after_pass = self._random_state()

    def make_ranks_agree(self, record: OptimizerRecord, call: str) -> None:
        """Called on all ranks before `call` uses an optimizer's gradients."""
        remedies = self._remedies.get(call)
        if not self._has_replicas or remedies is None or remedies.get(record.number) is _Remedy.NONE:
            return
        states = [state for state in record.states if state.phase is Phase.FINAL]
        if not states or any(state.grad_sync.in_join for state in states):
            return
        parameters = [parameter for state in states for parameter in state.parameters]
        grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
        with self._comm.call(call):
            remedy = remedies.get(record.number) or self._compare(grads)
            if remedy is not None:
                remedies[record.number] = remedy
            if remedy is _Remedy.BROADCAST:
                self._comm.broadcast_coalesced(grad for grad in grads if not grad.is_sparse)
            elif remedy is _Remedy.AVERAGE:
                average_gradients(parameters, self._comm)

    @torch.no_grad()
    def _compare(self, grads: list[Tensor]) -> _Remedy | None:
        """None after an overflow, which hides any difference."""
        values = [shards.to_local(grad) for grad in grads]
        norms = [norm.float() for norm in torch_private.foreach_norm(values, 2)] if values else []
        self._comm.flush_graph()
        own = shards.stack_scalars(norms, self._comm.device).tolist() if norms else []
        has_drawn = self._random_state_after_pass not in (None, self._random_state())
        all_norms, all_have_drawn = zip(*self._comm.all_gather_object((own, has_drawn)), strict=True)
        if not all(math.isfinite(sum(norms)) for norms in all_norms):
            return None
        if all(norms == own for norms in all_norms):
            return _Remedy.NONE
        return _Remedy.BROADCAST if all(all_have_drawn) else _Remedy.AVERAGE
