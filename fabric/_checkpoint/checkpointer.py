"""Saving and loading across ranks: which rank writes, which checks, and how a failure on one is raised on all.

A save has four stages:

1. `capture` replaces each object by its state dict. `divergence` compares the replicas, and `layouts` records where
   each tensor is.
2. The ranks decide who writes what. For a folder, each takes its own shards (`folder.plan_writes`). What rank 0 writes,
   which for a single file is everything, is gathered to its CPU (`gathering`).
3. A background save copies that content (`background`), and leaves the last stage to a thread.
4. `single_file` or `folder` writes it under new names, and commits it with one rename.

A load verifies the checksums, opens the checkpoint (`reading`), and hands its tree to `restore`.
"""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import folder, frozen, manifest, numbered, plain_data, pretrained, reading, single_file
from fabric._checkpoint.background import Background
from fabric._checkpoint.capture import Capture, Filter, check_state, without_compile_prefix
from fabric._checkpoint.divergence import diverged_tensors
from fabric._checkpoint.export_folder import parse_size
from fabric._checkpoint.exporting import Exporter, check_dtype
from fabric._checkpoint.gathering import gather_copies, gather_to_rank_zero
from fabric._checkpoint.key_matching import Rename
from fabric._checkpoint.layouts import SavedLayouts, with_layouts
from fabric._checkpoint.omissions import Omissions
from fabric._checkpoint.pickle_warnings import warn_of_pickles
from fabric._checkpoint.restore import Restore
from fabric._checkpoint.staging import Source
from fabric._checkpoint.storage import StoragePath, wrap_errors
from fabric._comm.communicator import Communicator
from fabric._core import tree
from fabric._core.callsite import warn
from fabric._core.config import whole_number
from fabric._core.timeline import Activity
from fabric._data.setup import LoaderSetup
from fabric._parallel.optim import parameters_of
from fabric._step.engine import GradientEngine
from fabric._step.module import original
from fabric._step.optimizer import find_record
from fabric.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    DamagedCheckpointError,
    IncompleteCheckpointError,
)

_RESUME_TRIES = 10


class _FolderChangedError(Exception):
    """Another job has saved while `resume` was reading, so a checkpoint that seems damaged may only be outdated."""


class Checkpointer:
    """See the methods of the same names on `Fabric`."""

    def __init__(self, engine: GradientEngine, loaders: LoaderSetup) -> None:
        self._engine, self._strategy = engine, engine.strategy
        self._loaders = loaders
        self._comm = engine.strategy.comm
        self._background = Background(engine.strategy.accelerator.pins_memory)

    def save(self, path: Any, state: Mapping[str, Any], filter: Filter | None, blocking: bool) -> Future[None] | None:
        check_state(state, filter)
        with self._comm.long_call("save"):
            self._background.finish()
            place = self._rank_zero_path(path)
            with wrap_errors("saved", place):
                return self._save(place, state, filter, blocking, after_commit=lambda: None, record_omissions=False)

    def checkpoint(
        self, path: Any, state: Mapping[str, Any], step: int, keep: int | None, filter: Filter | None, blocking: bool
    ) -> Future[None] | None:
        step = whole_number("step", step, least=0)
        if keep is not None:
            keep = whole_number("keep", keep)
        check_state(state, filter)

        def prune() -> None:
            with wrap_errors("cleared of old checkpoints", directory):
                numbered.prune(place, step, keep, replaced)

        with self._comm.long_call("checkpoint"):
            self._background.finish()
            self._comm.checked_all_gather(step, describe=lambda: [f"step={step}"])
            directory = self._rank_zero_path(path)
            place = numbered.path_for(directory, step, self._strategy.sharded_checkpoints)
            with wrap_errors("saved", place):
                replaced = _on_rank_zero(self._comm, lambda: numbered.prepare(directory, step))
                return self._save(place, state, filter, blocking, after_commit=prune, record_omissions=True)

    def _save(
        self,
        place: StoragePath,
        state: Mapping[str, Any],
        filter: Filter | None,
        blocking: bool,
        after_commit: Callable[[], None],
        record_omissions: bool,
    ) -> Future[None] | None:
        strategy, sharded = self._strategy, self._strategy.sharded_checkpoints
        # A NaN gradient norm that has not been reported yet must stop the save, or it would replace a good checkpoint.
        self._comm.run_or_raise_all(lambda: self._engine.late_checks.check(wait=True))
        _on_rank_zero(self._comm, lambda: _check_target(place, sharded))

        capture = Capture(self._engine, self._loaders)
        saved = with_layouts(capture.run(state, filter), strategy.root_device)
        self._warn_if_diverged(capture.parameters)
        if record_omissions:
            if filter:
                capture.omissions.checksums = frozen.checksums(state, capture.omissions, self._comm)
            saved = capture.omissions.attach_to(saved)
            _on_rank_zero(self._comm, lambda: _warn_if_trained(capture.omissions, state))

        plan = None
        if sharded:
            plan, saved = folder.plan_writes(saved, self._comm, strategy.local_shards)
        values = gather_to_rank_zero(saved, strategy.is_global_zero, background=not blocking)
        _on_rank_zero(self._comm, lambda: warn_of_pickles(values))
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

    def _warn_if_diverged(self, parameters: dict[str, Tensor]) -> None:
        """Compare the replicas of what was set up. Nothing keeps any other module equal, so it may differ by design."""
        set_up = {parameter for grad_sync in self._engine.registry.grad_syncs for parameter in grad_sync.parameters}
        names = diverged_tensors({name: p for name, p in parameters.items() if p in set_up}, self._strategy)
        if names and self._strategy.is_global_zero:
            shown = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            warn(
                f"The replicas of {len(names)} parameter(s) have diverged, and differ between ranks: {shown}. The "
                "checkpoint holds the lowest rank's values. Look for code that changes weights or gradients on some "
                "ranks only, or for a faulty device. fabric.diverged_parameters(model) checks this at any step."
            )

    def save_pretrained(self, path: Any, model: nn.Module, dtype: torch.dtype | None, max_shard_size: Any) -> None:
        _check_module("save_pretrained(folder, model)", model)
        check_dtype(dtype)
        exporter = Exporter(self._comm, dtype, parse_size(max_shard_size))
        with self._comm.long_call("save_pretrained"):
            place = self._rank_zero_path(path)
            weights = self._weights(model)
            with wrap_errors("saved", place):
                exporter.run(place, model, weights)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        _check_module("full_state_dict(model)", model)
        with self._comm.long_call("full_state_dict"):
            weights = gather_copies(self._weights(model), self._strategy.is_global_zero)
        return {} if weights is None else weights

    def _weights(self, model: nn.Module) -> dict[str, Any]:
        """The state dict that a checkpoint would hold of a model, after the same checks. Its tensors are still live."""
        self._comm.run_or_raise_all(lambda: self._engine.late_checks.check(wait=True))
        capture = Capture(self._engine, self._loaders)
        weights = capture.run({"model": model}, None)["model"]
        self._warn_if_diverged(capture.parameters)
        return weights

    def load(
        self, path: Any, state: MutableMapping[str, Any] | None, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        state = {} if state is None else state
        check_state(state)
        with self._comm.long_call("load", Activity.LOADING):
            return self._load(self._rank_zero_path(path), strict, weights_only, verify, Restore.plan_state, state)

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
            place = self._rank_zero_path(path)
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
            directory = self._rank_zero_path(path)

            def load(place: StoragePath) -> None:
                self._load(place, strict, weights_only, verify, Restore.plan_state, state)

            for _ in range(_RESUME_TRIES):
                with contextlib.suppress(_FolderChangedError):
                    return self._load_newest(directory, load)
            raise CheckpointError(
                f"Another job keeps saving to {directory}, faster than it can be read. Stop that job."
            )

    def _load_newest(self, directory: StoragePath, load: Callable[[StoragePath], Any]) -> int | None:
        def from_rank_zero(work: Callable[[], Any]) -> Any:
            with wrap_errors("read", directory):
                return self._comm.broadcast(_on_rank_zero(self._comm, work))

        def contents(name: str) -> Any:
            return numbered.listing(directory), reading.identity(directory / name)

        listing = from_rank_zero(lambda: numbered.listing(directory))
        if not listing:
            from_rank_zero(lambda: numbered.warn_of_nothing_to_resume(directory))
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
            layouts = SavedLayouts(saved, self._strategy, target)
            restore = Restore(Source(str(place), layouts, self._strategy, strict, mapped), self._engine, self._loaders)
            unused = on_all_ranks(lambda: plan(restore, target, saved))
            try:
                on_all_ranks(restore.attempt)
            except BaseException:
                restore.undo()
                raise
            on_all_ranks(restore.apply)
            if isinstance(target, Mapping):
                frozen.warn_if_changed(str(place), target, Omissions.of(saved), self._comm)
        _forget_interrupted_steps(target)
        return unused

    def _rank_zero_path(self, path: Any) -> StoragePath:
        """The path that rank 0 gave. The ranks' paths can differ, for instance if they contain the current time."""
        place = self._comm.run_or_raise_all(lambda: StoragePath.of(path))
        first, *others = self._comm.all_gather_object(str(place))
        if self._comm.rank == 0 and (other := next((text for text in others if text != first), None)):
            warn(f"Rank 0 gave the path {first}, and another rank {other}. Rank 0's is used. Give the same on all.")
        return place if first == str(place) else StoragePath.of(first)


def _on_rank_zero(comm: Communicator, work: Callable[[], Any]) -> Any:
    """Run `work` on rank 0 while the others wait. If it fails, all ranks raise."""
    return comm.run_or_raise_all(work if comm.rank == 0 else lambda: None)


def _forget_interrupted_steps(loaded: Any) -> None:
    """Once a load has succeeded on all ranks, their optimizers are at one step again, whatever came before."""
    for _, leaf in tree.leaves(loaded):
        if isinstance(leaf, Optimizer) and (record := find_record(leaf)):
            record.is_half_stepped, record.steps = False, 0


def _warn_if_trained(omissions: Omissions, state: Mapping[str, Any]) -> None:
    """A resume accepts what the filter has left out, so this is the moment to say that it could not be exact."""
    if not omissions.names:
        return
    optimizers = [leaf for leaf in plain_data.leaves(state) if isinstance(leaf, Optimizer)]
    trained = {p for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad}
    for key in omissions.names:
        if not isinstance(state[key], nn.Module):
            continue
        omitted, parameters = omissions.inside((key,)), original(state[key]).named_parameters(remove_duplicate=False)
        by_name = {without_compile_prefix(name): parameter for name, parameter in parameters}
        lost = trained - {parameter for name, parameter in by_name.items() if name not in omitted}
        if names := [name for name, parameter in by_name.items() if parameter in lost]:
            warn(
                f"The filter leaves {len(names)} trained parameter(s) out of state[{key!r}], such as {names[0]!r}, so "
                "a resume will lose their training. `lambda name, value: value.requires_grad` keeps all that train."
            )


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
