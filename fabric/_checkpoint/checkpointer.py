"""Saving and loading across ranks: which rank writes, which checks, and how a failure on one is raised on all.

A save has four stages:

1. `capture` replaces each object by its state dict. `agreement` compares the ranks, and `layouts` records where each
   tensor is.
2. The ranks decide who writes what. For a folder, each takes its own shards (`folder.plan_writes`). What rank 0 writes,
   which for a single file is everything, is gathered to its CPU (`gathering`).
3. A background save copies that content (`background`), and leaves the last stage to a thread.
4. `single_file` or `folder` writes it under new names, and commits it with one rename.

A load verifies the checksums, opens the checkpoint (`reading`), and hands its tree to `restore`.

A save that has to be refused is first written where it harms no good checkpoint, which is usually NAME.refused.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint import (
    folder,
    foreign_folder,
    frozen,
    manifest,
    numbered,
    optimizer_order,
    plain_data,
    pretrained,
    reading,
    single_file,
    trained,
)
from fabric._checkpoint.agreement import disagreement
from fabric._checkpoint.background import Background
from fabric._checkpoint.capture import Capture, Filter, check_state
from fabric._checkpoint.export_folder import parse_size
from fabric._checkpoint.exporting import Exporter, check_dtype
from fabric._checkpoint.gathering import gather_copies, gather_to_rank_zero
from fabric._checkpoint.key_matching import Rename
from fabric._checkpoint.layouts import SavedLayouts, with_layouts
from fabric._checkpoint.omissions import Omissions
from fabric._checkpoint.rescue import rescue
from fabric._checkpoint.restore import Restore
from fabric._checkpoint.staging import Source
from fabric._checkpoint.storage import StoragePath, wrap_errors
from fabric._checkpoint.version import KEY
from fabric._comm.communicator import Communicator
from fabric._core import tree
from fabric._core.callsite import warn
from fabric._core.config import whole_number
from fabric._core.log import logger
from fabric._core.timeline import Activity
from fabric._data.setup import LoaderSetup
from fabric._step.engine import GradientEngine
from fabric._step.optimizer import find_record
from fabric.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    DamagedCheckpointError,
    IncompleteCheckpointError,
    MismatchError,
    UsageError,
)

_RESUME_TRIES = 10
_REFUSED = "refused"


class _FolderChangedError(Exception):
    """Another job has saved while `resume` was reading, so a checkpoint that seems damaged may only be outdated."""


class Checkpointer:
    """See the methods of the same names on `Fabric`."""

    def __init__(self, engine: GradientEngine, loaders: LoaderSetup) -> None:
        self._engine, self._strategy = engine, engine.strategy
        self._loaders = loaders
        self._comm = engine.strategy.comm
        self._background = Background(engine.strategy.accelerator.pins_memory)
        self._history = numbered.History()

    def save(self, path: Any, state: Mapping[str, Any], filter: Filter | None, blocking: bool) -> Future[None] | None:
        check_state(state, filter)
        with self._comm.long_call("save"):
            self._background.finish()
            with self._path_to_write(path) as place, wrap_errors("saved", place):
                return self._save(place, state, filter, blocking)

    def checkpoint(
        self, path: Any, state: Mapping[str, Any], step: int, keep: int | None, filter: Filter | None, blocking: bool
    ) -> Future[None] | None:
        step = whole_number("step", step, least=0)
        if keep is not None:
            keep = whole_number("keep", keep)
        check_state(state, filter)

        with self._comm.long_call("checkpoint"):
            self._background.finish()
            self._comm.checked_all_gather(step, describe=lambda: [f"step={step}"])
            with self._path_to_write(path) as directory:
                return self._save_numbered(directory, state, step, keep, filter, blocking)

    def _save_numbered(
        self,
        directory: StoragePath,
        state: Mapping[str, Any],
        step: int,
        keep: int | None,
        filter: Filter | None,
        blocking: bool,
    ) -> Future[None] | None:
        place = numbered.path_for(directory, step, self._strategy.sharded_checkpoints)

        def prune() -> None:
            with wrap_errors("cleared of old checkpoints", directory):
                self._history.note_save(place, step)
                numbered.prune(place, step, keep, replaced)

        with wrap_errors("saved", place):
            if longer_run := self._from_rank_zero(lambda: self._history.longer_run(directory, step)):
                self._save(_refused(place), state, filter, blocking=True, record_omissions=True)
                raise CheckpointError(
                    f"{directory} holds {longer_run} of a longer run, which resume() would prefer to {place.name}. "
                    "Give a new run a folder of its own, or call fabric.resume() first to continue the longer one. "
                    f"This state is in {_refused(place)}, which fabric.load() reads."
                )
            replaced = _on_rank_zero(self._comm, lambda: numbered.prepare(directory, step))
            return self._save(place, state, filter, blocking, after_commit=prune, record_omissions=True)

    def _save(
        self,
        place: StoragePath,
        state: Mapping[str, Any],
        filter: Filter | None,
        blocking: bool,
        after_commit: Callable[[], None] = lambda: None,
        record_omissions: bool = False,
    ) -> Future[None] | None:
        _on_rank_zero(self._comm, lambda: _check_target(place, self._strategy.sharded_checkpoints))
        capture, saved = self._capture(state, filter)
        saved = optimizer_order.with_names(with_layouts(saved, self._strategy.root_device), state)
        if filter and record_omissions:
            if lost := self._trained_but_omitted(state, capture.omissions):
                self._save(place, state, None, blocking=True)
                raise UsageError(
                    f"The filter leaves out {len(lost)} trained parameter(s), such as "
                    f"{tree.show_path(lost[0], 'state')}, so a resume would lose their training. `lambda name, value: "
                    "value.requires_grad` keeps those that are not frozen; keep any others by name. "
                    f"{place} has been saved without the filter, and can be resumed."
                )
            capture.omissions.checksums = frozen.checksums(state, capture.omissions, self._comm)
            saved = capture.omissions.attach_to(saved)
        if problem := disagreement(self._engine, capture):
            self._write(_refused(place), saved)
            raise MismatchError(
                f"{problem}\nThe earlier checkpoints are untouched. This state, with the lowest rank's values, is in "
                f"{_refused(place)}, which fabric.load() reads."
            )
        return self._write(place, saved, blocking, after_commit)

    def _capture(self, state: Mapping[str, Any], filter: Filter | None) -> tuple[Capture, dict[str, Any]]:
        # A NaN gradient norm that has not been reported yet must stop the save, or it would replace a good checkpoint.
        self._comm.run_or_raise_all(lambda: self._engine.late_checks.check(wait=True))
        capture = Capture(self._engine, self._loaders)
        return capture, capture.run(state, filter)

    def _trained_but_omitted(self, state: Mapping[str, Any], omissions: Omissions) -> list[tree.Path]:
        """A resume accepts what the filter has left out, so this is the moment to find that it could not be exact."""
        by_rank = self._comm.distinct_objects(trained.left_out(state, omissions, self._set_up_optimizers()))
        return list(dict.fromkeys(path for paths in by_rank for path in paths))

    def _write(
        self,
        place: StoragePath,
        saved: dict[str, Any],
        blocking: bool = True,
        after_commit: Callable[[], None] = lambda: None,
    ) -> Future[None] | None:
        strategy = self._strategy
        plan = None
        if strategy.sharded_checkpoints:
            plan, saved = folder.plan_writes(saved, self._comm, strategy.local_shards)
        values = gather_to_rank_zero(saved, strategy.is_global_zero, background=not blocking)
        if not blocking:
            plan, values = self._comm.run_or_raise_all(lambda: self._background.snapshot((plan, values)))

        def write(comm: Communicator) -> None:
            with wrap_errors("saved", place):
                if plan is None:
                    _on_rank_zero(comm, lambda: single_file.write(place, values))
                else:
                    folder.write(place, plan, values, comm)
                _on_rank_zero(comm, after_commit)

        if blocking:
            write(self._comm)
            return None
        strategy.accelerator.wait(strategy.root_device)  # the snapshot's copies from the device are asynchronous
        return self._background.start(self._comm.for_background(write))

    def save_pretrained(self, path: Any, model: nn.Module, dtype: torch.dtype | None, max_shard_size: Any) -> None:
        _check_module("save_pretrained(folder, model)", model)
        check_dtype(dtype)
        exporter = Exporter(self._comm, dtype, parse_size(max_shard_size))
        with self._comm.long_call("save_pretrained"), self._path_to_write(path) as place:
            weights, problem = self._weights(model)
            with wrap_errors("saved", place):
                exporter.run(place / _REFUSED if problem else place, model, weights, self._set_up_optimizers())
            if problem:
                raise MismatchError(f"{problem}\nThe export, with the lowest rank's values, is in {place / _REFUSED}.")

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        _check_module("full_state_dict(model)", model)
        with self._comm.long_call("full_state_dict"):
            live, problem = self._weights(model)
            weights = gather_copies(live, self._strategy.is_global_zero)
            if problem:
                kept = self._from_rank_zero(lambda: rescue("The state dict, with the lowest rank's values,", weights))
                raise MismatchError(f"{problem}\n{kept}")
        return {} if weights is None else weights

    def _weights(self, model: nn.Module) -> tuple[dict[str, Any], str | None]:
        """The state dict that a checkpoint would hold of a model, still live, and what the ranks disagree in."""
        capture, saved = self._capture({"model": model}, None)
        return saved["model"], disagreement(self._engine, capture)

    def load(
        self, path: Any, state: MutableMapping[str, Any] | None, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        state = {} if state is None else state
        check_state(state)
        with self._comm.long_call("load", Activity.LOADING):
            place = self._path_to_read(path)
            unused = self._load(place, strict, weights_only, verify, Restore.plan_state, state)
            if state:
                self._history.note_load(place.parent, is_resume=bool(plain_data.find(Optimizer, state)))
            return unused

    def load_raw(
        self,
        path: Any,
        obj: nn.Module | Optimizer,
        strict: bool,
        rename: Rename | None,
        weights_only: bool,
        verify: bool,
    ) -> None:
        if not isinstance(obj, nn.Module | Optimizer):
            raise ConfigError(
                f"load_raw takes a module or an optimizer, but got a {type(obj).__name__}. Use fabric.load()."
            )
        if rename is not None and not callable(rename):
            raise ConfigError(f"rename={rename!r} is not valid. Give a function from a file's key to the model's.")
        if rename is not None and not isinstance(obj, nn.Module):
            raise ConfigError("rename= is for the keys of a module, and an optimizer's state has none. Remove it.")
        with self._comm.long_call("load_raw", Activity.LOADING):
            place = self._path_to_read(path)
            if not isinstance(obj, nn.Module):
                self._load(place, strict, weights_only, verify, Restore.plan_object, obj)
                return
            self._background.wait()
            with wrap_errors("loaded", place):
                files = self._comm.run_or_raise_all(lambda: pretrained.find(place))
            plan = partial(Restore.plan_weights, rename=rename, holds_adapter=bool(files and files.holds_adapter))
            self._load(place, strict, weights_only, verify, plan, obj, files)

    def resume(
        self, path: Any, state: MutableMapping[str, Any], strict: bool, weights_only: bool, verify: bool
    ) -> int | None:
        check_state(state)
        with self._comm.long_call("resume", Activity.LOADING):
            self._background.wait()
            directory = self._path_to_read(path)

            def load(place: StoragePath) -> None:
                self._load(place, strict, weights_only, verify, Restore.plan_state, state)

            for _ in range(_RESUME_TRIES):
                with contextlib.suppress(_FolderChangedError):
                    step = self._load_newest(directory, load)
                    self._history.note_load(directory, is_resume=True)
                    return step
            raise CheckpointError(
                f"Another job keeps saving to {directory}, faster than it can be read. Stop that job."
            )

    def _load_newest(self, directory: StoragePath, load: Callable[[StoragePath], Any]) -> int | None:
        def from_rank_zero(work: Callable[[], Any]) -> Any:
            with wrap_errors("read", directory):
                return self._from_rank_zero(work)

        def contents(name: str) -> Any:
            return numbered.listing(directory), reading.identity(directory / name)

        listing = from_rank_zero(lambda: numbered.listing(directory))
        damage = []
        for step, name in listing:
            identity = from_rank_zero(partial(reading.identity, directory / name))
            try:
                load(directory / name)
                return step
            except CheckpointError as error:
                if from_rank_zero(partial(contents, name)) != (listing, identity):
                    raise _FolderChangedError from None
                is_dangling = isinstance(error, CheckpointNotFoundError) and from_rank_zero(
                    (directory / name).is_dangling
                )
                if not (is_dangling or isinstance(error, DamagedCheckpointError)):
                    raise
                if not (is_dangling or isinstance(error, IncompleteCheckpointError)):
                    damage.append(str(error))
                if self._strategy.is_global_zero:
                    cause = f"{directory / name} is a link to nothing." if is_dangling else error
                    warn(f"Passing over the checkpoint of step {step}. {cause}")
        if damage:
            raise DamagedCheckpointError("\n  ".join([f"Every checkpoint in {directory} is damaged:", *damage]))
        from_rank_zero(lambda: numbered.check_is_new_run(directory, self._history.has_loaded_from(directory)))
        return None

    def _load(
        self,
        place: StoragePath,
        strict: bool,
        weights_only: bool,
        verify: bool,
        plan: Callable[..., Any],
        target: Any,
        files: pretrained.WeightFiles | None = None,
    ) -> Any:
        """Each stage ends on all ranks before the next begins, and only the last two change anything."""
        self._background.wait()
        on_all_ranks = self._comm.run_or_raise_all
        # With a memory-mapped file, a rank reads only the parts that it needs.
        mapped = self._strategy.shards_model or self._comm.size > 1 or files is not None
        check: Callable[[int, int], Any]
        if files is None:
            check = partial(reading.verify, place)
            read_file = partial(single_file.read, weights_only=weights_only, lazy=mapped)
            read = partial(reading.read, place, read_file, self._comm.rank, self._comm.size, weights_only)
        else:
            check, read = files.verify, partial(files.open, weights_only, verify)
        with wrap_errors("loaded", place):
            identity = _on_rank_zero(self._comm, lambda: reading.identity(place) if files is None else None)
            if verify:
                on_all_ranks(lambda: check(self._comm.rank, self._comm.size))
            saved = on_all_ranks(read)
            _on_rank_zero(self._comm, lambda: _check_not_replaced(place, identity))
            if isinstance(target, Mapping):
                saved = on_all_ranks(lambda: _with_keys_of(target, saved, place))
            layouts = SavedLayouts(saved, self._strategy, target)
            restore = Restore(Source(str(place), layouts, self._strategy, strict, mapped), self._engine, self._loaders)
            try:
                unused = on_all_ranks(lambda: plan(restore, target, saved))
                if strict and isinstance(target, Mapping):
                    omissions = Omissions.of(saved)
                    frozen.check_unchanged(str(place), target, omissions, restore.planned_tensors(), self._comm)
                on_all_ranks(restore.attempt)
            except BaseException:
                restore.undo()
                raise
            on_all_ranks(restore.apply)
        _forget_interrupted_steps(target)
        return unused

    def _set_up_optimizers(self) -> list[Optimizer]:
        return [record.optimizer for record in self._engine.registry.optimizers]

    def _from_rank_zero(self, work: Callable[[], Any]) -> Any:
        return self._comm.broadcast(_on_rank_zero(self._comm, work))

    def _path_to_read(self, path: Any) -> StoragePath:
        place, error = self._rank_zero_path(path)
        if error:
            raise error
        return place

    @contextlib.contextmanager
    def _path_to_write(self, path: Any) -> Iterator[StoragePath]:
        place, error = self._rank_zero_path(path)
        yield place
        if error:
            self._background.finish()
            raise error

    def _rank_zero_path(self, path: Any) -> tuple[StoragePath, MismatchError | None]:
        """The path that rank 0 gave, and an error if each rank means a file of its own.

        The ranks' paths may also differ by chance, for instance if they contain the current time.
        """
        place = self._comm.run_or_raise_all(lambda: StoragePath.of(path))
        paths = self._comm.all_gather_object(str(place))
        first, error = paths[0], None
        if len(paths) > 1 and _differ_by_rank_number(paths):
            error = MismatchError(
                f"Rank 0 gave the path {first} and rank 1 gave {paths[1]}, but a checkpoint is one for the whole job, "
                "and only rank 0's path is used. Give all ranks the same one. For a file of each rank's own, use "
                "torch.save and torch.load."
            )
        elif self._comm.rank == 0 and len(set(paths)) > 1:
            logger.info("the ranks gave different paths, and all use rank 0's, %s", first)
        return place if first == str(place) else StoragePath.of(first), error


def _differ_by_rank_number(paths: list[str]) -> bool:
    """Whether these are the paths of a pattern such as `f"state-{rank}.ckpt"`."""
    return any(
        all(path == f"{paths[0][: zero.start()]}{rank}{paths[0][zero.end() :]}" for rank, path in enumerate(paths))
        for zero in re.finditer(r"(?<!\d)0(?!\d)", paths[0])
    )


def _refused(place: StoragePath) -> StoragePath:
    return place.parent / f"{place.name}.{_REFUSED}"


def _with_keys_of(state: Any, saved: Any, place: StoragePath) -> Any:
    is_foreign = type(saved) is dict and KEY not in saved and reading.is_foreign_folder(place)
    return foreign_folder.with_number_keys(saved, state) if is_foreign else saved


def _on_rank_zero(comm: Communicator, work: Callable[[], Any]) -> Any:
    """Run `work` on rank 0 while the others wait. If it fails, all ranks raise."""
    return comm.run_or_raise_all(work if comm.rank == 0 else lambda: None)


def _forget_interrupted_steps(loaded: Any) -> None:
    """Once a load has succeeded on all ranks, their optimizers are at one step again, whatever came before."""
    for _, leaf in tree.leaves(loaded):
        if isinstance(leaf, Optimizer) and (record := find_record(leaf)):
            record.is_half_stepped, record.steps = False, 0


def _check_not_replaced(place: StoragePath, identity: Any) -> None:
    """The ranks open a checkpoint at different moments, and must not end up with parts of two."""
    if identity is not None and reading.identity(place) != identity:
        raise CheckpointError(f"Another job has saved to {place} while it was being read. Load it again.")


def _check_module(call: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{call} takes a torch.nn.Module as the model, but got a {type(model).__name__}.")


def _check_target(place: StoragePath, sharded: bool) -> None:
    """Raise if saving to `place` would destroy something that is not a checkpoint of this kind."""
    kind = place.kind()
    if place.name.endswith(".safetensors"):
        raise ConfigError(
            f"{place} would not be a safetensors file: save() writes torch's formats. Give another name, and then "
            f"run `fabric consolidate CHECKPOINT --output {place.name}`."
        )
    if kind not in (None, "directory" if sharded else "file"):
        there = {"file": "a file", "directory": "a folder"}.get(str(kind), "a device or a pipe")
        raise CheckpointError(
            f"{place} is {there}, but this strategy saves a {'folder' if sharded else 'single file'}. "
            "Give another path."
        )
    if sharded and manifest.NAME in place.names() and not manifest.holds_checkpoint(place):
        raise CheckpointError(f"{place} has a {manifest.NAME} that is not a checkpoint's. Give a folder of its own.")
