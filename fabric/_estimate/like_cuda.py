"""The choices that torch makes differently on CUDA than on the CPU, where they change what is allocated."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fabric._estimate import torch_private
from fabric._estimate.patching import replace
from fabric._estimate.tensors.arguments import map_tensors
from fabric._estimate.tensors.storages import GPU

aten = torch.ops.aten
# What autocast computes in fp32 on CUDA, by casting the inputs or by giving a `dtype`.
_CAST_TO_FP32 = (
    *("exp", "expm1", "log", "log10", "log1p", "log2", "logsumexp", "pow", "reciprocal", "rsqrt", "softplus"),
    *("layer_norm", "group_norm", "rms_norm", "cosine_similarity", "upsample_nearest2d", "upsample_bilinear2d"),
)
_RESULT_IN_FP32 = ("softmax", "log_softmax", "sum", "cumsum", "linalg_vector_norm")
_libraries: list[torch.library.Library] = []  # a library takes its kernels away when it is collected


def install() -> None:
    kernels = torch.library.Library("aten", "IMPL")
    _libraries.append(kernels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        _follow_autocast(kernels)
        kernels.impl("dropout", _dropout, "AutogradCPU")
        kernels.impl("scaled_dot_product_attention", _fused_attention, "AutogradCPU")
    torch_private.step_with_foreach_on_cpu()  # which takes a temporary copy of all parameters
    torch_private.have_fsdp_use(GPU)
    for name in ("synchronize", "set_device", "reset_peak_memory_stats"):
        replace(torch.cuda, name, lambda device=None: None)  # torch.compile wants a new function for each name
    for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        replace(torch.cuda, name, lambda device=None: 0)
    torch.compiler.set_stance("force_eager")


def _follow_autocast(kernels: torch.library.Library) -> None:
    for names, rule in ((_CAST_TO_FP32, _with_fp32_inputs), (_RESULT_IN_FP32, _with_fp32_result)):
        for packet in (getattr(aten, name) for name in names):
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                if torch_private.has_cuda_autocast_rule(operator):
                    kernels.impl(operator, partial(rule, operator), "AutocastCPU")
    kernels.impl("cross_entropy_loss", torch.library.fallthrough_kernel, "AutocastCPU")  # CUDA casts after the softmax


def _with_fp32_inputs(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch_private.below_autocast():
        return operator(*map_tensors(lambda tensor: tensor.float() if _is_half(tensor) else tensor, args), **kwargs)


def _with_fp32_result(operator: Any, *args: Any, **kwargs: Any) -> Any:
    names = torch_private.argument_names(operator)
    if _is_half(args[0]) and "dtype" not in names[: len(args)] and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    with torch_private.below_autocast():
        return operator(*args, **kwargs)


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    """CUDA keeps a mask of bytes for backward, and the CPU one of floats."""
    return torch.native_dropout(tensor, p, train)[0] if train and p > 0 else tensor


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """CUDA's fused kernels take dropout and narrower values too. For those the CPU would keep all the scores."""
    composite = partial(torch_private.call_composite, aten.scaled_dot_product_attention.default)
    if not torch.backends.cuda.flash_sdp_enabled():  # the script has asked for the kernel that is not fused
        return composite(query, key, value, mask, dropout, *args, **kwargs)
    width = value.shape[-1]
    if width >= query.shape[-1]:
        return composite(query, key, value, mask, 0.0, *args, **kwargs)
    padded = torch.nn.functional.pad(value, (0, query.shape[-1] - width))
    return composite(query, key, padded, mask, 0.0, *args, **kwargs)[..., :width]
