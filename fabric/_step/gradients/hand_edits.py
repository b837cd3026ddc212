"""Keeping replicas equal in a loop that changes its final gradients differently on each rank.

A loop may add random noise to `.grad`, or this rank's own result of `autograd.grad`. So at an optimizer's first clip
and first step, the ranks compare their gradients if the loop has drawn a number or touched a gradient since backward.
If those differ, each such call makes them agree: after a random draw on rank 0's, which has added the noise once as one
process would, and otherwise on their mean.

Replicas that begin to differ only later are found by the next save.
"""

import enum
import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric._parallel.grad_sync import average_gradients
from fabric._step.gradients.grad_state import GradState, Phase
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
        self._versions: weakref.WeakKeyDictionary[GradState, object] = weakref.WeakKeyDictionary()
        """The gradients as fabric has left them."""

    def _random_state(self) -> object:
        return self._generators.get().with_count(0).checksum()  # which a block under `shared_rng` leaves as it is

    @property
    def _awaits_first_step(self) -> bool:
        return self._has_replicas and len(self._remedies["optimizer.step"]) < self._registry.optimizer_count

    def after_pass(self, states: Iterable[GradState]) -> None:
        """Called at the end of each backward pass, with the states that it counts for."""
        if self._awaits_first_step:
            self._random_state_after_pass = self._random_state()
            self.note_gradients(states)

    def note_gradients(self, states: Iterable[GradState]) -> None:
        """Called when fabric itself has changed these gradients."""
        if self._awaits_first_step:
            self._versions.update({state: state.versions() for state in states})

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
            remedy = remedies.get(record.number) or self._find_remedy(states, grads)
            if remedy is not None:
                remedies[record.number] = remedy
            if remedy is _Remedy.BROADCAST:
                self._comm.broadcast_coalesced(grad for grad in grads if not grad.is_sparse)
            elif remedy is _Remedy.AVERAGE:
                average_gradients(parameters, self._comm)

    @torch.no_grad()
    def _find_remedy(self, states: list[GradState], grads: list[Tensor]) -> _Remedy | None:
        """None after an overflow, which hides any difference."""
        has_drawn = self._random_state_after_pass not in (None, self._random_state())
        was_edited = any(state.versions() != self._versions.get(state) for state in states)
        draws, edits = zip(*self._comm.all_gather_object((has_drawn, was_edited)), strict=True)
        if not any(draws + edits):  # so that an ordinary loop never waits for the device
            return _Remedy.NONE

        values = [shards.to_local(grad) for grad in grads]
        norms = [norm.float() for norm in torch_private.foreach_norm(values, 2)] if values else []
        self._comm.flush_graph()
        own = shards.stack_scalars(norms, self._comm.device).tolist() if norms else []
        all_norms = self._comm.all_gather_object(own)
        if not all(math.isfinite(sum(norms)) for norms in all_norms):
            return None
        if all(norms == own for norms in all_norms):
            return _Remedy.NONE
        return _Remedy.BROADCAST if all(draws) else _Remedy.AVERAGE
