"""Copying batches to an accelerator while the loop works on the batch before."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fabric._data.reading.source import Item


def on_device(
    items: Iterator[Item], start_copy: Callable[[Any], Callable[[], Any]], can_read_ahead: bool
) -> Iterator[Item]:
    """The items, with their batches on the device. `start_copy` returns a function that gives the copy."""
    steps_ahead = 1 if can_read_ahead else 0
    copies: deque[Item] = deque()
    for batch, position, uneven in items:
        copies.append((start_copy(batch), position, uneven))
        if len(copies) > steps_ahead:
            finish_copy, position, uneven = copies.popleft()
            yield finish_copy(), position, uneven
    for finish_copy, position, uneven in copies:
        yield finish_copy(), position, uneven
