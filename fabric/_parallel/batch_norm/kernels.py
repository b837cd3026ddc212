"""Batch norm's four passes over the activations. All compute in fp32 or better, and keep the memory format.

CUDA has a fused kernel for each, which torch's SyncBatchNorm uses too. Other devices take ordinary operations, and so
does a pass that autograd records.
"""

import torch
from torch import Tensor


def compute_dtype(input: Tensor) -> torch.dtype:
    """The dtype of the statistics."""
    return torch.promote_types(input.dtype, torch.float32)


def values_per_channel(input: Tensor) -> int:
    """How many values each of this rank's statistics is taken over."""
    return input.numel() // input.shape[1]


def _is_fused(input: Tensor) -> bool:
    """The fused kernels have no gradient, take no empty input, and round the variance, which fp64 is meant to avoid."""
    return input.is_cuda and not torch.is_grad_enabled() and input.numel() > 0 and input.dtype != torch.float64


def _dense(tensor: Tensor) -> Tensor:
    """The tensor in one of the memory formats that the fused kernels take."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=format) for format in formats) else tensor.contiguous()


def _other_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.dim() - 2))


def _scale(inverse_std: Tensor, weight: Tensor | None) -> Tensor:
    return inverse_std if weight is None else inverse_std * weight


def moments(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    if not _is_fused(input):
        return differentiable_moments(input)
    mean, inverse_std = torch.batch_norm_stats(_dense(input), eps)
    return mean, (inverse_std.pow(-2) - eps).clamp(min=0)


def differentiable_moments(input: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` in ordinary operations. Both are 0 for an empty input."""
    axes, count = _other_axes(input), max(values_per_channel(input), 1)
    mean = input.sum(axes, dtype=compute_dtype(input)) / count
    return mean, (input - _by_channel(mean, input)).square_().sum(axes) / count


def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    """`(input - mean) * inverse_std * weight + bias`, in the input's dtype."""
    if not _is_fused(input):
        return differentiable_normalize(input, weight, bias, mean, inverse_std)
    weight, bias = (None if vector is None else vector.to(mean.dtype).contiguous() for vector in (weight, bias))
    return torch.batch_norm_elemt(_dense(input), weight, bias, mean, inverse_std, eps)


def differentiable_normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor
) -> Tensor:
    """`normalize` in ordinary operations."""
    output = (input - _by_channel(mean, input)).mul_(_by_channel(_scale(inverse_std, weight), input))
    return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)


def gradient_sums(gradient: Tensor, input: Tensor, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sum of `gradient`, and of `gradient * (input - mean)`."""
    if _is_fused(input):
        dense = _dense(gradient), _dense(input)
        sums = torch.batch_norm_backward_reduce(*dense, mean, inverse_std, None, True, False, False)
        return sums[0], sums[1]
    axes = _other_axes(input)
    return gradient.sum(axes, dtype=mean.dtype), (input - _by_channel(mean, input)).mul_(gradient).sum(axes)


def input_gradient(
    gradient: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, inverse_std: Tensor, means: Tensor
) -> Tensor:
    """The input's gradient. `means` has two rows: the global batch's `gradient_sums`, divided by its count."""
    plain, centred = means
    if _is_fused(input):
        weight = None if weight is None else weight.to(mean.dtype).contiguous()
        one = torch.ones(1, dtype=torch.int32, device=input.device)  # the count, by which it would divide
        dense = _dense(gradient), _dense(input)
        return torch.batch_norm_backward_elemt(*dense, mean, inverse_std, weight, plain, centred, one)
    result = (input - _by_channel(mean, input)).mul_(_by_channel(-centred * inverse_std.square(), input))
    result.sub_(_by_channel(plain, input)).add_(gradient).mul_(_by_channel(_scale(inverse_std, weight), input))
    return result.to(input.dtype)
