"""Reading an IterableDataset, which has no indices: it goes on through its own state, or by replay."""

import copy
import itertools
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from fabric._core import tree
from fabric._core.seeds import PrivateRandom, seeds_workers
from fabric._data import workers
from fabric._data.source import Item, Reading, Source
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
        # Workers advance copies of the data set, so its own state tells the position only without them.
        keepers: tuple[Any, ...] = (self.loader, *([] if loader.num_workers else [loader.dataset]))
        keepers = () if _has_shuffle_buffer(getattr(loader.dataset, "_ex_iterable", None)) else keepers
        self._keeper = next((k for k in keepers if hasattr(k, "state_dict") and hasattr(k, "load_state_dict")), None)
        self.reads_ahead = loader.num_workers > 0 and self._keeper is None
        self._latest: object = None
        self._ended = False
        """Whether the stream has run out. Its own state may not show that, for many wind themselves back."""
        if self._keeper is loader.dataset and loader.batch_size:
            self._collate, self.loader.collate_fn = loader.collate_fn, self._collate_and_count

    def _collate_and_count(self, samples: list[Any]) -> Any:
        self._ended = len(samples) < self._size
        return self._collate(samples)

    def __len__(self) -> int:
        count = len(self.loader)
        if self.per_rank:
            return count
        return len(range(self.rank, count, self.ranks)) if self._exact else -(-count // self.ranks)

    def read(self, epoch: int, position: int, saved: dict[str, Any]) -> Reading:
        def state() -> dict[str, Any]:
            # A later pass, if only a peek, has moved the stream's own state. That leaves replay.
            own = self._keeper.state_dict() if self._keeper is not None and self._latest is this else None
            return {"stream": copy.deepcopy(own), "ended": own is not None and self._ended, **self._layout()}

        self.tell_datasets(epoch)
        this = self._latest = object()
        self._ended = bool(position and saved["ended"])
        stride = self._size * (self.ranks if self.per_rank else 1)
        if self._ended:
            batches: Iterator[Any] = iter(())
        elif position and saved["stream"] is not None and self._keeper is not None:
            self._keeper.load_state_dict(copy.deepcopy(saved["stream"]))
            batches = self._batches(epoch, position // stride)
        else:
            batches = itertools.islice(self._batches(epoch, 0), position // stride, None)
        return self._deal(batches, position, stride), state

    def _deal(self, batches: Iterator[Any], position: int, stride: int) -> Generator[Item, None, None]:
        ranks, rank = (1, 0) if self.per_rank else (self.ranks, self.rank)
        while turn := list(itertools.islice(batches, ranks)):
            position += stride * len(turn)
            self._ended |= len(turn) < ranks
            if rank < len(turn):
                yield turn[rank], position, 0
            elif not self._exact:
                yield turn[-1], position, _rows(turn[-1]) if self.loader.batch_size else 1

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        """Ranks that share a stream must see the same one, as must a replay, so it never draws on the loop's state."""
        own = self.rank if self.per_rank and seeds_workers() else 0
        self.loader.generator.manual_seed(self.derive("workers", epoch, own))
        private = nullcontext() if self.loader.num_workers else PrivateRandom(self.derive("stream", epoch))
        batches, end = None, object()
        for number in itertools.count(first):
            if self._keeper is not None and not self.loader.num_workers:  # it may go on at any batch, with no replay
                private = PrivateRandom(self.derive("stream", epoch, number))
            with private:
                batches = workers.iterate(self.loader) if batches is None else batches
                batch = next(batches, end)
            if batch is end:
                return
            yield batch

    def _layout(self) -> dict[str, Any]:
        own = {"split_stream": not self.per_rank, "state_dict": self._keeper is not None}
        return {**own, "batch_size": self._size, "num_workers": self.loader.num_workers}

    def check(self, saved: dict[str, Any]) -> None:
        if "stream" not in saved:
            raise CheckpointError("The saved position is that of a map-style data set, but this loader reads a stream.")
        now = self._layout() | ({"world_size": self.ranks} if self.per_rank else {})
        whole = saved["stream"] is not None or saved["position"] % (self._size * now.get("world_size", 1)) == 0
        if whole and self.loader.num_workers <= 1 and self._keeper is not self.loader:
            del now["batch_size"]  # the samples come in one sequence, which can be cut anew
        for name, value in now.items():
            if saved[name] != value:
                raise CheckpointError(
                    f"This stream cannot go on within an epoch with {name}={value}, for it was saved with "
                    f"{name}={saved[name]}. Resume with that, or from the end of an epoch. Only with split_stream=True "
                    "can the number of ranks change."
                )


def _has_shuffle_buffer(stage: Any) -> bool:
    """A Hugging Face stream's own state leaves that buffer out, and would lose its samples."""
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def _rows(batch: Any) -> int:
    tensors = (leaf for _, leaf in tree.leaves(batch) if isinstance(leaf, Tensor) and leaf.dim())
    return len(next(tensors, next(iter(batch.values())) if isinstance(batch, dict) else batch))
