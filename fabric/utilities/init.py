"""Lightning's private helper for a model that was built empty."""

import torch
from torch import nn

from fabric._comm.communicator import Communicator
from fabric._core.config.lazy_names import explain_lacking
from fabric._parallel.placement import has_empty_tensors
from fabric._setup import materialize


def _materialize_meta_tensors(module: nn.Module, device: torch.device | str | int) -> None:
    """Give the module's empty tensors memory on `device`, and their initial values. Other tensors keep theirs."""
    if has_empty_tensors(module):
        device = torch.device(device)
        materialize.materialize(module, device, Communicator.local(device))
        materialize.check_initialized(module)


explain_lacking(__name__, {"_EmptyInit": "Use `with fabric.init_module(empty_init=True):`."})
