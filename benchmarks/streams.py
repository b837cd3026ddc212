"""What a stream without workers costs for each batch, beside torch's loader: `python -m benchmarks.streams`."""

import itertools
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from fabric import Fabric

BATCHES = 5_000


class Count(IterableDataset[int]):
    """A stream that costs nothing to read, so that only the loader's own work is timed."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class CountWithState(Count):
    """The same with a state dict, for which each batch gets a seed of its own."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _seconds(batches: Iterable[Any], skip: int) -> float:
    start = time.process_time()
    next(itertools.islice(batches, skip, None))
    return time.process_time() - start


def _ratios() -> tuple[float, float, float]:
    fabric = Fabric(accelerator="cpu")
    plain = _seconds(DataLoader(Count(), batch_size=2), BATCHES)
    first, resumed = (fabric.setup_dataloader(DataLoader(Count(), batch_size=2)) for _ in range(2))
    batches = iter(first)
    loop = _seconds(batches, BATCHES)
    resumed.load_state_dict(first.state_dict())
    replay = _seconds(resumed, 0)
    stateful = _seconds(fabric.setup_dataloader(DataLoader(CountWithState(), batch_size=2)), BATCHES)
    return loop / plain, replay / plain, stateful / plain


def measure(rounds: int = 9) -> list[tuple[str, str]]:
    """Each figure with its label."""
    loop, replay, stateful = map(statistics.median, zip(*(_ratios() for _ in range(rounds)), strict=True))
    return [
        ("A batch of two numbers from a stream without workers, over torch's loader", f"{loop:.2f}"),
        ("The same batch in the replay of a resume", f"{replay:.2f}"),
        ("The same batch from a stream that has `state_dict`", f"{stateful:.2f}"),
    ]


if __name__ == "__main__":
    for label, figure in measure():
        print(f"{figure:>6}  {label}")
