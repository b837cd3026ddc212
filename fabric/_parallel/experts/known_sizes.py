"""Keeping transformers' experts from waiting for numbers that the host already has.

They multiply with torch's `grouped_mm`. That has a kernel only for bf16 on Hopper and Blackwell GPUs. Elsewhere it
copies each expert's number of rows to the host and loops, twice in a layer's forward and four times in its backward
pass. The exchange has read those numbers, so the same loop can run here without a wait.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from fabric._core.tensors import torch_private
from fabric._parallel.unwrap import is_defined_in

_MAJORS_WITH_A_KERNEL = (9, 10)


def with_known_sizes(forward: Callable[..., Tensor], sizes: list[int], rows: Tensor) -> AbstractContextManager[Any]:
    """A context for one call of the experts' own forward, on `rows` of which each expert has that many."""
    is_transformers = is_defined_in(forward, ("transformers.integrations.moe",))  # which sorts the rows by expert
    return _KnownSizes(sizes) if is_transformers and rows.is_cuda else nullcontext()


class _KnownSizes(TorchFunctionMode):
    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.histc and kwargs == {"bins": 1, "min": 0, "max": 0}:  # CUDA's would read the input's range
            return args[0].new_full((1,), args[0].numel())
        given = [name for name, value in kwargs.items() if value is not None]
        if func is torch_private.grouped_mm and len(args) == 2 and given == ["offs"] and self._would_wait(*args):
            rows, weights = args
            with torch.autocast("cuda", enabled=False):  # which leaves `grouped_mm` alone too
                parts = zip(rows.split(self._sizes), weights.unbind(), strict=True)
                return torch.cat([part @ weight for part, weight in parts])
        return func(*args, **kwargs)

    def _would_wait(self, rows: Tensor, weights: Tensor) -> bool:
        major, _ = torch.cuda.get_device_capability(rows.device)
        has_kernel = rows.dtype == torch.bfloat16 and major in _MAJORS_WITH_A_KERNEL and not torch.version.hip
        return not has_kernel and (len(rows), len(weights)) == (sum(self._sizes), len(self._sizes))
