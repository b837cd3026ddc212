"""`Fabric.full_parameters` under any strategy. A model that is sharded has its `GradSync` gather the shards."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from fabric._core.tensors.quantized import is_quantized
from fabric._core.tensors.shards import is_sharded
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Mesh
from fabric._step.module import original
from fabric.errors import UsageError


@contextmanager
def full_parameters(module: nn.Module, grad_syncs: Iterable[GradSync], mesh: Mesh) -> Iterator[None]:
    """See `Fabric.full_parameters`. `grad_syncs` are those of all set-up models, several of which may have a part."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"full_parameters needs a model or one of its modules, but got a {type(module).__name__}.")
    module = original(module)
    replicated = [p for p in module.parameters() if not (is_sharded(p) or is_quantized(p) or p.is_meta)]
    with ExitStack() as stack:
        for grad_sync in list(grad_syncs):
            stack.enter_context(grad_sync.full_parameters(module))
        for name, parameter in module.named_parameters():
            if is_sharded(parameter):
                raise UsageError(f"{name!r} is sharded, but is in no set-up model. Pass its model to fabric.setup().")
        yield
    comm, shapes = mesh.gradient_comm, [(parameter.shape, parameter.dtype) for parameter in replicated]
    with comm.call("full_parameters"):
        comm.checked_all_gather(shapes, advice="Give it the same module on every rank.")
        comm.broadcast_coalesced(replicated)
