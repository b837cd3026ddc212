"""Saving and loading across ranks: who writes, who checks, and how a failure on one reaches all."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import numbered, reading, single_file
from fabric._checkpoint.background import Background, identity
from fabric._checkpoint.capture import Filter, capture, check_state, warn_of_pickles
from fabric._checkpoint.restore import Restore
from fabric._checkpoint.storage import Place
from fabric._checkpoint.version import KEY
from fabric._comm.channel import Channel
from fabric._comm.watch import Watch
from fabric._core import shards, tree
from fabric._core.config import whole_number
from fabric._core.sites import warn
from fabric._step.step import Step
from fabric.errors import (
    CheckpointError,
    CheckpointIOError,
    ConfigError,
    DamagedCheckpointError,
    FabricError,
    IncompleteCheckpointError,
)


class Checkpointer:
    """See the methods of the same names on `Fabric`."""

    def __init__(self, step: Step) -> None:
        self._step, self._strategy = step, step.strategy
        self._comm, self._channel = step.strategy.comm, step.strategy.comm.channel
        self._background = Background(step.strategy.accelerator.pins_memory)

    def save(self, path: Any, state: Mapping[str, Any], filter: Filter | None, blocking: bool) -> Future[None] | None:
        with self._call("save"):
            self._background.finish()
            return self._save(self._agreed(Place.of(path)), state, filter, blocking, lambda: None)

    def checkpoint(
        self, path: Any, state: Mapping[str, Any], step: int, keep: int | None, blocking: bool
    ) -> Future[None] | None:
        step, keep = whole_number("step", step, least=0), None if keep is None else whole_number("keep", keep)
        with self._call("checkpoint"):
            self._background.finish()
            self._channel.meet(step, describe=lambda: [f"step={step}"])
            folder = self._agreed(Place.of(path))
            self._on_rank_zero(self._channel, lambda: numbered.prepare(folder, step))
            place = numbered.place_for(folder, step, self._strategy.sharded_checkpoints)
            return self._save(place, state, None, blocking, lambda: numbered.prune(place, step, keep))

    def _save(
        self, place: Place, state: Mapping[str, Any], filter: Filter | None, blocking: bool, then: Callable[[], None]
    ) -> Future[None] | None:
        check_state(state, filter)
        strategy, sharded = self._strategy, self._strategy.sharded_checkpoints
        self._channel.together(lambda: self._step.check_norms(wait=True))
        self._on_rank_zero(self._channel, lambda: _check_target(place, sharded))
        saved, own = capture(state, filter, self._step)
        if own is not None:
            saved[KEY]["ranks"] = self._comm.collect(own)
        if sharded:
            from fabric._checkpoint import folder  # torch.distributed.checkpoint is slow to import

            content: Any = folder.divide(saved, self._channel, strategy.blocks)
        else:
            content = self._whole(saved, to_cpu=blocking)

        def prepare() -> Any:
            with _naming("saved", place):
                if strategy.is_global_zero:
                    warn_of_pickles(saved)
                return content if blocking else self._background.snapshot(content)

        def write(channel: Channel) -> None:
            with _naming("saved", place):
                if sharded:
                    folder.write(place, content, channel)
                else:
                    self._on_rank_zero(channel, lambda: single_file.write(place, content))
                self._on_rank_zero(channel, then)

        content = self._channel.together(prepare)
        if blocking:
            write(self._channel)
            return None
        strategy.accelerator.wait(strategy.root_device)
        aside = Channel(self._comm.transport.aside(), Watch())
        return self._background.start(lambda: write(aside))

    def _whole(self, saved: dict[str, Any], to_cpu: bool) -> dict[str, Any] | None:
        """The tree on rank 0, with no tensor sharded. Only one is gathered on the device at a time."""
        copies: dict[Any, Tensor] = {}

        def whole(tensor: Tensor) -> Tensor | None:
            gathered = shards.whole(tensor)
            if not self._strategy.is_global_zero:
                return None
            if gathered is not tensor:
                return gathered.cpu()
            if tensor.is_cpu or not to_cpu:
                return tensor
            if identity(tensor) not in copies:  # tied weights stay one tensor in the file
                copies[identity(tensor)] = tensor.detach().cpu()
            return copies[identity(tensor)]

        result = tree.map_tensors(whole, saved)
        return result if self._strategy.is_global_zero else None

    def load(
        self, path: Any, state: MutableMapping[str, Any] | None, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        with self._call("load"):
            return self._load(self._agreed(Place.of(path)), state, strict, weights_only, verify)

    def _load(
        self, place: Place, state: MutableMapping[str, Any] | None, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        check_state({} if state is None else state)
        saved, restore = self._open(place, strict, weights_only, verify)
        if not isinstance(saved, Mapping):
            raise CheckpointError(
                f"{place} holds a {type(saved).__name__}, not a dict of states. Use torch.load() for it."
            )
        left = self._restore(restore, lambda: restore.plan(state or {}, saved), saved.get(KEY))
        left.pop(KEY, None)
        return reading.in_memory(left, self._strategy.shards_model)

    def load_raw(self, path: Any, obj: nn.Module | Optimizer, strict: bool, weights_only: bool, verify: bool) -> None:
        if not isinstance(obj, nn.Module | Optimizer):
            raise ConfigError(
                f"load_raw takes a module or an optimizer, but got a {type(obj).__name__}. Use fabric.load()."
            )
        with self._call("load_raw"):
            saved, restore = self._open(self._agreed(Place.of(path)), strict, weights_only, verify)
            self._restore(restore, lambda: restore.plan_object(obj, saved, ()), None)

    def resume(
        self, path: Any, state: MutableMapping[str, Any], strict: bool, weights_only: bool, verify: bool
    ) -> int | None:
        check_state(state)
        with self._call("resume"):
            self._background.wait()
            folder, damage = self._agreed(Place.of(path)), []
            for step, name in self._channel.values(self._on_rank_zero(self._channel, lambda: numbered.listing(folder)))[
                0
            ]:
                try:
                    self._load(folder / name, state, strict, weights_only, verify)
                    return step
                except DamagedCheckpointError as error:
                    damage += [] if isinstance(error, IncompleteCheckpointError) else [str(error)]
                    if self._strategy.is_global_zero:
                        warn(f"Passing over the checkpoint of step {step}. {error}")
            if damage:
                raise DamagedCheckpointError("\n  ".join([f"Every checkpoint in {folder} is damaged:", *damage]))
            return None

    def _open(self, place: Place, strict: bool, weights_only: bool, verify: bool) -> tuple[Any, Restore]:
        self._background.wait()
        lazy = self._strategy.shards_model  # then no rank reads more than its shards
        with _naming("read", place):
            self._channel.together(lambda: verify and reading.verify(place, self._comm.rank, self._comm.size))
            saved = self._channel.together(lambda: reading.read(place, weights_only, lazy))
        return saved, Restore(str(place), strict, lazy, self._step)

    def _restore(self, restore: Restore, plan: Callable[[], Any], extras: Any) -> Any:
        left = self._channel.together(plan)
        try:
            self._channel.together(restore.try_objects)
        except CheckpointError:
            restore.undo()
            raise
        self._channel.together(lambda: restore.apply(extras))
        return left

    def _call(self, name: str) -> Watch:
        return self._comm.watch.call(name, patient=True)

    def _agreed(self, place: Place) -> Place:
        """Rank 0's path holds for all, since each rank may have built its own from the time."""
        first = self._channel.values(str(place))[0]
        return place if first == str(place) else Place.of(first)

    @staticmethod
    def _on_rank_zero(channel: Channel, work: Callable[[], Any]) -> Any:
        return channel.together(work if channel.rank == 0 else lambda: None)


def _check_target(place: Place, sharded: bool) -> None:
    with _naming("saved", place):
        kind = place.kind()
    if kind == ("file" if sharded else "directory"):
        raise CheckpointError(
            f"{place} is a {'file' if sharded else 'folder'}, but this strategy saves a "
            f"{'folder' if sharded else 'single file'}. Give another path, or remove it first."
        )
    if (
        sharded
        and kind
        and "manifest.json" in (names := place.names())
        and not any(n.endswith(".distcp") for n in names)
    ):
        raise CheckpointError(f"{place} has a manifest.json that is not a checkpoint's. Give a folder of its own.")


@contextmanager
def _naming(done: str, place: Place) -> Iterator[None]:
    """Say which checkpoint an error of the file system, or of pickle, is about."""
    try:
        yield
    except (FabricError, RuntimeError):
        raise
    except OSError as error:
        named = CheckpointIOError(f"{place} could not be {done}: {error}")
        named.errno = error.errno
        raise named from None
    except Exception as error:
        raise CheckpointError(f"{place} could not be {done}: {type(error).__name__}: {error}") from error
