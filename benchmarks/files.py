"""What a sharded checkpoint costs each rank as the job grows, by counting: `python -m benchmarks.files`."""

import builtins
import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from fabric import Fabric
from fabric._checkpoint.sharded import shard_index
from fabric.strategies import FSDPStrategy

LAYERS = 4


@contextlib.contextmanager
def counting(folder: str) -> Iterator[Counter[str]]:
    """Count this rank's calls on files under `folder`, and the entries that it reads of the index of shards."""
    counts: Counter[str] = Counter()

    def counted(owner: Any, name: str, key: str, amount: Callable[[Any], int]) -> Any:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            counts[key] += amount(result)
            return result

        return mock.patch.object(owner, name, call)

    def on_files(owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            counts["file calls"] += str(path).startswith(folder)
            return original(path, *args, **kwargs)

        return mock.patch.object(owner, name, call)

    with contextlib.ExitStack() as stack:
        for patch in (
            on_files(builtins, "open"),
            *(on_files(os, name) for name in ("stat", "lstat", "listdir", "scandir", "mkdir", "remove", "replace")),
            counted(
                shard_index, "read", "shards listed", lambda read: sum(len(one[2]) for one in read.tensors.values())
            ),
        ):
            stack.enter_context(patch)
        yield counts


def count(fabric: Fabric, folder: str) -> list[dict[str, Counter[str]]]:
    """Each rank's counts for a save and for a load."""
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(LAYERS)))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    fabric.backward(model(torch.ones(1, 16, device=fabric.device)).sum())
    optimizer.step()
    state, found = {"model": model, "optimizer": optimizer}, {}
    with counting(folder) as found["save"]:
        fabric.checkpoint(folder, state, step=1)
    with counting(folder) as found["load"]:
        fabric.resume(folder, state)
    return fabric.gather([found])


def measure(sizes: tuple[int, ...] = (4, 8, 16)) -> list[list[str]]:
    """A row for each count, with a column for each number of ranks."""
    by_size = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            fabric = Fabric(accelerator="cpu", devices=size, strategy=FSDPStrategy(start_method="fork"))
            by_size[size] = fabric.launch(count, folder)
    rows = []
    for who, ranks in (("any other rank", slice(1, None)), ("rank 0", slice(1))):
        for call, what in (("save", "file calls"), ("load", "file calls"), ("load", "shards listed")):
            counts = [max(own[call][what] for own in by_size[size][ranks]) for size in sizes]
            rows.append([f"{what} in a {call}, {who}", *(f"{number:,}" for number in counts)])
    return rows


if __name__ == "__main__":
    for row in measure():
        print("|", " | ".join(row), "|")
