"""`Fabric.checkpoint` and `Fabric.resume`: one run's saves to folders of numbered checkpoints, and its way back."""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fabric._checkpoint.checkpointer import Checkpointer, refused
from fabric._checkpoint.load import reading
from fabric._checkpoint.numbered import retention
from fabric._checkpoint.numbered.retention import Entry
from fabric._checkpoint.rank_zero import from_rank_zero, on_rank_zero
from fabric._checkpoint.save.finite import has_finite_weights
from fabric._checkpoint.state.capture import Filter, check_state
from fabric._core.config.settings import whole_number
from fabric._core.process.callsite import warn
from fabric._core.process.timeline import Activity
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError

_RESUME_TRIES = 10
_IF_MEANT = "If the model is meant to hold them, delete the finite checkpoints."


class _FolderChangedError(CheckpointError):
    """Another job has saved while `resume` was reading, so a checkpoint that seems damaged may only be outdated."""


@dataclass
class _Known:
    """What this run knows of a folder."""

    has_loaded: bool = False
    saved_step: int | None = None
    """On rank 0, the step that the run has last saved there, unless it has loaded anything since."""
    passed_over: set[Entry] = field(default_factory=set)
    """The checkpoints that `resume` has found damaged or not finite."""


class NumberedRun:
    """See the methods of the same names on `Fabric`."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._comm = checkpointer, checkpointer.comm
        self._folders: dict[str, _Known] = {}
        self._resumed_step: int | None = None
        """A resumed run repeats the steps after this one, and may do so in any folder, such as that of its best."""

    def checkpoint(
        self, path: Any, state: Mapping[str, Any], step: int, keep: int | None, filter: Filter | None, blocking: bool
    ) -> Future[None] | None:
        step = whole_number("step", step, least=0)
        keep = None if keep is None else whole_number("keep", keep)
        check_state(state)
        checkpointer = self._checkpointer
        with self._comm.long_call("checkpoint"):
            checkpointer.finish_background()
            self._comm.checked_all_gather(step, describe=lambda: [f"step={step}"])
            with checkpointer.path_to_write(path) as folder:
                is_finite = has_finite_weights(state, checkpointer.engine)
                new = Entry(step, is_finite, checkpointer.strategy.sharded_checkpoints)
                with wrap_errors("saved", folder / new.name):
                    return self._save(folder, new, state, keep, filter, blocking)

    def _save(
        self,
        folder: StoragePath,
        new: Entry,
        state: Mapping[str, Any],
        keep: int | None,
        filter: Filter | None,
        blocking: bool,
    ) -> Future[None] | None:
        place, known = folder / new.name, self._known(folder)

        def after_commit() -> None:
            with wrap_errors("cleared of old checkpoints", folder):
                retention.reinstate(folder, new)
                if known.saved_step is None:  # a later one that appears from now on is that of a job beside this one
                    retention.supersede_later(folder, new)
                known.saved_step = new.step
                known.passed_over.discard(new)
                retention.prune(folder, new, keep, replaced, known.passed_over)

        if longer_run := from_rank_zero(self._comm, lambda: self._longer_run(folder, new.step)):
            self._checkpointer.save_at(refused(place), state, filter, blocking=True)
            raise CheckpointError(
                f"{folder} holds {longer_run[0].name} of a longer run, which resume() would prefer to {new.name}. "
                "Give a new run a folder of its own, or call fabric.resume() first to continue the longer one. "
                f"This state is in {refused(place)}, which fabric.load() reads."
            )
        replaced = on_rank_zero(self._comm, lambda: retention.prepare(folder, new, known.passed_over))
        future = self._checkpointer.save_at(place, state, filter, blocking, after_commit)
        if not new.is_finite:
            on_rank_zero(self._comm, lambda: _warn_of_nonfinite(folder, new))
        return future

    def _longer_run(self, folder: StoragePath, step: int) -> list[Entry]:
        """The checkpoints of an older run that `resume` would prefer to one of this step."""
        known = self._known(folder)
        if known.saved_step is not None:
            return [] if step >= known.saved_step else retention.later_than(folder, step)
        is_repeating = self._resumed_step is not None and step >= self._resumed_step
        return [] if known.has_loaded or is_repeating else retention.later_than(folder, step)

    def resume(
        self, path: Any, state: MutableMapping[str, Any], strict: bool, weights_only: bool, verify: bool
    ) -> int | None:
        check_state(state)
        with self._comm.long_call("resume", Activity.LOADING):
            self._checkpointer.wait_for_background()
            folder = self._checkpointer.path_to_read(path)
            load = partial(
                self._checkpointer.load_from, state=state, strict=strict, weights_only=weights_only, verify=verify
            )
            with wrap_errors("read", folder):
                for _ in range(_RESUME_TRIES):
                    with contextlib.suppress(_FolderChangedError):
                        return self._load_newest(folder, load)
            raise CheckpointError(f"Another job keeps saving to {folder}, faster than it can be read. Stop that job.")

    def _load_newest(self, folder: StoragePath, load: Callable[[StoragePath], Any]) -> int | None:
        """Load the newest checkpoint that is intact. One that is not finite will do only if none is."""
        entries = from_rank_zero(self._comm, lambda: retention.listing(folder))
        known, damage = self._known(folder), []
        for entry in entries:
            if not entry.is_finite and any(other.is_finite for other in entries):
                cause = f"The weights in {folder / entry.name} hold NaN or inf. {_IF_MEANT}"
                known.passed_over.add(entry)
            elif (error := self._try_to_load(folder, entry, entries, load)) is None:
                self._note_load(folder)
                self._resumed_step = entry.step
                return entry.step
            elif from_rank_zero(self._comm, partial(retention.is_unfinished, folder, entry)):
                cause = f"The save of {folder / entry.name} did not finish."
            else:
                known.passed_over.add(entry)
                damage.append(cause := str(error))
            if self._comm.rank == 0:
                warn(f"Passing over the checkpoint of step {entry.step}. {cause}")
        if damage:
            on_rank_zero(self._comm, lambda: retention.check_is_mounted(folder / entries[0].name))
            advice = "Copy the run again with all its files. For a new run, give another folder."
            raise DamagedCheckpointError("\n  ".join([f"Every checkpoint in {folder} is damaged:", *damage, advice]))
        on_rank_zero(self._comm, lambda: retention.check_is_new_run(folder, known.has_loaded))
        return None

    def _try_to_load(
        self, folder: StoragePath, entry: Entry, entries: list[Entry], load: Callable[[StoragePath], Any]
    ) -> CheckpointError | None:
        """Returns the error if the checkpoint is damaged or is a link to nothing. Any other failure is raised."""
        place = folder / entry.name
        identity = from_rank_zero(self._comm, lambda: reading.identity(place))
        try:
            load(place)
        except CheckpointError as error:
            now = from_rank_zero(self._comm, lambda: (retention.listing(folder), reading.identity(place)))
            if now != (entries, identity):
                raise _FolderChangedError from None
            if isinstance(error, DamagedCheckpointError):
                return error
            if from_rank_zero(self._comm, lambda: place.is_link() and not place.kind()):
                return CheckpointNotFoundError(f"{place} is a link to nothing.")
            raise
        return None

    def _known(self, folder: StoragePath) -> _Known:
        """What the run knows of a folder, after the calls of `Fabric.load` so far."""
        while self._checkpointer.loaded_folders:
            self._note_load(self._checkpointer.loaded_folders.pop())
        return self._folders.setdefault(folder.resolved().url, _Known())

    def _note_load(self, folder: StoragePath) -> None:
        self._folders.setdefault(folder.resolved().url, _Known()).has_loaded = True
        for known in self._folders.values():
            known.saved_step = None


def _warn_of_nonfinite(folder: StoragePath, new: Entry) -> None:
    """A model that has had inf in its weights from the start means it, and gets no warning."""
    if finite := [entry for entry in retention.listing(folder) if entry.is_finite]:
        warn(
            f"The weights of step {new.step} hold NaN or inf, so they are saved as {folder / new.name}. The finite "
            f"checkpoints stay, and resume() goes back to that of step {finite[0].step}. {_IF_MEANT}"
        )
