"""`Fabric.full_state_dict`: a copy of a model's weights, unsharded, on rank 0's CPU."""

from typing import Any

from torch import Tensor, nn

from fabric._checkpoint.checkpointer import Checkpointer, check_module
from fabric._checkpoint.format import tensors
from fabric._checkpoint.rank_zero import from_rank_zero
from fabric._checkpoint.save.gathering import gather_tensor
from fabric._checkpoint.save.rescue import rescue
from fabric._core.tensors import shards
from fabric.errors import MismatchError


def full_state_dict(checkpointer: Checkpointer, model: nn.Module) -> dict[str, Any]:
    """The state dict on rank 0, and an empty dict on the others. All ranks call this."""
    check_module("full_state_dict(model)", model)
    comm = checkpointer.comm
    with comm.long_call("full_state_dict"):
        live, mismatch = checkpointer.weights(model)
        weights = gather_copies(live, checkpointer.strategy.is_global_zero)
        if mismatch:
            kept = from_rank_zero(comm, lambda: rescue("The state dict, with the lowest rank's values,", weights))
            raise MismatchError(f"{mismatch}\n{kept}")
    return {} if weights is None else weights


def gather_copies(saved: Any, is_rank_zero: bool) -> Any:
    """Like `gather_to_rank_zero`, but no tensor of the result shares its memory with a live one."""

    def gather(tensor: Tensor) -> Tensor:
        full = gather_tensor(tensor, is_rank_zero)
        is_new = not tensor.is_cpu or (shards.is_sharded(tensor) and full.shape != shards.to_local(tensor).shape)
        return tensors.to_device(full, tensors.CPU, copy=True) if is_rank_zero and not is_new else full

    gathered = tensors.map_once(gather, saved)
    return gathered if is_rank_zero else None
