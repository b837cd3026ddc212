"""The set-up loader: which epoch it is in, how far, and getting its batches to the device."""

import dis
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from fabric._core.config import whole_number
from fabric._core.sites import warn
from fabric._data.layers import TOLD, Overheard, epoch_of, layers
from fabric._data.source import Item, Source
from fabric.errors import CheckpointError

Send = Callable[[Any], Callable[[], Any]]
_FOR_ITER = dis.opmap["FOR_ITER"]


@dataclass
class _Cursor:
    """A place in the data: where a pass is to begin, or how far one has come."""

    epoch: int
    position: int = 0
    saved: dict[str, Any] | None = None
    origin: "_Cursor | None" = None
    """Where the pass began. None until one does."""
    taken: int = 0
    live: bool = False
    peeked: bool = False
    backwards: int = 0
    following: int | None = None
    """The next epoch, if the user named it during this pass."""


class FabricLoader:
    """What `Fabric.setup_dataloaders` returns. Other attributes are those of the user's loader.

    Attributes:
        padding: How many rows at the end of the batch just yielded are repeats.
    """

    padding: int
    _users: DataLoader[Any]
    _source: Source
    _send: Send | None
    _backwards: Callable[[], int]

    def __init__(self, users: DataLoader[Any], source: Source, send: Send | None, backwards: Callable[[], int]) -> None:
        """`backwards` counts backward passes, by which a look at one batch is told from training on it."""
        samplers, datasets = layers(users.batch_sampler, users.sampler), layers(users.dataset)
        vars(self).update(_users=users, _source=source, _send=send, _backwards=backwards, padding=0)
        vars(self).update(_at=None, _warned=False, _datasets=[])
        self._at = _Cursor(max((epoch_of(layer) or 0 for layer in (*samplers, *datasets)), default=0))
        self._warned = False
        # A data set gets no stand-in for set_epoch, since it is copied and hashed. Its `epoch` is watched instead.
        self._datasets = [layer for layer in datasets if epoch_of(layer) is not None]
        self._hear_datasets()
        for layer in samplers:
            if hasattr(type(layer), "set_epoch") and not any(layer is dataset for dataset in datasets):
                Overheard.on(layer).loaders.add(self)

    @property
    def epoch(self) -> int:
        """The pass under way, or the next one once a pass is exhausted."""
        self._hear_datasets()
        return self._at.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position that was loaded for this very epoch is kept."""
        epoch = whole_number("epoch", epoch, least=0)
        if self._at.live:
            self._at.following = epoch
        elif self._at.origin is not None or self._at.epoch != epoch:
            self._at = _Cursor(epoch)

    def _hear_datasets(self) -> None:
        for layer in self._datasets:
            if (epoch := epoch_of(layer)) is not None and epoch != TOLD.get(layer):
                TOLD[layer] = epoch
                self.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        self._hear_datasets()
        # A loop and `next(iter(loader))` ask in the same way, and only the caller's instruction tells them apart.
        caller = sys._getframe(1)
        in_loop = caller.f_code.co_code[caller.f_lasti] == _FOR_ITER
        del caller
        before = self._at
        start = self._start(before)
        at = _Cursor(start.epoch, start.position, None, start, live=True, backwards=self._backwards())
        items = self._source.read(start.epoch, start.position, start.saved)
        try:
            for batch, at.position, padding in items if self._send is None else self._sent(items, self._send):
                at.taken += 1
                self.__dict__.update(_at=at, padding=padding)
                if padding and not torch.is_grad_enabled():
                    self._warn_of_repeats()
                yield batch
        except GeneratorExit:
            if self._at is at and at.taken == 1 and (before.live or (not in_loop and self._was_peek(at))):
                start.peeked, self._at = True, before if before.live else start
            raise
        finally:
            at.live = False
        self._at = _Cursor(at.epoch + 1 if at.following is None else at.following)

    def _was_peek(self, at: _Cursor) -> bool:
        """Whether a pass only looked at one batch. Of several in a row, the first alone is undone."""
        return at.taken == 1 and at.backwards == self._backwards() and at.origin is not None and not at.origin.peeked

    def _start(self, at: _Cursor) -> _Cursor:
        if at.origin is None:
            return at
        if at.following is None and self._was_peek(at):
            at.origin.peeked = not at.live
            return at.origin
        return _Cursor(
            at.epoch + 1 if at.following is None else at.following, peeked=at.taken == 1 and at.origin.peeked
        )

    def _sent(self, items: Iterator[Item], send: Send) -> Iterator[Item]:
        """Copy batches to the device, one step ahead where taking a batch early changes nothing."""
        waiting = []
        for batch, position, padding in items:
            waiting.append((send(batch), position, padding))
            if len(waiting) > self._source.reads_ahead:
                arrive, position, padding = waiting.pop(0)
                yield arrive(), position, padding
        for arrive, position, padding in waiting:
            yield arrive(), position, padding

    def _warn_of_repeats(self) -> None:
        if not self._warned:
            self._warned = True
            warn(
                "The last batch is filled with repeated samples, which an evaluation would count twice. "
                "Set this loader up with exact=True, or leave out the last loader.padding rows."
            )

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the position in it in global samples."""
        self._hear_datasets()
        at, source = self._at, self._source
        within = (at.saved or source.state()) if at.position else {}
        place = {"epoch": at.epoch, "position": at.position, "seed": source.seed, "index": source.index}
        return {**within, **place, "world_size": source.ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next pass go on from where `state_dict` was called."""
        source = self._source
        if not isinstance(state, dict) or not {"epoch", "position", "seed", "index"} <= state.keys():
            raise CheckpointError(f"This is not the state of a set-up loader: {str(state)[:200]}")
        if source.per_rank and state["world_size"] == source.ranks and "ranks" in state:
            state = state["ranks"][source.rank]
        if state["position"]:
            source.check(state)
        # At a new epoch on new ranks, a stream that relies on each rank's own seed must keep it.
        if state["position"] or not source.per_rank or state["world_size"] == source.ranks:
            source.seed, source.index = state["seed"], state["index"]
        self._hear_datasets()
        self._at = _Cursor(state["epoch"], state["position"], {key: state[key] for key in state if key != "ranks"})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_source" not in vars(self):
            raise AttributeError(name)
        replaced = name in ("sampler", "batch_sampler", "generator", "worker_init_fn", "persistent_workers")
        return getattr(self._users if replaced else self._source.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        elif name == "epoch":
            self.set_epoch(value)
        else:
            setattr(self._source.loader, name, value)
