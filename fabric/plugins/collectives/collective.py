"""Lightning's base classes for collectives."""

from torch.distributed import ProcessGroup as CollectibleGroup

from fabric.plugins.collectives.torch_collective import TorchCollective as Collective

__all__ = ["CollectibleGroup", "Collective"]
