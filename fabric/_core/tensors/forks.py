"""Keeping a forked process, such as a loader's worker, from freeing memory that its parent's streams have used.

To free a tensor that has had `record_stream`, or a pinned one that was copied asynchronously, torch records an event.
A forked child cannot, and aborts. It would try if it inherited such a tensor in a reference cycle, and its garbage
collector ran. So the memory that fabric has used in those ways is referenced during each fork, and the child never
drops those references.
"""

import os
import weakref

from torch import Tensor, UntypedStorage

_storages: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
_held: list[list[UntypedStorage | None]] = []


def never_free_in_child(tensor: Tensor) -> None:
    """Have a process that is forked from this one keep the tensor's memory. Here it is freed as usual."""
    storage = tensor.untyped_storage()
    _storages[id(storage)] = storage


def _hold() -> None:
    _held.append([reference() for reference in _storages.valuerefs()])  # a copy, since another thread may add one


os.register_at_fork(before=_hold, after_in_parent=_held.pop)
