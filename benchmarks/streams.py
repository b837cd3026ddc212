"""What a set-up loader costs beside torch's own: streams, a user's sampler and workers.

The data sets cost nothing to read, so that only the loader's own work is timed.
"""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

from benchmarks.timing import ACCELERATE, OURS, PEERS, RAW, Row, interleave, peer
from fabric import Fabric

BATCHES = 1_000


class Count(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class CountWithState(Count):
    """A stream with a state dict, for which each batch gets a seed of its own."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class ShufflesInPlace(Sampler[int]):
    """A sampler as users write them, whose order fabric must be able to make again after a resume."""

    def __init__(self, length: int) -> None:
        self.indices = list(range(length))

    def __iter__(self) -> Iterator[int]:
        random.shuffle(self.indices)
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def loaders(make: Callable[[], DataLoader[Any]]) -> dict[str, Any]:
    """A loader for each contender."""
    found = {RAW: make(), OURS: Fabric(accelerator="cpu", devices=1).setup_dataloaders(make())}
    for name in PEERS:
        other = peer(name)
        found[name] = other.prepare(make()) if name == ACCELERATE else other.setup_dataloaders(make())
    return found


def read(loader: Any, batches: int) -> None:
    deque(itertools.islice(loader, batches), maxlen=0)


def reading(work: str, make: Callable[[], DataLoader[Any]], batches: int, rounds: int) -> Row:
    """Each turn begins a new pass."""
    contenders = {name: partial(read, loader, batches) for name, loader in loaders(make).items()}
    return Row(work, "torch's loader", *interleave(contenders, rounds))


def streams() -> list[Row]:
    make = partial(DataLoader, batch_size=2)
    fabric = Fabric(accelerator="cpu", devices=1)
    saved, resumed = fabric.setup_dataloaders(make(Count()), make(Count()))
    read(batches := iter(saved), BATCHES)
    state = saved.state_dict()
    batches.close()

    def resume() -> None:
        resumed.load_state_dict(state)
        read(resumed, 1)

    replay = interleave({RAW: partial(read, make(Count()), BATCHES), OURS: resume}, rounds=5)
    work = f"{BATCHES:,} batches of two numbers from a stream without workers"
    return [
        reading(work, lambda: make(Count()), BATCHES, 5),
        reading("the same from a stream that has `state_dict`", lambda: make(CountWithState()), BATCHES, 5),
        Row("the same in the replay of a resume", "torch's loader", *replay),
    ]


def epoch_start() -> Row:
    def make() -> DataLoader[Any]:
        return DataLoader(range(10**6), 32, sampler=ShufflesInPlace(10**6))

    return reading("the start of an epoch, with a user's sampler of a million indices", make, 2, 3)


def workers() -> Row:
    data = TensorDataset(torch.randn(8 * 200, 32), torch.randint(10, (8 * 200,)))
    make = partial(DataLoader, data, 8, shuffle=True, num_workers=1, persistent_workers=True)
    return reading("an epoch of 200 small batches from a worker", make, 201, 5)


def rows() -> list[Row]:
    return [epoch_start(), workers(), *streams()]


if __name__ == "__main__":
    print(*rows(), sep="\n")
