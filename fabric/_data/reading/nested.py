"""Finding the samplers and data sets inside a loader, and what they can do."""

from collections import deque
from typing import Any

from torch.utils.data import Dataset, Sampler

_WRAPPED_ATTRIBUTES = ("sampler", "batch_sampler", "base_sampler", "dataset")


def nested_objects(*roots: Any) -> list[Any]:
    """The roots and, at any depth, the samplers and data sets that they hold. Outer ones come first."""
    found: dict[int, Any] = {}
    queue = deque(roots)
    while queue:
        part = queue.popleft()
        if not hasattr(part, "__dict__") or id(part) in found:
            continue
        found[id(part)] = part
        for name, value in vars(part).items():
            if isinstance(value, list | tuple) and value and _is_sampler_or_dataset(value[0]):
                queue.extend(value)
            elif name in _WRAPPED_ATTRIBUTES or _is_sampler_or_dataset(value):
                queue.append(value)
    return list(found.values())


def _is_sampler_or_dataset(value: Any) -> bool:
    return isinstance(value, Sampler | Dataset) or has_set_epoch(value)


def has_set_epoch(part: Any) -> bool:
    """Whether its class defines `set_epoch`. A wrapper that only forwards attributes does not count."""
    return hasattr(type(part), "set_epoch")


def sized_len(dataloader: Any) -> int | None:
    """The length of a loader, sampler or data set, or None if it has none."""
    try:
        return len(dataloader)
    except (TypeError, NotImplementedError):
        return None
