"""Reducing gradients while backward still runs, through torch's DistributedDataParallel.

It differs from stock DDP in four ways. Its buckets never change: stock DDP regroups them after the first step, which
changes the order of summing, so that a resumed run would differ in its last bits. Its forward never communicates. A
pass need not reach every parameter. And it steps aside whenever it cannot do the job, such as after a parameter was
frozen or replaced: gradients are then averaged when backward ends, as `AllReduceGradSync` always does.

Once DDP's reducer is armed, it reduces the next backward pass, and nothing else disarms it. So the pass itself arms it,
rather than the forward. A forward that has no backward pass, as when one rank logs a sample, then changes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core.process.log import logger
from fabric._core.tensors.torch_private import (
    ReversedDDP,
    child_slots,
    foreach_clone,
    is_inside_torch_func,
    parameter_slots,
)
from fabric._parallel.grad_sync import AllReduceGradSync, average_gradients
from fabric._parallel.replicated.buckets import Buckets
from fabric._parallel.replicated.reached_parameters import ReachedParameters
from fabric.errors import UsageError


class DDPGradSync(AllReduceGradSync):
    """Reduces through DDP when a forward has prepared it to, and in flat buffers otherwise."""

    def __init__(
        self, module: nn.Module, comm: Communicator, broadcast_buffers: bool, buckets: Buckets, options: dict[str, Any]
    ) -> None:
        """`options` are arguments of `DistributedDataParallel`."""
        super().__init__(module, comm, broadcast_buffers)
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        self._caller = _Caller(module)
        # DDP always gets views, so that it never waits for a bucket. By default the averages are copied out afterwards.
        self._copies_out = not options.get("gradient_as_bucket_view", False)
        options = options | {"gradient_as_bucket_view": True, "process_group": buckets.process_group}
        self._ddp: _DDP | None = _DDP(self._caller, **options, init_sync=False)
        self._ddp.register_comm_hook(buckets, Buckets.on_full)
        self._buckets = buckets
        self._prepared = False
        """Whether the last forward has run through DDP, so that DDP may reduce the next backward pass."""
        self._armed = False
        """Whether DDP's reducer expects a backward pass."""
        # Only a static graph is armed by DDP's forward, and no forward looks for unused parameters.
        self._searches_loss = self._ddp.find_unused_parameters and not self._ddp.static_graph
        self._ddp.require_backward_grad_sync, self._ddp.find_unused_parameters = self._ddp.static_graph, False
        finds_unused_itself = self._searches_loss or self._ddp.static_graph
        self._reached = None if finds_unused_itself else ReachedParameters(module, trained, comm)
        self._bucketed = _Snapshot(module, trained)
        self._frozen_at_setup = [parameter for parameter in self.parameters if not parameter.requires_grad]

    @override
    def wrap_forward(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            self.has_run_forward, self._prepared = True, False
            # The compiler and torch.func cannot trace DDP. They get the bare module, and backward is not overlapped.
            if torch.compiler.is_compiling() or is_inside_torch_func():
                return function(*args, **kwargs)
            # The check visits every parameter, and a micro-batch that DDP does not reduce needs none.
            ddp = self._usable_ddp() if self.will_reduce() else None
            if ddp is None or not self.sync_enabled or self.in_join:
                return function(*args, **kwargs)
            vars(self._caller)["function"] = function
            self._prepared = True
            self._armed |= ddp.static_graph
            self._buckets.expect()
            return ddp(*args, **kwargs)

        return forward

    def _arm(self, outputs: list[Tensor]) -> None:
        """Have DDP reduce this pass, unless it is under `no_backward_sync`."""
        if self._ddp is not None and (self._armed or (self._prepared and self.sync_enabled)):
            self._buckets.allocate_memory()
            self._ddp.reducer.prepare_for_backward(outputs)
            self._armed = True
            self._buckets.expect()
            if self._reached is not None:
                self._reached.begin_pass()

    def _usable_ddp(self) -> "_DDP | None":
        """DDP, if its buckets fit the parameters as they are now."""
        if self._ddp is None:
            return None
        if self._bucketed.was_converted():
            self._stop_overlapping("a parameter's dtype, shape or device has changed")
        elif self._bucketed.is_trained():
            return self._ddp
        elif self._armed:
            self._stop_overlapping("a parameter was frozen or replaced after a forward that had no backward pass")
        return None

    @override
    def close(self) -> None:
        if self._ddp is None:
            return
        self._ddp.remove_hooks()
        self._buckets.withdraw()
        if self._reached is not None:
            self._reached.close()
        self._ddp = self._reached = None
        self._prepared = self._armed = False
        self._bucketed.release()

    def _stop_overlapping(self, reason: str) -> None:
        if self._ddp is not None and self.comm.rank == 0:
            logger.info("%s gradients are now reduced after backward: %s", type(self.module).__name__, reason)
        self.close()

    @override
    def on_parameters_shared(self) -> None:
        """A pass through the other model would fill some of DDP's buckets, and leave it waiting for the rest."""
        self._stop_overlapping("it shares parameters with another set-up model")

    @override
    def on_first_gradient(self, creates_graph: bool) -> None:
        if creates_graph:
            self._stop_overlapping("DDP's buckets cannot hold gradients that have a graph")
        elif self._reached is not None:
            self._arm(outputs=[])  # DDP's own hook on this parameter is still to come

    @override
    def will_reduce(self) -> bool:
        return self.sync_enabled or self._armed

    @override
    def before_backward(self, loss: Tensor) -> None:
        if self._reached is not None:
            self._reached.clear()  # the last pass may have ended in an error
        elif self._searches_loss:
            self._arm([loss])

    @override
    def before_step(self) -> None:
        super().before_step()
        if not self._armed:
            self._prepared = False
            self._buckets.withdraw()

    @override
    def send_remaining(self) -> None:
        if self._armed:
            if self._reached is not None:
                self._reached.fill_missed()
            self._buckets.send(is_last=True)

    @override
    def after_backward(self, may_reduce: bool) -> bool:
        if self._ddp is None or not self._armed:
            self._prepared = False
            self._buckets.withdraw()
            if self._reached is not None:
                self._reached.clear()
            return super().after_backward(may_reduce)
        if not self._ddp.has_finished_reducing():
            raise UsageError(
                "This backward pass did not reach every parameter that DDP expected, so DDP cannot finish reducing. "
                "Leave out find_unused_parameters and static_graph: by default a pass may reach any parameters."
            )
        # With find_unused_parameters, DDP would count the parameters of a pass that it did not reduce as used.
        self._prepared, self._armed = self._searches_loss, False
        self._buckets.finish()
        if self._reached is not None:
            self._reached.end_pass()
        if self._copies_out:
            _give_own_memory(self._bucketed.parameters)
            if not self._ddp.static_graph:  # whose passes DDP arms itself
                self._buckets.free_memory()
        average_gradients(self._frozen_at_setup, self.comm)  # any that were unfrozen since are in no bucket
        self.broadcast_buffers()
        return True

    @override
    def explain(self, error: RuntimeError) -> str | None:
        if self._armed and "ready only once" in str(error):
            return (
                "A parameter got a gradient twice in one backward pass, and DDP had already sent its bucket. That "
                "happens when a reentrant activation checkpoint uses it more than once. Pass use_reentrant=False "
                "to the checkpoint, or use DDPStrategy(overlap=False)."
            )
        return None


@torch.no_grad()
def _give_own_memory(parameters: list[Tensor]) -> None:
    """A loop may keep a `.grad` across `zero_grad()`, as in plain PyTorch. The next pass would write into a view."""
    views = {parameter: grad for parameter in parameters if (grad := parameter.grad) is not None}
    for parameter, copy in zip(views, foreach_clone(list(views.values())), strict=True):
        parameter.grad = copy


class _DDP(ReversedDDP):
    @override
    def will_sync_module_buffers(self) -> bool:
        """Buffers are broadcast after backward instead, so that one rank may run a forward alone."""
        return False


class _Caller(nn.Module):
    """Lets any method of a module stand as DDP's forward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.function: Callable[..., Any] = module.__call__

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Snapshot:
    """The parameters in DDP's buckets as they were at set-up, in a form that is quick to compare at each forward."""

    def __init__(self, module: nn.Module, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._kinds = self._current_kinds()
        # A conversion gives each parameter a new gradient accumulator, without DDP's hook, even if it is undone.
        self._accumulator: Any = get_gradient_edge(parameters[0]).node
        self._slots: list[tuple[dict[str, Any], str, Any]] = []
        """Each place that leads from the module to one of the parameters, with what it holds."""
        self._add_slots(module, set(map(id, parameters)), {})

    def _add_slots(self, owner: nn.Module, bucketed: set[int], visited: dict[int, bool]) -> bool:
        """Returns whether `owner` has any of the parameters, at any depth."""
        if id(owner) not in visited:
            visited[id(owner)] = False  # it may be its own descendant
            children, own = child_slots(owner), parameter_slots(owner)
            slots = [(own, name, parameter) for name, parameter in own.items() if id(parameter) in bucketed]
            for name, child in children.items():
                if child is not None and self._add_slots(child, bucketed, visited):
                    slots.append((children, name, child))
            self._slots += slots
            visited[id(owner)] = bool(slots)
        return visited[id(owner)]

    def _current_kinds(self) -> list[tuple[torch.dtype, torch.Size]]:
        return [(parameter.dtype, parameter.shape) for parameter in self.parameters]

    def was_converted(self) -> bool:
        """Whether a parameter no longer fits its bucket. That is for good."""
        first = self.parameters[0]
        if self._current_kinds() != self._kinds:
            return True
        return first.requires_grad and get_gradient_edge(first).node is not self._accumulator

    def is_trained(self) -> bool:
        """Whether each parameter is still in the module, and not frozen. That may change back."""
        in_place = all(name in slots and slots[name] is value for slots, name, value in self._slots)
        return in_place and all(parameter.requires_grad for parameter in self.parameters)

    def release(self) -> None:
        """Let go of the gradient accumulator, which remembers its parameter's old shape."""
        self._accumulator = None
