"""Saving and loading across ranks. `save_at` and `load_from` show the stages of each, in order.

All ranks make each call, and a failure on one is raised on all. A save that has to be refused is first written where it
harms no good checkpoint. What only some saves need, and all of loading, is imported on first use.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint.format import single_file_writer, tensors
from fabric._checkpoint.rank_zero import from_rank_zero, on_rank_zero, rank_zero_path
from fabric._checkpoint.save.agreement import disagreement, other_values_differ
from fabric._checkpoint.save.gathering import gather_to_rank_zero
from fabric._checkpoint.state import records
from fabric._checkpoint.state.capture import Capture, Filter, check_state
from fabric._comm.communicator import Communicator
from fabric._core.process.timeline import Activity
from fabric._data.setup import LoaderSetup
from fabric._step.engine import GradientEngine
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointError, ConfigError, MismatchError, UsageError

if TYPE_CHECKING:
    from fabric._checkpoint.save.background import Background

REFUSED = "refused"


class Checkpointer:
    """`Fabric` documents `save` and `load`. Numbered checkpoints and exports build on the other methods."""

    def __init__(self, engine: GradientEngine, loaders: LoaderSetup) -> None:
        self.engine, self.strategy, self.comm = engine, engine.strategy, engine.strategy.comm
        self.loaded_folders: list[StoragePath] = []
        """The folders of the checkpoints that `load` has loaded into a state."""
        self._loaders = loaders
        self._background: Background | None = None

    def save(self, path: Any, state: Mapping[str, Any], filter: Filter | None, blocking: bool) -> Future[None] | None:
        check_state(state)
        with self.comm.long_call("save"):
            self.finish_background()
            with self.path_to_write(path) as place, wrap_errors("saved", place):
                return self.save_at(place, state, filter, blocking, spares_old=True)

    def save_at(
        self,
        place: StoragePath,
        state: Mapping[str, Any],
        filter: Filter | None,
        blocking: bool,
        after_commit: Callable[[], None] = lambda: None,
        spares_old: bool = False,
    ) -> Future[None] | None:
        """Capture the state, compare the ranks, and write. Unless it is refused, rank 0 then calls `after_commit`.

        With `spares_old`, weights that have become NaN are refused if they would replace a checkpoint.
        """
        exists = from_rank_zero(self.comm, lambda: _check_target(place, self.strategy.sharded_checkpoints))
        capture = Capture(self.engine, self._loaders)
        saved = capture.run(state)
        mismatch = disagreement(self.engine, capture)
        refusal: Exception | None = MismatchError(mismatch) if mismatch else None
        if exists and spares_old and not refusal:
            from fabric._checkpoint.save.finite import refusal_to_replace

            refusal = refusal_to_replace(place, state, saved, self.engine)
        omitted: dict[str, Any] = {}
        lost_training = None
        if filter is not None:
            from fabric._checkpoint.save.filtering import apply_filter

            saved, omitted, lost_training = apply_filter(saved, state, filter, self.set_up_optimizers(), self.comm)
        layouts = records.layouts(saved, self.strategy.root_device)
        by_rank = []
        if other_values_differ(saved, capture.job_paths, self.comm):
            from fabric._checkpoint.save import rank_values

            by_rank = rank_values.gather(saved, capture.job_paths, layouts, self.comm)
        saved = records.attach(saved, layouts, records.parameter_names(state), omitted, by_rank)

        if refusal:
            self._write(refused(place), saved)
            raise type(refusal)(
                f"{refusal}\nThe earlier checkpoints are untouched. This state, with the lowest rank's values, is in "
                f"{refused(place)}, which fabric.load() reads."
            )
        if lost_training:
            self._write(place, saved)
            raise UsageError(f"{lost_training} {place} has been saved without the filter, and can be resumed.")
        return self._write(place, saved, blocking, after_commit)

    def _write(
        self,
        place: StoragePath,
        saved: dict[str, Any],
        blocking: bool = True,
        after_commit: Callable[[], None] = lambda: None,
    ) -> Future[None] | None:
        """For a folder, each rank writes its own shards. Rank 0 writes the rest, which for a file is everything."""
        strategy = self.strategy
        plan = None
        if strategy.sharded_checkpoints:
            from fabric._checkpoint.sharded import folder

            plan, saved = folder.plan_writes(saved, self.comm, strategy.local_shards)
        values = gather_to_rank_zero(saved, strategy.is_global_zero, background=not blocking)

        def write(comm: Communicator) -> None:
            with wrap_errors("saved", place):
                if plan is None:
                    on_rank_zero(comm, lambda: single_file_writer.write(place, values))
                else:
                    folder.write(place, plan, values, comm)
                on_rank_zero(comm, after_commit)

        if blocking:
            write(self.comm)
            return None
        from fabric._checkpoint.save.background import Background
        from fabric._comm.background import for_background

        background = self._background = self._background or Background(strategy)
        plan, values = self.comm.run_or_raise_all(lambda: background.snapshot((plan, values)))
        return background.start(for_background(self.comm, write))

    def load(
        self, path: Any, state: MutableMapping[str, Any] | None, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        state = {} if state is None else state
        check_state(state)
        with self.comm.long_call("load", Activity.LOADING):
            place = self.path_to_read(path)
            unused = self.load_from(place, state, strict, weights_only, verify)
            if state:
                self.loaded_folders.append(place.parent)
            return unused

    def load_from(
        self, place: StoragePath, state: Mapping[str, Any] | Optimizer, strict: bool, weights_only: bool, verify: bool
    ) -> dict[str, Any]:
        """Open a checkpoint, and restore a state, or an optimizer from a bare state dict. Returns the rest."""
        from fabric._checkpoint.load import reading, restore, staging
        from fabric._core.process import progress_bar

        self.wait_for_background()
        # From a memory-mapped file, a rank reads only what it needs, and weights go straight into their tensors. An
        # optimizer's state needs memory of its own, so one process gains little there, and would hold the pages too.
        only_weights = place.local and bool(state) and not tensors.instances_of(Optimizer, state)
        mapped = self.strategy.shards_model or self.comm.size > 1 or only_weights
        with wrap_errors("loaded", place), progress_bar.showing(self.comm.rank):
            saved = reading.open_checkpoint(place, self.comm, weights_only, verify, mapped, keys_like=state)
            source = staging.Source(str(place), saved, state, self.strategy, strict, mapped)
            return restore.restore(source, state, self.engine, self._loaders)

    def weights(self, model: nn.Module) -> tuple[dict[str, Any], str | None]:
        """The state dict that a checkpoint would hold of a model, still live, and what the ranks disagree in."""
        capture = Capture(self.engine, self._loaders, with_metrics=False)
        return capture.run({"model": model})["model"], disagreement(self.engine, capture)

    def set_up_optimizers(self) -> list[Optimizer]:
        """All optimizers that were set up, whether or not they are being saved."""
        return [record.optimizer for record in self.engine.registry.optimizers]

    def wait_for_background(self) -> None:
        """Wait for the background save under way, and leave its failure to `finish_background`."""
        if self._background:
            self._background.wait()

    def finish_background(self) -> None:
        """Wait for the background save under way, and raise its failure."""
        if self._background:
            self._background.finish()

    def path_to_read(self, path: Any) -> StoragePath:
        """The path that rank 0 gave. Raises if each rank means a file of its own."""
        place, error = rank_zero_path(self.comm, path)
        if error:
            raise error
        return place

    @contextlib.contextmanager
    def path_to_write(self, path: Any) -> Iterator[StoragePath]:
        """Like `path_to_read`, but the error comes once the state has been written."""
        place, error = rank_zero_path(self.comm, path)
        yield place
        if error:
            self.finish_background()
            raise error


def refused(place: StoragePath) -> StoragePath:
    """Where a save to `place` goes if it is refused."""
    return place.parent / f"{place.name}.{REFUSED}"


def check_module(call: str, model: Any) -> None:
    """Raise unless the model that was given to `call` is a module."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{call} takes a torch.nn.Module as the model, but got a {type(model).__name__}.")


def _check_target(place: StoragePath, sharded: bool) -> bool:
    """Whether anything is at `place`. Raises if it is not a checkpoint of this kind, which a save may replace."""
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
    return kind is not None
