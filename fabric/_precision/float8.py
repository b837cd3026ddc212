"""The layers of `precision="fp8-mixed"`: torchao's, which cast to float8 in each product and keep no state for it."""

import torch
from torch import nn

from fabric._core.process.log import logger
from fabric._core.tensors.quantized import is_wrapper
from fabric._precision.layer_classes import change_class
from fabric.errors import ConfigError

_MULTIPLE = 16
"""Float8 kernels need sizes that are multiples of this."""
_OLDEST_CUDA_CAPABILITY = (8, 9)


def convert_linear_layers(module: nn.Module, device_type: str) -> None:
    """Make a `Float8Linear` of each plain `nn.Linear` whose sizes allow it. The parameters stay the same objects."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    _check_device(device_type)
    # The number of tokens is the inner size of the product for the weight's gradient, and may be anything.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=device_type == "cpu")
    for layer in module.modules():
        if type(layer) is nn.Linear and not is_wrapper(layer.weight):
            sizes = layer.in_features, layer.out_features
            if not any(size % _MULTIPLE for size in sizes):
                change_class(layer, Float8Linear(*sizes, config=config, device="meta"))
    if not any(isinstance(layer, Float8Linear) for layer in module.modules()):
        logger.info(
            f"{type(module).__name__} has no nn.Linear whose sizes are multiples of {_MULTIPLE}, so under "
            "precision='fp8-mixed' all of it runs as under 'bf16-mixed'."
        )


def _check_device(device_type: str) -> None:
    if device_type in ("xla", "mps"):
        raise ConfigError(f"precision='fp8-mixed' cannot run on {device_type}. Use 'bf16-mixed'.")
    if device_type == "cuda" and (capability := torch.cuda.get_device_capability()) < _OLDEST_CUDA_CAPABILITY:
        raise ConfigError(
            f"precision='fp8-mixed' needs a GPU of compute capability 8.9 or more, and this one has "
            f"{capability[0]}.{capability[1]}. Use 'bf16-mixed'."
        )
