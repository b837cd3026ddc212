"""Which modules and optimizers a Fabric has set up, and the `GradState`s that their parameters fall into.

A module starts as one state. Each optimizer splits off the parameters that it holds, and states never merge, so the
partition depends only on the set-up calls, never on what has been garbage-collected. Nothing here keeps a model alive:
a state is held by the set-up modules and optimizers that have its parameters.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._core.tensors import torch_private
from fabric._parallel import placement
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.optimizers.parameter_naming import match_across_ranks
from fabric._parallel.optimizers.step import OptimizerStep, optimizers_in, parameters_of
from fabric._step.gradients.grad_state import GradState
from fabric.strategies import Strategy


class ModuleRecord:
    """What is known of one set-up module."""

    def __init__(self, grad_sync: GradSync) -> None:
        self.grad_sync = grad_sync
        self.with_own_numbers: Callable[[Any], Any] = lambda function: function
        """`RankRandom.own`, once the module is set up."""
        self.before_zero_grad: Callable[[Sequence[GradState]], None] = lambda states: None
        """`GradientEngine.before_zero_grad`, once the module is set up."""
        self.states: list[GradState] = []
        self.parts: list[ModuleRecord] = []
        """The modules that were set up earlier, and have some of this one's parameters."""

    def wrap_forward(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Have the module's call, or a marked method, draw this rank's random numbers and reduce its gradients."""
        return self.with_own_numbers(self.grad_sync.wrap_forward(function, name))


class OptimizerRecord:
    """What is known of one set-up optimizer."""

    def __init__(self, step: OptimizerStep, number: int, backwards: int) -> None:
        self.step, self.number = step, number
        self.optimizer: Optimizer = step.optimizer
        self.states: list[GradState] = []
        self.parameters: list[Tensor] = []
        """Those that it had when its `states` were worked out."""
        self.skipped: bool | Tensor = False
        """Whether an overflow has skipped its last step. A tensor if only the device knows."""
        self.stepped_at = backwards
        """How many backward passes, of any model, came before its last step."""
        self._stepped_on: list[tuple[int, int, object]] = []
        self.steps = 0
        """How many steps it has taken off the fast path, since it was set up or loaded."""
        self.is_half_stepped = False
        """Whether an interrupt has ended its last step, perhaps with only some parameters updated."""
        self.is_running = False
        """Whether the optimizer's own code is running. The calls that it then makes are part of that one."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context in which `is_running` is true."""
        was_running, self.is_running = self.is_running, True
        try:
            yield
        finally:
            self.is_running = was_running

    # In one process, nothing counts the passes of a loop that never calls `fabric.backward`. A save between two of its
    # micro-batches must still hold the gradients, and one after its step should not.

    def note_stepped_gradients(self) -> None:
        """Called after each step of such a loop."""
        self._stepped_on = self._gradient_versions()

    def has_new_gradients(self) -> bool:
        """Whether there are other gradients than those of the last step."""
        return self._gradient_versions() not in ([], self._stepped_on)

    def _gradient_versions(self) -> list[tuple[int, int, object]]:
        """A gradient is known by its `__dict__`, which this holds. Its own id is used again once it is freed."""
        grads = [parameter.grad for parameter in self.parameters]
        return [(id(vars(grad)), torch_private.version(grad), vars(grad)) for grad in grads if grad is not None]


class _WeakList:
    """Objects in the order of adding, which is the same on all ranks, without keeping them alive."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def append(self, item: Any) -> None:
        self._references = [*map(weakref.ref, self), weakref.ref(item)]

    def remove_if(self, condition: Callable[[Any], bool]) -> None:
        self._references = [weakref.ref(item) for item in self if not condition(item)]

    def __iter__(self) -> Iterator[Any]:
        return iter([item for reference in self._references if (item := reference()) is not None])


class Registry:
    """The modules, optimizers and gradient states of one Fabric."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.modules, self.optimizers, self.states, self.grad_syncs = _WeakList(), _WeakList(), _WeakList(), _WeakList()
        self.state_class = GradState
        self.optimizer_count = 0
        """How many were ever set up. Unlike the number that are alive, this is equal on all ranks."""
        self.state_count = 0
        """How many were ever made, which is equal on all ranks too."""
        self.has_optimizer_without_model = False
        """Whether one was ever set up that has parameters, but none of a set-up module."""

    def module_grad_syncs(self) -> list[GradSync]:
        """Those of the set-up modules."""
        return [grad_sync for grad_sync in self.grad_syncs if not grad_sync.is_outside_models]

    def add_module(self, grad_sync: GradSync) -> ModuleRecord:
        """Record a module that has been through the set-up pipeline."""
        record, own = ModuleRecord(grad_sync), set(grad_sync.parameters)
        borrowed = set(grad_sync.module.parameters()) - own
        record.parts = [other for other in self.modules if not borrowed.isdisjoint(other.grad_sync.parameters)]
        for other in self.module_grad_syncs():
            if not borrowed.isdisjoint(other.parameters) and not borrowed.issuperset(other.parameters):
                other.on_parameters_shared()
        for state in self.states:
            if state.grad_sync.is_outside_models:  # an optimizer was set up before its model
                state.split_off(own)
                state.grad_sync.parameters = [p for p in state.grad_sync.parameters if p not in own]
        record.states = [self._add_state(grad_sync)]
        self.modules.append(record)
        return record

    def remove_module(self, module: nn.Module) -> None:
        """Forget a module that is about to be set up again. Its optimizers must then be assigned anew."""
        for grad_sync in self.grad_syncs:
            if grad_sync.module is module:
                grad_sync.close()
        self.grad_syncs.remove_if(lambda grad_sync: grad_sync.module is module)
        self.modules.remove_if(lambda record: record.grad_sync.module is module)
        self.states.remove_if(lambda state: state.grad_sync.module is module)

    def add_optimizer(self, step: OptimizerStep, backwards: int) -> OptimizerRecord:
        """Record an optimizer. `assign` must follow."""
        record = OptimizerRecord(step, self.optimizer_count, backwards)
        self.optimizer_count += 1
        self.optimizers.append(record)
        return record

    def is_stepped_by_wrapper(self, record: OptimizerRecord) -> bool:
        """Whether a set-up optimizer that wraps this one is running, and so does all that this one's step would."""
        for other in self.optimizers:
            if other.is_running and type(other.step) is type(record.step):
                wraps_it = any(vars(inner) is vars(record.optimizer) for inner in optimizers_in(other.optimizer))
                if wraps_it and list(map(id, other.parameters)) == list(map(id, record.parameters)):
                    return True
        return False

    def has_changed(self, record: OptimizerRecord) -> bool:
        """Whether the optimizer has other parameters than `assign` last saw."""
        parameters = parameters_of(record.optimizer)
        return len(parameters) != len(record.parameters) or any(map(operator.is_not, parameters, record.parameters))

    def assign(self, record: OptimizerRecord) -> None:
        """Find the states of an optimizer's parameters. This communicates if they have changed."""
        match_across_ranks(record.step, [one.module for one in self.module_grad_syncs()], self._strategy.comm)
        record.parameters = parameters_of(record.optimizer)
        left, states = dict.fromkeys(record.parameters), []
        for state in self.states:
            held = {parameter for parameter in state.parameters if parameter in left}
            if held:
                states.append(state if len(held) == len(state.parameters) else self._split(state, held))
                left = {parameter: None for parameter in left if parameter not in held}
        if left and not any(map(placement.is_empty, left)):
            from fabric._step.gradients.outside_models import replicate

            states.append(self._add_state(replicate(self._strategy, list(left))))
        outside = [state for state in states if state.grad_sync.is_outside_models]
        for state in states:
            state.optimizer_number = max(record.number, state.optimizer_number or 0)
            if state.optimizer_number == record.number and state not in outside:
                state.companions = outside
        self.has_optimizer_without_model |= bool(outside) and outside == states
        record.states = states
        record.step.modules = list(dict.fromkeys(state.grad_sync.module for state in states))

    def _add_state(self, grad_sync: GradSync) -> GradState:
        state = self.state_class(grad_sync, list(grad_sync.parameters))
        self.grad_syncs.append(grad_sync)
        self._number(state)
        return state

    def _number(self, state: GradState) -> None:
        self.state_count += 1
        state.number = self.state_count
        self.states.append(state)

    def _split(self, state: GradState, parameters: Collection[Tensor]) -> GradState:
        part = state.split_off(parameters)
        self._number(part)
        for holder in (*self.modules, *self.optimizers):
            if state in holder.states:
                holder.states.append(part)
        return part
