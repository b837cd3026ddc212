"""Short digests of samples and batches, which are equal on two ranks if the data is."""

import hashlib
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override


class _ByValue(pickle.Pickler):
    """Writes only what objects hold: not their addresses, devices or strides, nor the order of a set."""

    @override
    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            values = obj.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            return str(obj.dtype), list(obj.shape), values.view(torch.uint8).numpy().tobytes()
        if isinstance(obj, np.ndarray):
            return str(obj.dtype), obj.shape, obj.tolist() if obj.dtype.hasobject else obj.tobytes()
        if isinstance(obj, set | frozenset):
            return sorted(str(digest(item)) for item in obj)
        return None


def digest(value: Any) -> str | None:
    """A digest of any nesting of tensors, arrays, text and objects, or None if it cannot be pickled."""
    file = io.BytesIO()
    pickler = _ByValue(file)
    pickler.fast = True  # or an object that occurs twice would differ from two equal ones
    try:
        pickler.dump(value)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
    return hashlib.blake2b(file.getbuffer(), digest_size=8).hexdigest()
