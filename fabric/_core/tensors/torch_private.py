"""Every private name of torch that fabric uses, each behind a plain function.

A new torch may move any of them, so they are all here, and tests_fabric/core/test_torch_private.py checks that each
still does its job.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.utils import _python_dispatch, _pytree
from typing_extensions import override

# Operations on lists of tensors, each in one kernel launch.
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_unscale_and_check_ = torch._amp_foreach_non_finite_check_and_unscale_
grouped_mm = torch._grouped_mm

# The operator behind `.item()`, `float()` and `if`.
READ_NUMBER = torch.ops.aten._local_scalar_dense.default

# Nested data as a list of leaves and back. These know the classes that other libraries register with torch.
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map_only = _pytree.tree_map_only


# Tensors


def foreach_clone(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with the same strides, in one kernel launch."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def version(tensor: Tensor) -> int:
    """A counter that grows with each in-place change, except one made through `.data`."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """The `version` of each tensor."""
    return [tensor._version for tensor in tensors]


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or this one if it is no view."""
    base = tensor._base
    return tensor if base is None else base


def has_inner_tensors(tensor: Tensor) -> bool:
    """Whether this is of a tensor subclass that keeps its values in other tensors."""
    return hasattr(tensor, "__tensor_flatten__")


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold the values of a tensor subclass, such as a quantized weight and its scales."""
    if not has_inner_tensors(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    parts = [getattr(tensor, name) for name in names]  # a DTensor may list its mesh too
    return [plain for part in parts if isinstance(part, Tensor) for plain in inner_tensors(part)]


def unwrap_subclass(tensor: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors directly inside such a subclass by name, and the rest of what its class needs to build it again."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def wrap_subclass(kind: Any, inner: dict[str, Tensor], context: Any, shape: Iterable[int]) -> Tensor:
    """The reverse of `unwrap_subclass`, for a contiguous tensor, on the device of the inner ones."""
    meta = torch.empty(tuple(shape), device="meta")
    tensor = kind.__tensor_unflatten__(inner, context, meta.shape, meta.stride())
    device = next(iter(inner.values())).device
    return tensor if tensor.device == device else tensor.to(device)  # the context may name a device


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """The hooks that `register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """The hooks that `register_post_accumulate_grad_hook` has added."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse COO tensor. Unlike `values()`, this works on one that is not coalesced."""
    return tensor._values()


# Operators, below autograd

TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
no_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that wants only `__torch_dispatch__`."""
PARAMETER_FLAG = "_is_param"
"""The attribute by which an instance of a tensor subclass counts as an `nn.Parameter`."""


def subclass_with_own_device(subclass: type[Any], meta: Tensor) -> Any:
    """An instance of a tensor subclass around a meta tensor. Its `__torch_dispatch__` is asked for its device."""
    return Tensor._make_subclass(subclass, meta, dispatch_device=True)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator's schema says it writes to."""
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [leaf for leaf in _pytree.tree_leaves(written) if isinstance(leaf, Tensor)]


def makes_a_copy(operator: Any) -> bool:
    """Whether this is `clone`, or the operator by which `Tensor.to` makes a copy."""
    return operator in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


# DTensors


def dtensor_shard(tensor: Any) -> Tensor:
    """This rank's shard. Unlike `to_local()`, it is the same object each time, and autograd does not follow it."""
    return tensor._local_tensor


def dtensor_subclass_that_announces_use(dtensor: Any, announce: Callable[[Any], None]) -> type:
    """A class that a DTensor can be given. It calls `announce(tensor)` before anything gets or replaces its shard."""
    slot = dtensor._local_tensor

    def _get_shard(tensor: Any) -> Tensor:
        announce(tensor)
        return slot.__get__(tensor)

    def _set_shard(tensor: Any, shard: Tensor) -> None:
        announce(tensor)
        slot.__set__(tensor, shard)

    return type(dtensor.__name__, (dtensor,), {"__slots__": (), "_local_tensor": property(_get_shard, _set_shard)})


def dtensor_shard_unannounced(tensor: Any) -> Tensor:
    """The shard, for code that does not look at its values. In a model that was built empty it may have none yet."""
    return sys.modules["torch.distributed.tensor"].DTensor._local_tensor.__get__(tensor)


def dtensor_shard_bounds(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and size of this rank's shard in each dimension of the full tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def dtensor_like(template: Any, shard: Tensor) -> Tensor:
    """A DTensor of this shard, sharded like `template`. `from_local` would move the shard to the mesh's device."""
    spec = template._spec
    if spec.tensor_meta.dtype != shard.dtype:
        spec = type(spec)(spec.mesh, spec.placements, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
    kind = sys.modules["torch.distributed.tensor"].DTensor  # and not a subclass that the template has for now
    return kind.__new__(kind, shard, spec, requires_grad=False)  # `__init__` does nothing, but slowly


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """DTensor's table of operators that have a handler of their own, as torch's `loss_parallel` fills it."""
    from torch.distributed.tensor import DTensor  # slow to import

    return DTensor._op_dispatcher._custom_op_handlers


TENSOR_IN_PICKLE = ("torch._utils", "_rebuild_tensor_v2")
"""The function that `torch.save` names for a plain tensor."""


# Modules

MODULE_CONVERSION = "_apply"
"""The method through which `to`, `cuda`, `float` and the like convert a module."""
MODULE_METHODS_THAT_PARENTS_CALL = ("_apply", "_load_from_state_dict")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own parameters. Assigning to it runs no hooks and no checks."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own buffers."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its children."""
    return module._modules


def persistent_buffer_names(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are part of its state dict."""
    names = module._buffers.keys()  # a TorchScript module's dict cannot be iterated
    return [name for name in names if name not in module._non_persistent_buffers_set]


def map_module_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer with `function(tensor)`, as `Module.to` does."""
    module._apply(function)


def moves_only_its_slots(module: nn.Module) -> bool:
    """Whether `module.to` is torch's own throughout. A metric's, for one, also moves tensors that are in no slot."""
    converters = {getattr(part._apply, "__func__", None) for part in module.modules()}
    return converters == {nn.Module._apply} and getattr(module.to, "__func__", None) is nn.Module.to


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given, or `module` itself."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, and absent if nothing was compiled
    while eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def replace_module_call(module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """Replace, and return, what calling the module runs, as `module.compile()` does. Copies leave `call` out."""
    earlier, vars(module)["_compiled_call_impl"] = module._compiled_call_impl or module._call_impl, call
    return earlier


def compiled_only_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator: the compiler may trace through the function, but never starts a graph in it."""
    from torch._dynamo.eval_frame import skip_code  # slow to import

    skip_code(function.__code__)
    return function


def run_eagerly_if_it_takes_code(func: Any) -> None:
    """While compiling: break the graph if `func` stands for a call of other code, as an activation checkpoint does."""
    if isinstance(func, torch._ops.HigherOrderOperator):
        torch._dynamo.graph_break()


def without_wrapper_names(name: str) -> str:
    """A parameter's name without the parts that `torch.compile` and torch's checkpoint wrapper add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def initializer(module: nn.Module) -> Callable[[], Any] | None:
    """The module's `reset_parameters`. `MultiheadAttention` and `Transformer` have it under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def hook_dicts(module: nn.Module) -> dict[str, OrderedDict[int, Any]]:
    """The attributes in which a module keeps its hooks and their options, each by the id of the hook's handle."""
    return {name: value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, OrderedDict)}


BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base of all batch-norm layers."""


def check_batch_norm_input(layer: BatchNorm, input: Tensor) -> None:
    """Raise unless the input has the number of dimensions that this kind of layer takes."""
    layer._check_input_dim(input)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which in torch 2.9 is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_composable_api_attribute(name: str) -> bool:
    """Whether `fully_shard`, or one of torch's other composable APIs, keeps its state in this attribute of a module."""
    return name.startswith("__composable_api")


# State dicts and checkpoints


def copy_state_dict_metadata(source: Any, target: Any) -> None:
    """Carry over the versions of the modules that made a state dict, which `load_state_dict` reads."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def loading_code(module: nn.Module) -> list[Any]:
    """The methods and hooks that `load_state_dict` runs for this module itself."""
    kind = type(module)
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    methods = [kind.load_state_dict, kind._load_from_state_dict, kind.set_extra_state]
    return methods + [getattr(hook, "hook", hook) for hook in hooks]


def checkpoint_storage_info(file: str, start: int, length: int) -> Any:
    """The record in which `torch.distributed.checkpoint` looks up where a shard's bytes are."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return _StorageInfo(file, start, length)


# Processes and loaders


def default_store() -> Any:
    """The store of the default process group, which the script may have started itself."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_in_bad_fork(device_type: str) -> bool:
    """Whether this process was forked after the device had started. False for a device that does not say."""
    return getattr(torch.get_device_module(device_type), "_is_in_bad_fork", lambda: False)()


def forget_persistent_workers(loader: Any) -> None:
    """Make the loader's next iterator start workers of its own, and leave the present ones to their iterator."""
    vars(loader)["_iterator"] = None


def is_join_enabled(joinable: Any) -> bool:
    """Whether the last `Join` that was given this object had `enable=True`."""
    return joinable._join_config.enable


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return torch.autograd._profiler_enabled()


# Autograd


def queue_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run at its end. Callbacks run in the order of queueing."""
    Variable._execution_engine.queue_callback(callback)


def is_inside_backward() -> bool:
    """Whether autograd is running the caller, from a hook or from a node."""
    return torch._C._current_graph_task_id() != -1


def is_gradient_returned(accumulator: Any) -> bool:
    """In a backward pass: whether `torch.autograd.grad` was asked for the leaf that has this node."""
    try:
        torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # torch's answer for a leaf whose gradient is returned rather than accumulated
        return True
    return False


def is_inside_autograd_node() -> bool:
    """In a callback: whether the pass that is ending was started by a node of another, as by reentrant checkpoints."""
    return torch._C._current_autograd_node() is not None


def queue_after_outer_backward(callback: Callable[[], None]) -> None:
    """Where `is_inside_autograd_node`: have `callback` run at the end of the pass that the node belongs to."""

    def _queue(_: Any) -> None:
        handle.remove()
        queue_after_backward(callback)

    following = next(node for node, _ in torch._C._current_autograd_node().next_functions if node is not None)
    handle = following.register_prehook(_queue)


def has_scalar_output(node: Any) -> bool:
    """Whether the operation that made this node of a graph returned one tensor, of no dimensions."""
    return [list(output.shape) for output in node._input_metadata] == [[]]


def is_inside_torch_func() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is running the caller."""
    return torch._C._are_functorch_transforms_active()


def outside_torch_func() -> Any:
    """A context in which no transform of `torch.func` wraps tensors, so that their memory can be read."""
    return torch._C._DisableFuncTorch()


# Optimizers


def can_skip_step_on_device(optimizer: Any) -> bool:
    """Whether the optimizer leaves everything unchanged if its `found_inf` attribute, a device tensor, is 1."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def mark_step_called(optimizer: Any) -> None:
    """Tell a learning-rate scheduler that the optimizer has stepped, which it would otherwise warn about."""
    optimizer._opt_called = True


def hide_from_schedulers(step: Callable[..., Any]) -> None:
    """Keep a learning-rate scheduler from wrapping this replacement of `optimizer.step`."""
    vars(step)["_wrapped_by_lr_sched"] = True


def step_hooks(optimizer: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dicts in which an optimizer keeps the hooks that run before its step, and those that run after it."""
    return vars(optimizer).get("_optimizer_step_pre_hooks", {}), vars(optimizer).get("_optimizer_step_post_hooks", {})


def global_step_hooks() -> list[Callable[..., Any]]:
    """The hooks that run before or after the step of every optimizer."""
    module = sys.modules["torch.optim.optimizer"]
    return [*module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()]


# DistributedDataParallel


class ReversedDDP(nn.parallel.DistributedDataParallel):
    """DDP that fills its buckets once, at construction, with the last parameter first."""

    def __init__(self, module: nn.Module, **kwargs: Any) -> None:
        super().__init__(module, **kwargs)
        if self._rebuilds_buckets():
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()  # DDP does this once only, so it will not again after the first step

    def _rebuilds_buckets(self) -> bool:
        """With find_unused_parameters, stock DDP keeps its first buckets, which it has reversed itself."""
        return self.static_graph or not self.find_unused_parameters

    @override
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """All that torch does here is to refuse a SyncBatchNorm on the CPU, which set-up makes work there."""

    @override
    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        parameters, is_sparse = super()._build_params_for_reducer()
        if self._rebuilds_buckets():
            return parameters[::-1], is_sparse[::-1]
        return parameters, is_sparse

    def remove_hooks(self) -> None:
        """Stop reducing, for good."""
        self._remove_autograd_hooks()

    def has_finished_reducing(self) -> bool:
        """Whether the last backward pass has reached every parameter that DDP was waiting for."""
        try:
            self._check_reducer_finalized()
        except RuntimeError:
            return False
        return True


# FSDP2. A unit is a module that `fully_shard` was applied to.


def has_fsdp_units(module: nn.Module) -> bool:
    """Whether FSDP manages any part of the module."""
    return any(map(is_managed_by_fsdp, module.modules()))


FSDP_MANAGED_FLAG = "_is_fsdp_managed_module"
"""The attribute by which the compiler and transformers know that FSDP manages a module."""


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether the module is a unit, or lies in one."""
    return hasattr(module, FSDP_MANAGED_FLAG) or hasattr(module, "_get_fsdp_state")


def fsdp_parameters(unit: Any) -> list[Any]:
    """FSDP's records of the unit's own parameters. Each has the shard as `sharded_param`."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [] if group is None else group.fsdp_params


def fsdp_has_default_collectives(unit: Any) -> bool:
    """Whether the unit has parameters, and has been given no all-gather or reduce-scatter of its own."""
    group = unit._get_fsdp_state()._fsdp_param_group
    collectives = () if group is None else (group._all_gather_comm, group._reduce_scatter_comm)
    return [type(one).__name__ for one in collectives] == ["DefaultAllGather", "DefaultReduceScatter"]


def fsdp_gathered(record: Any) -> Tensor | None:
    """The parameter that stands in for a shard while its unit runs, or None before the unit's first forward."""
    return getattr(record, "_unsharded_param", None)


def fsdp_slots(record: Any) -> list[tuple[nn.Module, str]]:
    """Each module that has the parameter, with the name that it has there."""
    info = record._module_info
    return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]


def fsdp_has_made(record: Any, parameter: Tensor | None) -> bool:
    """Whether this is one of the forms, sharded or gathered, that FSDP has given the parameter."""
    if parameter is record.sharded_param:
        return True
    others = fsdp_gathered(record), getattr(record, "_sharded_post_forward_param", None)
    return parameter is not None and any(parameter is other for other in others)


def fsdp_unreduced_grads(record: Any) -> list[Tensor]:
    """The full-size gradients that FSDP holds for a parameter and has yet to reduce."""
    gathered = fsdp_gathered(record)
    grads = [record.unsharded_accumulated_grad, None if gathered is None else gathered.grad]
    return [grad for grad in grads if grad is not None]


def fsdp_drop_unreduced_grads(record: Any) -> None:
    """Forget what `fsdp_unreduced_grads` returns."""
    record.unsharded_accumulated_grad = None
    if (gathered := fsdp_gathered(record)) is not None:
        gathered.grad = None


def fsdp_match_accumulated_dtype(records: list[Any]) -> None:
    """FSDP accumulates in `reduce_dtype`, and cannot reduce such gradients together with new ones in `param_dtype`."""
    if any(record.unsharded_accumulated_grad is not None for record in records):
        for record in records:
            if record.unsharded_accumulated_grad is None and fsdp_gathered(record) is not None:
                record.to_accumulated_grad_if_needed()


def fsdp_renew_dtypes(unit: Any) -> None:
    """Have FSDP work out again in which dtypes it reduces and keeps the unit's gradients."""
    unit._get_fsdp_state()._fsdp_param_group._init_mp_dtypes()


def fsdp_is_gathered(unit: Any) -> bool:
    """Whether FSDP has the unit's parameters gathered now."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return group is not None and group.is_unsharded


def fsdp_end_backward(units: Iterable[Any]) -> None:
    """Do what FSDP does at the end of a backward pass: reduce the gradients that are left, and free the weights."""
    for unit in units:
        if unit._get_fsdp_state()._is_root:
            unit._get_fsdp_state()._root_post_backward_final_callback()


def fsdp_find_units_now(root: Any) -> None:
    """Have the root take charge of the units under it now, rather than at its first forward."""
    root._get_fsdp_state()._lazy_init()
