"""The private names of torch that only the estimate needs. The core's file of them is loaded by every job."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch._dynamo  # a mode needs it, and here it is imported once for all strategies
import torch.testing._internal.distributed.fake_pg  # registers FAKE_BACKEND
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _distributed_c10d
from torch.distributed import ProcessGroup
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup as FSDPParamGroup

from fabric._estimate.patching import replace

FAKE_BACKEND = "fake"
"""A backend of c10d that reaches no other rank."""
aten = torch.ops.aten
to_copy, item, grouped_mm = aten._to_copy, aten._local_scalar_dense, aten._grouped_mm
unscale_and_check = aten._amp_foreach_non_finite_check_and_unscale_

# Tensors


class _OnAnyDevice(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[explicit-override]
        return NotImplemented


@cache
def _empty_subclass(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(_OnAnyDevice, (0,), dtype=dtype, device=device)


def empty_on(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain tensor with no elements. `torch.empty` would drop the index of `cpu:0`, which a subclass's view keeps."""
    subclass = _empty_subclass(dtype, device)
    with torch._C._DisableTorchDispatch():
        return aten.alias.default(subclass)


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    """A storage that does not own its memory."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def swap_data(tensor: Tensor, other: Tensor) -> None:
    """Unlike `torch.utils.swap_tensors`, this takes an LSTM's weights, which have weak references."""
    torch._C._swap_tensor_impl(tensor, other)


# Operators


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def result_count(operator: Any) -> int:
    return len(operator._schema.returns)


@cache
def is_mutable(operator: Any) -> bool:
    return operator._schema.is_mutable


def _has_kernel(operator: Any, key: DispatchKey) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@cache
def is_composite(operator: Any) -> bool:
    """Whether one of torch's operators is written in terms of others."""
    return operator.namespace == "aten" and _has_kernel(operator, DispatchKey.CompositeImplicitAutograd)


def has_cuda_autocast_rule(operator: Any) -> bool:
    return _has_kernel(operator, DispatchKey.AutocastCUDA)


def call_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_cpu_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def below_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU))


def without_torch_function() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_accumulating_gradient() -> bool:
    """Whether autograd is at a parameter, or in one of its hooks."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().endswith("AccumulateGrad")


# Collectives


def finished_work() -> Any:
    """What an operator of c10d returns for the caller to wait on."""
    return _distributed_c10d.FakeWork().boxed()


def group_named(name: Any) -> ProcessGroup:
    """The group of a functional collective."""
    return name if isinstance(name, ProcessGroup) else _distributed_c10d._resolve_process_group(name)


# Replacing torch's own choices


def step_with_foreach_on_cpu() -> None:
    replace(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def have_fsdp_use(device: torch.device) -> None:
    replace(_fully_shard, "_get_device_from_mesh", lambda mesh: device)


def replace_trunc_normal(function: Callable[..., Tensor]) -> None:
    """This also reaches those who have imported `trunc_normal_` already."""
    replace(torch.nn.init, "_no_grad_trunc_normal_", function)
