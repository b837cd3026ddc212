"""Reading an IterableDataset, which has no indices: it goes on through its own state, or by replay."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from fabric._core import tree
from fabric._core.seeds import PrivateRandom, seeds_workers
from fabric._data import workers
from fabric._data.layers import layers, tell_epoch
from fabric._data.source import Item, Source
from fabric.errors import CheckpointError


class StreamSource(Source):
    """The position counts the samples that all ranks have taken, supposing full batches."""

    def __init__(
        self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int, split: bool, exact: bool
    ) -> None:
        super().__init__(loader, rank, ranks, seed, index)
        self.per_rank, self._exact = not split, exact
        # A worker that lived on would keep last epoch's copy of the data set, and its random state.
        vars(self.loader)["persistent_workers"] = False
        self._size = loader.batch_size or 1
        self._datasets = layers(loader.dataset)
        # Workers advance copies of the data set, so its own state tells the position only without them.
        keepers = (self.loader, *([] if loader.num_workers else [loader.dataset]))
        self._keeper = next((k for k in keepers if hasattr(k, "state_dict") and hasattr(k, "load_state_dict")), None)
        self._ended = False

    def __len__(self) -> int:
        count = len(self.loader)
        if self.per_rank:
            return count
        return len(range(self.rank, count, self.ranks)) if self._exact else -(-count // self.ranks)

    def read(self, epoch: int, position: int, saved: dict[str, Any] | None) -> Iterator[Item]:
        self._ended = bool(position and saved and saved["ended"])
        if self._ended:
            return
        tell_epoch(self._datasets, epoch)
        stride = self._size * (self.ranks if self.per_rank else 1)
        done = position // stride
        if position and saved and self._keeper is not None:
            self._keeper.load_state_dict(copy.deepcopy(saved["stream"]))
            batches = self._batches(epoch, done)
        else:
            batches = itertools.islice(self._batches(epoch, 0), done, None)
        ranks, rank = (1, 0) if self.per_rank else (self.ranks, self.rank)
        while turn := list(itertools.islice(batches, ranks)):
            position += stride * len(turn)
            self._ended = len(turn) < ranks  # a stream's own state may not show that it has run out
            if rank < len(turn):
                yield turn[rank], position, 0
            elif not self._exact:
                yield turn[-1], position, _rows(turn[-1]) if self.loader.batch_size else 1

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        """Ranks that share a stream must see the same one, and a replay must too, so it never draws on the loop's state."""
        own = self.rank if self.per_rank and seeds_workers() else 0
        self.loader.generator.manual_seed(self.derive("workers", epoch, own))
        batches, end = None, object()
        for number in itertools.count(first):
            with nullcontext() if self.loader.num_workers else PrivateRandom(self.derive("stream", epoch, number)):
                batches = workers.iterate(self.loader) if batches is None else batches
                batch = next(batches, end)
            if batch is end:
                return
            yield batch

    def _layout(self) -> dict[str, int]:
        return {"batch_size": self._size, "num_workers": self.loader.num_workers}

    def state(self) -> dict[str, Any]:
        stream = None if self._keeper is None else copy.deepcopy(self._keeper.state_dict())
        return {"stream": stream, "ended": self._ended, "shared_order": not self.per_rank, **self._layout()}

    def check(self, saved: dict[str, Any]) -> None:
        if "stream" not in saved:
            raise CheckpointError("The saved position is that of a map-style data set, but this loader reads a stream.")
        now = {"split_stream": not self.per_rank, "own state": self._keeper is not None, **self._layout()}
        then = {"split_stream": saved["shared_order"], "own state": saved["stream"] is not None, **saved}
        if self.per_rank:
            now["world_size"] = self.ranks
        if max(now["num_workers"], then["num_workers"]) <= 1 and self._keeper is not self.loader:
            del now["num_workers"]  # the samples come in one sequence, which can be cut anew
            if self._keeper is not None or saved["position"] % (self._size * now.get("world_size", 1)) == 0:
                del now["batch_size"]
        for name, value in now.items():
            if then[name] != value:
                name = "number of ranks" if name == "world_size" else name
                raise CheckpointError(
                    f"This stream cannot go on within an epoch with a new {name} ({value}). Resume with the settings "
                    "that it was saved with, or from the end of an epoch; with split_stream=True the ranks may change."
                )


def _rows(batch: Any) -> int:
    tensors = (leaf for _, leaf in tree.leaves(batch) if isinstance(leaf, Tensor) and leaf.dim())
    return len(next(tensors, next(iter(batch.values())) if isinstance(batch, dict) else batch))
