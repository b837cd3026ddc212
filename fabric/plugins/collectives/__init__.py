"""torch.distributed's calls on a process group of your own."""

from fabric._core.config.lazy_names import explain_lacking
from fabric.plugins.collectives.collective import Collective
from fabric.plugins.collectives.torch_collective import TorchCollective

__all__ = ["Collective", "TorchCollective"]

explain_lacking(__name__, {"SingleDeviceCollective": "Use fabric's own collectives, which work in one process too."})
