"""Pickling an exception for another process to raise."""

import pickle

from fabric._core.tensors.packing import pack, unpack


def pickled(error: BaseException) -> bytes | None:
    """The error's pickle, or None if it does not survive that. Its tensors are on the CPU, and so start no device."""
    if not isinstance(error, Exception):
        return None
    try:
        skeleton, tensors = pack(error)
        return pickle.dumps(unpack(skeleton, [tensor.cpu() for tensor in tensors]))
    except Exception:
        return None
