"""The hook on each parameter by which the gradient engine learns which modules a backward pass has reached."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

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
