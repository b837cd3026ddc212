"""Operations that CUDA has and the CPU lacks."""

import torch

from tests_fabric.gpusim import DEVICE_TYPE, DISPATCH_KEY

aten = torch.ops.aten
_kernels = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def _softmax(op):
    """CUDA's softmax can read 16-bit input and write fp32, which autocast uses and the CPU's refuses."""

    def forward(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return op.out(x, dim, False, out=x.new_empty(x.shape))

    return forward


def _softmax_backward(op):
    def backward(grad, output, dim, dtype):
        return op.out(grad, output, dim, grad.dtype, **{op.out._schema.arguments[-1].name: grad.new_empty(0)}).to(dtype)

    return backward


def _by_channel(x, *vectors):
    """The axes that batch norm reduces over, and per-channel vectors in a shape that broadcasts."""
    return [0, *range(2, x.dim())], *(v if v is None else v.view(-1, *[1] * (x.dim() - 2)) for v in vectors)


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _by_channel(x)[0], correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    shares, total = (counts / counts.sum())[:, None], counts.sum()
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    _, weight, bias, mean, invstd = _by_channel(x, weight, bias, mean, invstd)
    return ((x - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)).to(x.dtype)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *_):
    axes, mean = _by_channel(x, mean)
    total, centred = grad.float().sum(axes), (grad * (x - mean)).sum(axes)
    return total, centred, centred * invstd, total.clone()


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, centred, counts):
    _, mean, invstd, weight, total, centred = _by_channel(x, mean, invstd, weight, total, centred)
    grad = grad - (total + (x - mean) * invstd**2 * centred) / counts.sum()
    return (grad * invstd * (1 if weight is None else weight)).to(x.dtype)


def _in_low_precision(op):
    """An autocast rule: run `op` in the autocast dtype."""

    def call(*args):
        dtype = torch.get_autocast_dtype(DEVICE_TYPE)
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return op(*(a.to(dtype) if isinstance(a, torch.Tensor) and a.dtype != torch.float64 else a for a in args))

    return call


def _zero_tensor(size, **options):
    """Forward-mode differentiation asks for zeros that have no memory, which the fallback could not copy."""
    return torch.zeros(size, **options)


def _histc(x, bins=100, min=0, max=0):
    """CUDA's also counts integers, as transformers has it do with the tokens of each expert."""
    values = x.double()
    return aten.histc.out(values, bins, min, max, out=values.new_empty(bins)).to(x.dtype)


def install():
    _kernels.impl("histc", _histc, DISPATCH_KEY)
    _kernels.impl("_efficientzerotensor", _zero_tensor, DISPATCH_KEY)
    for name in ("_softmax", "_log_softmax"):
        _kernels.impl(name, _softmax(getattr(aten, name)), DISPATCH_KEY)
        _kernels.impl(f"{name}_backward_data", _softmax_backward(getattr(aten, f"{name}_backward_data")), DISPATCH_KEY)
    for name in [name for name in globals() if name.startswith("batch_norm")]:  # for SyncBatchNorm
        _kernels.impl(name, globals()[name], DISPATCH_KEY)
    if DEVICE_TYPE != "cuda":  # CUDA's autocast rules are in every build; another maker brings its own
        _kernels.impl(
            "_has_compatible_shallow_copy_type", lambda *_: True, DISPATCH_KEY
        )  # for `parameter.data = moved`
        _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        for name in ("linear", "matmul", "mm", "bmm"):
            _kernels.impl(name, _in_low_precision(getattr(aten, name).default), "AutocastPrivateUse1")
