"""Running a module whose parameters are DTensors, and reducing each gradient according to its placements.

A gradient must become the mean over the ranks that got different parts of the batch. What is left to do for that
depends on how the parameter lies on the mesh:

| parameter                                   | its gradient after backward         | what is done here          |
|---------------------------------------------|-------------------------------------|----------------------------|
| managed by FSDP over the data axis          | the mean                            | nothing                    |
| sharded over the data axis, as experts are  | the sum, for this rank's own shard  | divided by the axis's size |
| replicated over the data axis               | this rank's own                     | averaged over that axis    |
| a plain tensor                              | this rank's own                     | averaged over all ranks    |
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors import graphs, torch_private
from fabric._core.tensors.shard_errors import FULL_PARAMETERS, advice_for
from fabric._core.tensors.shards import is_sharded
from fabric._parallel.grad_sync import AllReduceGradSync, average_gradients
from fabric._parallel.mesh import Mesh
from fabric._parallel.sharded import fsdp_traffic
from fabric._parallel.sharded.fsdp_units import FSDPUnits
from fabric._parallel.sharded.full_parameters import FullParameters
from fabric._parallel.sharded.part_calls import PartCalls, WrapForward
from fabric._parallel.sharded.refusals import DataAssignments, OwnHook, refuse_second_order
from fabric._parallel.sharded.save_pretrained_guard import guard_own_exports
from fabric._parallel.sharded.unsharded_accumulation import UnshardedAccumulation
from fabric.errors import ConfigError, FabricError, UsageError
from fabric.plugins.precision.precision import Precision

_BYPASSED_OUTPUTS = (
    "FSDP prepares a block for a backward pass that comes through the tensors which the block has returned, and this "
    "pass went round them. Return whatever the loss uses among the block's outputs, in a tuple or a dict, or use "
    "strategy='ddp_sharded'."
)
_HELD_BACK = (
    "The last backward pass before this step ran under no_backward_sync, so FSDP has not reduced it. "
    "Leave no_backward_sync for the last micro-batch of each step."
)


class DTensorGradSync(AllReduceGradSync):
    """FSDP reduces the parameters that it manages during backward. The rest are reduced when backward ends."""

    backward_communicates = True

    def __init__(self, module: nn.Module, mesh: Mesh, accumulate_unsharded: bool = False) -> None:
        """With `accumulate_unsharded`, `no_sync` also keeps FSDP from reducing."""
        super().__init__(module, mesh.data_comm)
        self._mesh = mesh
        self._plain_comm = mesh.gradient_comm
        """The ranks over which the gradient of a plain tensor is averaged."""
        self._has_shards = any(map(is_sharded, self.parameters))
        self._fsdp = FSDPUnits(module, mesh.comm, self._check_backward)
        if mesh.comm.uses_shared_memory:
            fsdp_traffic.use_shared_memory((unit.module for unit in self._fsdp.units), mesh.comm)
        self._accumulation = UnshardedAccumulation(self._fsdp.records.values()) if accumulate_unsharded else None
        self._full = FullParameters(module, mesh)
        self._data_assignments = DataAssignments(module)
        module.register_state_dict_pre_hook(self._data_assignments.check)
        guard_own_exports(module, mesh.comm)
        self._spans_data_axis: set[Tensor] = set()
        """The DTensors whose gradients come out of backward with every rank's data in them."""
        for name, parameter in module.named_parameters():
            if is_sharded(parameter) and mesh.loss_count > 1:
                self._classify(name, parameter)

    def _classify(self, name: str, parameter: Any) -> None:
        is_managed, size = parameter in self._fsdp.records, self._mesh.loss_count
        spanned = 1
        for dim, placement in enumerate(parameter.placements):
            if is_managed or not placement.is_replicate():
                ranks = dist.get_process_group_ranks(parameter.device_mesh.get_group(dim))
                spanned *= len(set(map(self._mesh.loss_index_of, ranks)))
        if is_managed:  # the axes of a mesh of experts may cut across the groups that share a loss
            spanned = len(set(map(self._mesh.loss_index_of, parameter.device_mesh.mesh.flatten().tolist())))
        if spanned == 1:
            return
        if spanned != size:
            raise ConfigError(
                f"{name!r} is sharded over {spanned} of the {size} data-parallel ranks, so its gradient cannot be "
                "averaged. Shard it over all of them or none, or give fully_shard a mesh that covers them all."
            )
        self._spans_data_axis.add(parameter)
        if not is_managed and parameter.requires_grad:
            parameter.register_hook(OwnHook(torch.div, other=size))

    @override
    def fix_submodules(self) -> None:
        """Keep FSDP from taking over the units of another set-up model that this one contains."""
        if self._fsdp.root is not None:
            torch_private.fsdp_find_units_now(self.module)

    @override
    @contextmanager
    def full_parameters(self, module: nn.Module) -> Iterator[None]:
        if not self._full.overlaps(module):
            yield
            return
        self._data_assignments.check()
        self._fsdp.reshard()
        with self._full.of(module):
            yield
        if self._fsdp.units:  # in a backward pass, FSDP's own stream would gather without waiting for the new values
            torch.get_device_module(self._mesh.comm.device).synchronize(self._mesh.comm.device)

    # Forward

    def allow_part_calls(self, wrap_forward: WrapForward, precision: Precision) -> None:
        """Let the loop call the module's submodules by themselves."""
        if self._fsdp.root is not None:
            PartCalls(self._fsdp, self._full, wrap_forward, precision)

    @override
    def wrap_forward(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return super().wrap_forward(self.wrap_method(function, name), name)

    @override
    def wrap_method(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return functools.partial(self._run, function, name)

    def _run(self, function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._full.is_open:
            self._full.check_covers_model()
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():
            output = self._fsdp.call(function, args, kwargs)
            if self._fsdp.units:  # whose hooks break the graph anyway
                torch.compiler.disable(self._after_forward)(output)
            return output
        if self._has_shards and torch_private.is_inside_torch_func():
            raise UsageError(
                "torch.func cannot transform a sharded model, whose forward communicates. "
                f"Call it inside {FULL_PARAMETERS}, or use strategy='ddp_sharded'."
            )
        self._data_assignments.check()
        comm = self._mesh.comm
        with comm.call(name):
            if comm.device.type == "cpu":  # gloo would abort on meeting another rank's backward pass
                comm.check_same(None, list)
            output = self._fsdp.run(function, args, kwargs)
            self._after_forward(output)
        return output

    def _after_forward(self, output: Any) -> None:
        is_trained = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters)
        self._fsdp.after_forward(output, expects_backward=is_trained)
        if self._has_shards and self._fsdp.root is None:
            for tensor in graphs.differentiable(output):
                tensor.register_hook(self._check_backward)

    # Backward

    @override
    @contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with super().no_sync():
                self._fsdp.set_reduces(self._accumulation is None)
                yield
        finally:
            self._fsdp.set_reduces(self.sync_enabled or self._accumulation is None)

    @override
    def will_reduce(self) -> bool:
        return True

    @override
    def stand_in_for_hooks(self, hook: Callable[[Tensor], None]) -> set[Tensor]:
        """FSDP has the host wait for the copy of each offloaded gradient whose parameter has a hook."""
        self._full.on_gradient = hook
        offloaded = [unit for unit in self._fsdp.units if unit.is_offloaded]
        for unit in offloaded:
            unit.before_reduction = hook
        return {record.sharded_param for unit in offloaded for record in unit.records}

    @override
    def backward_inputs(self, inputs: list[Any]) -> list[Any]:
        records = [self._fsdp.records[tensor] for tensor in inputs if tensor in self._fsdp.records]
        stand_ins = [*map(torch_private.fsdp_gathered, records), *self._full.stand_ins_for(inputs)]
        return inputs + [tensor for tensor in stand_ins if tensor is not None and tensor.requires_grad]

    @override
    def before_backward(self, loss: Tensor) -> None:
        self._fsdp.was_reached = False
        if self._accumulation is not None:
            self._accumulation.follow_zero_grad()

    def _check_backward(self, gradient: Tensor) -> None:
        refuse_second_order()
        self._full.refuse_if_open("A backward pass")

    @override
    def was_reached(self) -> bool:
        if not self._fsdp.was_reached and not self.unreduced_grads():
            self._fsdp.was_reached = self._fsdp.has_unreduced_grads()  # by a loss that was kept aside
        return self._fsdp.was_reached

    @override
    def after_backward(self, may_reduce: bool) -> bool:
        fsdp = self._fsdp
        if fsdp.was_reached and fsdp.reduces:
            fsdp.finish_reducing()
        holds_back, fsdp.was_reached = fsdp.was_reached and not fsdp.reduces, False
        fsdp.hide_gathered()
        parameter: Any
        for parameter in self.parameters:
            grad = parameter.grad
            if is_sharded(grad) and parameter not in fsdp.records and grad.placements != parameter.placements:
                parameter.grad = grad.redistribute(placements=parameter.placements)  # sums one that is Partial
        self._full.reduce_gradients()
        if (
            holds_back and self._accumulation is not None
        ):  # last, so that a penalty's gradient does not count as an edit
            self._accumulation.add_placeholders()
        return self.sync_enabled and super().after_backward(may_reduce)

    @override
    def explain(self, error: RuntimeError) -> str | None:
        text = "" if isinstance(error, FabricError) else str(error)
        if advice := advice_for(error):
            return advice
        if self._fsdp.units and ("storage of size 0" in text or "not allocated yet" in text):
            return f"This backward pass needs a weight that FSDP had already freed. {_BYPASSED_OUTPUTS}"
        if self._fsdp.units and "chunk_cat" in text and "Sparse" in text:
            return "FSDP cannot reduce a sparse gradient. Build the embedding with sparse=False, or use 'ddp_sharded'."
        return None

    @override
    def reduce(self, parameters: Iterable[Tensor]) -> None:
        if self.unreduced_grads():
            raise UsageError(_HELD_BACK)
        left = [parameter for parameter in parameters if parameter not in self._spans_data_axis]
        average_gradients((parameter for parameter in left if is_sharded(parameter)), self._mesh.data_comm)
        average_gradients((parameter for parameter in left if not is_sharded(parameter)), self._plain_comm)
        self.broadcast_buffers()

    @override
    def unreduced_grads(self) -> dict[Tensor, list[Tensor]]:
        return {} if self._accumulation is None else self._accumulation.unreduced_grads()

    @override
    def before_step(self) -> None:
        self._full.refuse_if_open("optimizer.step()")
        super().before_step()
        if self._accumulation is not None:
            self._accumulation.forget_placeholders()
        if not torch_private.is_inside_backward():  # as a step in a gradient hook is
            if self._fsdp.has_unreduced_grads():  # from a bare `loss.backward()`, which no hook of fabric's has seen
                raise UsageError(_BYPASSED_OUTPUTS if self._accumulation is None else _HELD_BACK)
            self._fsdp.reshard()
