"""Parameters that a set-up optimizer trains but no set-up module has, such as a learnt temperature or a new layer."""

from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private
from fabric._parallel import placement
from fabric._parallel.grad_sync import AllReduceGradSync, GradSync
from fabric.errors import ConfigError
from fabric.strategies import Strategy


def replicate(strategy: Strategy, parameters: list[Tensor]) -> GradSync:
    """Give such parameters rank 0's values, and have their gradients averaged."""
    holder = nn.Module()
    torch_private.parameter_slots(holder).update({f"optimizer parameter {n}": p for n, p in enumerate(parameters)})
    if strategy.world_size == 1:
        grad_sync = GradSync(holder)
    else:
        if strategy.sync_module_states and any(map(shards.is_sharded, parameters)):
            raise ConfigError(
                "This optimizer has a DTensor that no model had at set-up, so nothing would reduce its gradient. "
                "weight_norm and load_state_dict(assign=True) make such parameters: use them before set-up, or "
                "use strategy='ddp_sharded'. Shard your own in ModelParallelStrategy's parallelize_fn."
            )
        with strategy.comm.call("setup"):
            if strategy.sync_module_states:
                placement.sync_module_states(holder, strategy.comm)
        grad_sync = AllReduceGradSync(holder, strategy.mesh.gradient_comm)
    grad_sync.is_outside_models = True
    return grad_sync
