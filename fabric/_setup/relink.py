"""Having an optimizer, its state and the user's hooks follow parameters that set-up has moved, cast or replaced."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabric._core.tensors import quantized, shards, torch_private
from fabric._parallel.optimizers.step import optimizers_in, state_of
from fabric._parallel.placement import is_deferred


def replace_parameters(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    """Point an optimizer, and the state that it has, at other tensors."""
    if not replacements:
        return
    for holder in optimizers_in(optimizer):  # a wrapper may share its groups and state with an inner one, or not
        for group in holder.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        state = state_of(holder)
        moved = {replacements.get(key, key): values for key, values in state.items()}
        state.clear()
        state.update(moved)


def place_state(optimizer: Optimizer, steps_in_fp32: bool) -> None:
    """Bring an optimizer's state to where its parameters are. With `steps_in_fp32`, that of fp16 ones is fp32."""
    for holder in optimizers_in(optimizer):
        for group in holder.param_groups:
            for parameter in group["params"]:
                if isinstance(state := state_of(holder).get(parameter), dict):
                    for key, value in state.items():
                        state[key] = _placed(holder, parameter, group, key, value, steps_in_fp32)


def _placed(
    optimizer: Optimizer, parameter: Tensor, group: dict[str, Any], key: Any, value: Any, steps_in_fp32: bool
) -> Any:
    """A value of the optimizer's state, with the device, dtype and sharding that a step would have given it."""
    if not isinstance(value, Tensor) or value.is_meta or parameter.is_meta:
        return value
    if is_deferred(value):  # as Adagrad makes its state from a parameter that was built empty
        value = value.compute()  # type: ignore[attr-defined]
    device = shards.to_local(parameter).device
    if key == "step" or (value.dim() == 0 and parameter.dim() > 0):  # only some kernels count on the device
        return value.to(device) if group.get("fused") or group.get("capturable") else value
    if quantized.is_low_bit_optimizer(optimizer) or quantized.is_wrapper(value):
        from fabric._quantization import optimizer_state

        if optimizer_state.is_bitsandbytes(optimizer):
            return value.to(device)
        if not shards.is_sharded(value) and optimizer_state.is_quantized_state(optimizer, key, value):
            value = optimizer_state.read(optimizer, parameter, key, value)
    if shards.is_sharded(parameter) and not shards.is_sharded(value) and value.shape == parameter.shape:
        value = shards.shard_like(value, parameter)
    if value.is_floating_point() and parameter.is_floating_point():
        value = value.to(torch.float32 if steps_in_fp32 and parameter.dtype == torch.float16 else parameter.dtype)
    return value.to(device)


def carry_over_hooks(old: Tensor, new: Tensor) -> None:
    """Give the parameter that set-up has put in another's place the gradient hooks that the user gave that one."""
    if new.requires_grad:
        for hook in torch_private.gradient_hooks(old):
            new.register_hook(hook)
        for hook in torch_private.post_accumulate_hooks(old):
            new.register_post_accumulate_grad_hook(hook)
