"""Taking over the host-to-device copies in a user's own `.to` method, so that the host does not wait for them.

A batch class such as transformers' `BatchEncoding` or torch's `PackedSequence` has a `.to(device)` that decides which
of its tensors move, so fabric must call it. But it copies each tensor with a blocking `Tensor.to`, which makes the
host wait for all queued work on the device. A `TorchFunctionMode` sees those calls without patching anything.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override


def _is_upload(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> bool:
    """Whether a torch call copies a CPU tensor to `device`, as `x.to(device)` and `x.cuda()` do."""
    is_shorthand = func is getattr(Tensor, device.type, None)
    if (func is not Tensor.to and not is_shorthand) or not args[0].is_cpu:
        return False
    target = args[1] if len(args) > 1 else kwargs.get("device")
    if target is None or isinstance(target, torch.dtype):
        return is_shorthand
    if isinstance(target, int):
        return target == device.index
    target = target.device if isinstance(target, Tensor) else torch.device(target)
    return target.type == device.type and target.index in (None, device.index)


class Uploader:
    """Makes each copy non-blocking. A subclass may copy in another way."""

    def upload(self, copy: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Return `copy(tensor)`, which is the non-blocking form of the user's call."""
        return copy(tensor)

    def before_other_call(self, func: Callable[..., Any], arguments: Any) -> None:
        """Called before each torch call that is no upload."""


class Uploads(TorchFunctionMode):
    """Inside this context, copies from the CPU to `device` go through `uploader`. All other calls are unchanged."""

    def __init__(self, device: torch.device, uploader: Uploader | None = None) -> None:
        super().__init__()
        self._device, self._uploader = device, uploader or Uploader()

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_upload(func, args, kwargs, self._device):
            self._uploader.before_other_call(func, (args, kwargs))
            return func(*args, **kwargs)
        # A positional flag is `non_blocking` itself, or `copy`, which a change of device implies.
        others = [arg for arg in args[1:] if not isinstance(arg, bool)]
        return self._uploader.upload(lambda tensor: func(tensor, *others, **kwargs | {"non_blocking": True}), args[0])
