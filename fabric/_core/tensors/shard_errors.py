"""Advice for the errors that torch raises when a loop treats a sharded parameter as a plain tensor.

Such an operation runs outside any call of fabric's, so the advice is added where the error is reported.
"""

import re
import sys

from fabric.errors import FabricError

FULL_PARAMETERS = "`with fabric.full_parameters(model):`"

_MIXED = re.compile(r"mixed torch\.Tensor and DTensor|inputs with different meshes|on different meshes|same mesh")
_UNSUPPORTED = re.compile(
    r"does not have a sharding strategy|Sharding propagation failed|in-place operations that require placement changes"
    r"|`variable\.set_data\(tensor\)`, but `variable` and `tensor` have incompatible tensor type"
)
_SHARDED_MODELS = "fabric._parallel.sharded.grad_sync"


def advice_for(error: BaseException) -> str | None:
    """What to do about an error, or None if it is not one of those, or if no sharded model has been set up."""
    if isinstance(error, FabricError) or not isinstance(error, Exception) or _SHARDED_MODELS not in sys.modules:
        return None
    if _MIXED.search(str(error)):
        return (
            "This mixes sharded parameters with other tensors, as a penalty on the weights or merging an adapter "
            f"does. Do that inside {FULL_PARAMETERS}, where they are plain tensors. A forward there cannot use "
            "activation checkpointing, which would recompute it after the block. For an EMA, you can also clone the "
            "parameters after set-up, so that the clones are sharded alike. To clip, use fabric.clip_gradients."
        )
    if _UNSUPPORTED.search(str(error)):
        return (
            "torch cannot do this to a sharded tensor. If that is a parameter, do it inside "
            f"{FULL_PARAMETERS}, where parameters are plain tensors. To resize one, do it before set-up."
        )
    return None
