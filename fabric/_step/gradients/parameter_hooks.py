"""The hook on each parameter by which the gradient engine learns which modules a backward pass has reached."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core.tensors import torch_private

_HOOKS = WeakIdKeyDictionary()
"""The handle of each parameter's hook. It has one at most, whichever Fabric has set it up last."""


def set_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Have `hook` called whenever the parameter has got a gradient, in place of any earlier one."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    remove_hook(parameter)
    is_trained = parameter.requires_grad  # a frozen one may be unfrozen later
    _HOOKS[parameter] = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)


def remove_hook(parameter: Tensor) -> None:
    """Undo `set_hook`, if it was called."""
    if parameter in _HOOKS:
        _HOOKS.pop(parameter).remove()


def carry_over_hooks(old: Tensor, new: Tensor) -> None:
    """Give the parameter that set-up has put in another's place the gradient hooks that the user gave that one."""
    remove_hook(old)
    if new.requires_grad:
        for hook in torch_private.gradient_hooks(old):
            new.register_hook(hook)
        for hook in torch_private.post_accumulate_hooks(old):
            new.register_post_accumulate_grad_hook(hook)
