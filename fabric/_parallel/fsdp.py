"""Running a model that `fully_shard` has sharded, in loops that FSDP alone would get wrong.

FSDP gathers a unit's weights when its forward begins and when backward reaches its output, and reduces its gradients
when backward leaves through its input. It assumes that all ranks run the same units and use the same parameters, and
that backward enters each unit once, through its output. `FSDPRuntime` and its `Unit`s make the other cases right:

- Backward may enter a unit anywhere, as for a loss kept aside or an output that FSDP cannot look into.
- A parameter that only some ranks used, such as an expert, counts as zero on the others.
- After a pass with `create_graph`, as for a gradient penalty, the next one runs with all units gathered.
- A `zero_grad()` between forward and backward reaches the shards.
- A loss may use the weights that a forward left gathered, even if they are freed before its backward pass.
- Gradient hooks and `backward(inputs=...)` name the shards, and reach the gathered parameters.
- Whatever gradients FSDP has left unreduced when backward ends are reduced then.

Ranks that run different units cannot be made right, and are refused before a step is taken.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core import graphs, shards, torch_private, tree
from fabric._core.casting import explaining_dtype_errors
from fabric._core.log import logger
from fabric._parallel.fsdp_checks import DataAssignments, TensorParallelPasses, check_not_replaced
from fabric._parallel.fsdp_unit import Activity, Unit
from fabric._parallel.mixed_operands import MIXED_OPERANDS_ERROR, MixedOperands
from fabric.errors import UsageError

_METHOD = "_fabric_call_gathered"
_SAME_UNITS = (
    "FSDP gathers each block from all ranks, so all must run the same blocks in the same order. Choose an "
    "auto_wrap_policy whose blocks every rank runs, such as the layer that holds the experts, or use "
    "DDPStrategy(overlap=False). If a random draw picks the blocks, make it inside `with fabric.shared_rng():`."
)
_GATHERED_IN_16_BITS = (
    "FSDP gathers weights in 16 bits, and autocast does not cover this use of one. Cast the weight where it is used, "
    "as in weight.float(), or gather all of them in fp32 with FSDPStrategy(param_dtype=torch.float32)."
)


class FSDPRuntime:
    """The FSDP units of one set-up module. Under tensor parallelism alone there are none."""

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        self._module, self._comm = module, comm
        self._activity = Activity(comm)
        named = [(name, inner) for name, inner in module.named_modules() if isinstance(inner, FSDPModule)]
        on_forward = self._on_unit_forward
        self._units = [Unit(name or type(module).__name__, inner, self._activity, on_forward) for name, inner in named]
        self._records = {record.sharded_param: record for unit in self._units for record in unit.records}
        self.parameters = set(self._records)
        """The shards that FSDP manages."""
        self._sharded = list(filter(shards.is_sharded, module.parameters()))
        self._mixed_operands = MixedOperands(comm, self._check_inputs)
        self._data_assignments = DataAssignments(module)
        is_tensor_parallel = any(map(self._is_tensor_parallel, self._sharded))
        self._tensor_parallel_passes = TensorParallelPasses() if is_tensor_parallel else None
        self._left_gathered: list[Unit] = []
        """The units that a forward since the last step has left gathered, so that a loss may use their weights."""
        self._units_run: list[str] = []
        self._gathers_in_16_bits = any(unit.gathers_in_16_bits for unit in self._units)
        self._has_held_weights = False
        self._holds_weights = False
        """Whether all units stay gathered for the backward pass under way."""
        self._placeholders: dict[Any, tuple[Tensor, int]] = {}
        """For each parameter whose gradient FSDP holds back, its `.grad` and that tensor's version."""
        vars(module)[_METHOD] = _call
        register_fsdp_forward_method(module, _METHOD)
        self._call_gathered = vars(module)[_METHOD]

    def _is_tensor_parallel(self, parameter: Any) -> bool:
        record = self._records.get(parameter)
        return parameter.device_mesh.size() > (1 if record is None else record.mesh_info.mesh.size())

    def refuse_penalties(self) -> None:
        """Leave a loss that mixes shards with plain tensors to fail, as it does in torch."""
        self._mixed_operands.is_enabled = False

    # Forward

    def run(self, function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module, or one of its methods with the root's parameters gathered."""
        if not isinstance(function, nn.Module):
            function, args = self._call_gathered, (function, *args)
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if self._sharded and torch_private.is_inside_torch_func():
            raise UsageError(
                "torch.func cannot transform a sharded model, whose forward communicates. "
                "Use strategy='ddp_sharded', or, for derivatives with respect to the inputs, torch.autograd.grad."
            )
        self._mixed_operands.close()
        check_not_replaced(self._records.values())
        self._data_assignments.check()
        self._activity.edits.apply()
        self._units_run = []
        with self._comm.call(name), self._forward_contexts():
            if self._comm.device.type == "cpu":  # gloo would abort on meeting another rank's backward pass
                self._comm.check_same(None, list)
            output = function(*args, **kwargs)
            self._check_same_units()
        if not torch.is_grad_enabled() or not self._any_trained():
            self._reshard()  # no backward will follow to do this, and until then `parameters()` are temporary copies
        else:
            self._left_gathered = [unit for unit in self._units if unit.is_gathered()]
            self._watch_gathered()
            self._mixed_operands.after_forward()
        if self._tensor_parallel_passes:
            self._tensor_parallel_passes.watch(output)
        return output

    def _watch_gathered(self) -> None:
        self._activity.edits.watch(record for unit in self._units if unit.is_gathered() for record in unit.records)

    def _forward_contexts(self) -> ExitStack:
        stack = ExitStack()
        if torch.is_inference_mode_enabled() and not all(unit.has_been_gathered() for unit in self._units):
            # FSDP keeps the buffers that it makes at a unit's first forward, and could not train on inference tensors.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if self._gathers_in_16_bits:
            stack.enter_context(explaining_dtype_errors(_GATHERED_IN_16_BITS))
        return stack

    def _any_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self._sharded)

    def _on_unit_forward(self, name: str) -> None:
        if torch_private.is_inside_backward():  # an activation checkpoint recomputes it
            return
        self._units_run.append(name)
        if self._comm.device.type == "cpu":  # where the host waits in each all-gather, and must check first
            self._comm.check_same(name, lambda: [f"is about to run the block {name!r}"], _SAME_UNITS)

    def _check_same_units(self) -> None:
        if not self._units:
            return
        if self._comm.device.type == "cpu":
            self._comm.check_same("", lambda: ["has run its last block"], _SAME_UNITS)
            return
        counts = Counter(self._units_run)
        lines = [f"ran the block {name!r} {count} time(s)" for name, count in counts.items()]
        self._comm.check_same(self._units_run, lambda: lines, _SAME_UNITS)

    def _check_gathered(self) -> None:
        check_not_replaced(record for unit in self._left_gathered if unit.is_gathered() for record in unit.records)

    def _reshard(self) -> None:
        self._check_gathered()
        self._activity.edits.apply()
        for unit in self._units:
            unit.module.reshard()

    # Backward

    def set_reduces(self, enabled: bool) -> None:
        """Say whether backward passes reduce gradients, or accumulate them at full size."""
        if enabled != self._activity.reduces:
            self._activity.reduces = enabled
            for unit in self._units:
                unit.module.set_requires_gradient_sync(enabled, recurse=False)

    def stand_in_for_hooks(self, hook: Callable[[Tensor], None]) -> set[Tensor]:
        """FSDP has the host wait for the copy of each offloaded gradient whose parameter has a hook."""
        offloaded = [unit for unit in self._units if unit.is_offloaded]
        for unit in offloaded:
            unit.before_reduction = hook
        return {record.sharded_param for unit in offloaded for record in unit.records}

    def backward_inputs(self, inputs: list[Any]) -> list[Any]:
        """See `GradSync.backward_inputs`."""
        return inputs + [gathered for gathered in self._gathered_for(inputs) if gathered.requires_grad]

    def _gathered_for(self, tensors: Any) -> list[Tensor]:
        """The gathered parameters that stand in for the shards among `tensors`."""
        records = [self._records.get(leaf) for _, leaf in tree.leaves(tensors) if isinstance(leaf, Tensor)]
        found = [torch_private.fsdp_gathered(record) for record in records if record is not None]
        return [gathered for gathered in found if gathered is not None]

    def _check_inputs(self, outputs: Any, inputs: Any) -> None:
        gathered = set(self._gathered_for(inputs))
        if gathered and not gathered.isdisjoint(graphs.leaves(outputs)):
            raise UsageError(
                "autograd was asked for the gradients of FSDP's shards, but a forward uses gathered copies of them. "
                "Call fabric.backward(loss, inputs=...) and read `.grad`, or use strategy='ddp_sharded'."
            )

    def before_backward(self, loss: Tensor) -> None:
        """Called before each `fabric.backward`."""
        self._mixed_operands.close()
        self._check_gathered()
        self._activity.edits.apply()
        self._drop_cleared_grads()
        self._activity.reached = False
        if self._activity.created_graph:
            self._activity.created_graph = False
            self._hold_weights()
        self._gather_again(loss)

    def _gather_again(self, loss: Tensor) -> None:
        """A penalty on gathered weights is differentiated before FSDP knows that the pass is its own."""
        freed = [unit for unit in self._left_gathered if not unit.is_gathered()]
        if freed and not self._activity.gathered.isdisjoint(graphs.leaves(loss)):
            self._activity.reached = True
            for unit in freed:
                unit.module.unshard()

    def _hold_weights(self) -> None:
        """The graph of a gradient runs through the units in no order that FSDP knows, and needs their weights."""
        if len(self._units) > 1 and not self._has_held_weights and self._comm.rank == 0:
            logger.info(
                "This loss is built on a gradient (create_graph=True), so FSDP gathers the whole model for its "
                "backward pass. If that does not fit in memory, use strategy='ddp_sharded' and a smaller model."
            )
        self._holds_weights = self._has_held_weights = True
        for unit in self._units:
            unit.module.set_reshard_after_backward(False, recurse=False)
            unit.module.unshard()

    def finish_backward(self) -> bool:
        """Finish what FSDP has left of a backward pass. Returns whether that pass has reached any unit."""
        if self._tensor_parallel_passes:
            self._tensor_parallel_passes.reset()
        if self._holds_weights:
            self._holds_weights = False
            for unit in self._units:
                unit.module.set_reshard_after_backward(True, recurse=False)
            self._activity.reached = True
            self._reduce_leftovers()
        if not self._activity.reached:
            self._watch_gathered()  # this was another model's pass, and the one of this model may be still to come
            return False
        self._activity.reached = False
        if not self._activity.reduces:
            self._add_placeholders()
            return True
        if self._held_back():
            self._reduce_leftovers()
        self._drop_grads_that_no_rank_has()
        return True

    def _reduce_leftovers(self) -> None:
        for unit in self._units:
            unit.fill_unused_grads()
        torch_private.fsdp_end_backward(unit.module for unit in self._units)

    def _drop_grads_that_no_rank_has(self) -> None:
        """A parameter that no rank used keeps a gradient of None, so that weight decay leaves it alone."""
        unused = {(number, index) for number, unit in enumerate(self._units) for index in unit.take_unused()}
        for number, index in set.intersection(*self._comm.all_gather_object(unused)):
            self._units[number].records[index].sharded_param.grad = None

    def explain(self, error: RuntimeError) -> str | None:
        """See `GradSync.explain`."""
        if self._units and ("storage of size 0" in str(error) or "not allocated yet" in str(error)):
            return (
                "This backward pass needs a weight that FSDP had already freed, since it was used outside the forward "
                "of its own module. Return what is computed from it among the block's outputs, or keep the weights "
                "gathered with FSDPStrategy(sharding_strategy='SHARD_GRAD_OP')."
            )
        if self._units and "chunk_cat" in str(error) and "Sparse" in str(error):
            return "FSDP cannot reduce a sparse gradient. Build the embedding with sparse=False, or use 'ddp_sharded'."
        if self._units and MIXED_OPERANDS_ERROR in str(error):
            return (
                "This loss mixes plain tensors with FSDP's sharded parameters, as a penalty on the weights does. Take "
                "them from parameters() of the model that fabric.setup() returned, or call .full_tensor() on the "
                "penalty before adding it."
            )
        return None

    # Gradients that `accumulate_unsharded` holds back

    def _held_back(self) -> dict[Any, list[Tensor]]:
        found = {record: torch_private.fsdp_unreduced_grads(record) for unit in self._units for record in unit.records}
        return {record: grads for record, grads in found.items() if grads}

    def unreduced_grads(self) -> dict[Tensor, list[Tensor]]:
        """See `GradSync.unreduced_grads`."""
        if not self._placeholders:
            return {}
        self._activity.edits.apply()
        self._drop_cleared_grads()
        return {record.sharded_param: grads for record, grads in self._held_back().items()}

    def _add_placeholders(self) -> None:
        """`zero_grad()` cannot reach FSDP's own gradients, so give it something to clear in their place.

        A placeholder's zeros are negative. They add nothing to a gradient, and stay negative if they are scaled or
        clamped, so that only clearing leaves no bit set.
        """
        for record in self._held_back():
            parameter = record.sharded_param
            if parameter.grad is None:
                parameter.grad = torch.full_like(parameter, -0.0)
            elif record not in self._placeholders:
                values = shards.to_local(parameter.grad).data
                values.masked_fill_(values == 0, -0.0)
            self._placeholders[record] = parameter.grad, torch_private.version(parameter.grad)

    def _drop_cleared_grads(self) -> None:
        for record, (placeholder, version) in list(self._placeholders.items()):
            grad = record.sharded_param.grad
            if grad is placeholder and torch_private.version(placeholder) == version:
                continue
            if grad is not None and _has_any_bit_set(shards.to_local(grad)):
                raise UsageError(
                    "`.grad` was changed while accumulate_unsharded held the gradients back, and the change cannot "
                    "reach them. Edit gradients after the last micro-batch, or leave out accumulate_unsharded."
                )
            torch_private.fsdp_drop_unreduced_grads(record)
            del self._placeholders[record]

    # Between passes

    def before_step(self) -> None:
        """After a forward with no backward, the root is still gathered, and would miss the step."""
        self._mixed_operands.reset()
        self._placeholders = {}
        if not torch_private.is_inside_backward():
            self._reshard()
            self._left_gathered = []

    def before_listing_parameters(self) -> None:
        """Without gradients the caller wants the shards, as for an EMA. With them, it may be building a penalty."""
        if not self._sharded or torch.compiler.is_compiling() or self._activity.running:
            return
        if torch.is_grad_enabled():
            self._mixed_operands.after_listing_parameters()
        elif not torch_private.is_inside_backward():
            self._reshard()

    def find_units_now(self) -> None:
        """Keep FSDP from taking over the units of another set-up model that this one contains."""
        if self._units and self._units[0].module is self._module:
            torch_private.fsdp_find_units_now(self._module)


def _has_any_bit_set(values: Tensor) -> bool:
    return bool(((values != 0) | values.signbit()).any())


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
