"""Set-up's stage for a model on several ranks that has batch norm, or TorchScript that may hide some."""

import torch
from torch import nn

from fabric._core.tensors.torch_private import BatchNorm
from fabric._parallel import batch_norm
from fabric.errors import ConfigError
from fabric.strategies import Strategy


def set_up(strategy: Strategy, module: nn.Module, sync: bool) -> None:
    """With `sync`, the layers use the global batch."""
    if sync and not strategy.replicas_differ and strategy.mesh.loss_count > 1:
        _refuse_scripted_batch_norm(module)
    if any(isinstance(part, BatchNorm) for part in module.modules()):
        batch_norm.set_up(module, strategy.mesh, sync, strategy.replicas_differ)


def _refuse_scripted_batch_norm(module: nn.Module) -> None:
    """TorchScript runs no Python forward. A frozen layer in eval mode, as in a perceptual loss, needs none."""
    for name, part in module.named_modules():
        is_scripted = isinstance(part, torch.jit.ScriptModule) and "BatchNorm" in getattr(part, "original_name", "")
        if is_scripted and (part.training or any(parameter.requires_grad for parameter in part.parameters())):
            raise ConfigError(
                f"The batch norm {name!r} is TorchScript, and so cannot use the global batch. Set up the model that it "
                "was made from, or pass sync_batchnorm=False to keep each rank's own statistics."
            )
