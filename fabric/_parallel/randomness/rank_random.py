"""Deciding when the data ranks draw their own random numbers, and when they draw the same.

Ranks that have one seed share one sequence, from which models and data splits are made. For each batch of a set-up
loader, and for a forward outside such a loop, torch's generators are forked by data rank (`generators.py`). Nothing
that a rank does in a fork changes the shared sequence, so only `compare_seeds` and `shared` need the other ranks.
"""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from fabric._core.process import seeds
from fabric._parallel.mesh import Mesh
from fabric._parallel.randomness.generators import Fork, Generators, States
from fabric.accelerators import Accelerator
from fabric.errors import UsageError

T = TypeVar("T")


@dataclass(eq=False)
class _Loop:
    """An iterator over a set-up loader that has begun, and is neither exhausted nor deleted."""

    loader: object
    batches: int = 0


class RankRandom:
    """The random numbers of one rank. With a single data rank, only `shared` changes anything."""

    def __init__(self, mesh: Mesh, accelerator: Accelerator) -> None:
        self._mesh, self._comm = mesh, mesh.comm
        self.generators = Generators(accelerator, mesh.comm.device)
        self.is_needed = mesh.data_world_size > 1
        self._loops: set[_Loop] = set()
        self._fork: Fork | None = None
        """The fork for the loops' present batch."""
        self._shared_blocks: list[bool] = []
        """For each open block of `shared`, whether the generators had to be seeded for it."""
        self._thread = threading.get_ident()
        """The thread that trains. One that reads batches ahead must not reseed in the middle of a forward."""
        self._seeded_apart: list[str] = []
        """The global generators that the program has made differ on all data ranks."""
        self._compared_seed: int | None = None
        """torch's seed when that was found."""

    # The program's seeds

    def initial_seed(self) -> int:
        """`torch.initial_seed()`, as it is outside a loop."""
        if self._fork is None or not self.generators.are_forked() or self.generators.accelerator.ranks_are_threads:
            return torch.initial_seed()
        return torch.Generator().set_state(self._fork.outer.host_state).initial_seed()

    def compare_seeds(self) -> None:
        """Find out whether the program has seeded the data ranks differently. All ranks call this, at set-up."""
        if self.is_needed:
            own = {**seeds.checksums(), "torch": self.initial_seed()}
            ranks = dict(self._comm.all_gather_object((self._mesh.data_rank, own))).values()
            self._seeded_apart = [name for name in own if len({theirs[name] for theirs in ranks}) == len(ranks)]
            self._compared_seed = own["torch"]

    def _left_alone(self) -> list[str]:
        """A seed that was set after the comparison may be the same on all ranks."""
        return self._seeded_apart if self.generators.host.initial_seed() == self._compared_seed else []

    def _should_fork(self) -> bool:
        return not (self._shared_blocks or "torch" in self._left_alone() or self.generators.accelerator.is_capturing())

    def separates_augmentations(self, holds_generators: bool) -> bool:
        """Whether a data set that is read in this process needs numbers of its own, to differ from other ranks'."""
        is_left_alone = not holds_generators and len(self._left_alone()) == len(seeds.GLOBAL_NAMES)
        has_other_threads = self.generators.accelerator.ranks_are_threads or threading.get_ident() != self._thread
        return not (is_left_alone or has_other_threads)

    # Loops

    def loop(self, batches: Iterator[T], loader: object) -> Iterator[T]:
        """`batches`, with this rank's own numbers from the first batch until the iterator is exhausted or deleted."""
        # A loop often calls `iter(loader)` in `except StopIteration`. NumPy's calls would then leave that exception in
        # the loader's generators, and its traceback would keep the loop's frame, and so this iterator, alive.
        if isinstance(handled := sys.exc_info()[1], StopIteration):
            handled.__traceback__ = None
        return self._forking(batches, _Loop(loader)) if self.is_needed else batches

    def _forking(self, batches: Iterator[T], loop: _Loop) -> Generator[T, None, None]:
        is_finalizing = sys.is_finalizing  # an iterator that is still held at exit is closed after modules are gone
        # A peek that is kept in a variable would otherwise never end.
        self._end_loops([other for other in self._loops if other.loader is loop.loader and other.batches == 1])
        try:
            self._next_batch(loop)
            for batch in batches:
                loop.batches += 1
                yield batch
                self._next_batch(loop)
        finally:
            if not is_finalizing():
                self._end_loops([loop])

    def _next_batch(self, loop: _Loop) -> None:
        """Each batch has a new fork, so a checkpoint needs only the shared states."""
        self._loops.add(loop)
        is_new = self._fork is not None and self.generators.get() == self._fork.first
        if not is_new and threading.get_ident() == self._thread:
            self._join()
            self._follow_loops()

    def _end_loops(self, loops: Iterable[_Loop]) -> None:
        self._loops.difference_update(loops)
        if threading.get_ident() == self._thread:
            self._follow_loops()

    def _follow_loops(self) -> None:
        """Fork if a loop is under way, and join if none is."""
        if self._loops:
            if self._fork is None and not self.generators.are_forked() and self._should_fork():
                self._fork = self.generators.fork(self._mesh.data_rank)
        elif self._fork is not None and not self._shared_blocks:
            if self.generators.are_forked():  # or else the program has set a seed since the last batch, which stays
                self._join()
            self._fork = None

    def _join(self) -> None:
        if self._fork is not None and not self._shared_blocks:
            self.generators.set(self._shared_states())
            self._fork = None

    def _shared_states(self) -> States:
        if self._fork is None:
            return self.generators.get()
        if self.generators.host.initial_seed() == self._fork.seed:
            return self.generators.after(self._fork)
        # The loop has set a seed or a state, perhaps on this rank alone. That decides only the rank's later forks.
        return self._fork.outer.with_count(seeds.derive(self.generators.get().checksum()))

    # The forward and the step

    def own(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, drawing this rank's own numbers also outside a loop."""
        return partial(self._call_in_fork, function) if self.is_needed else function

    def _call_in_fork(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if torch.compiler.is_compiling() or self.generators.are_forked() or not self._should_fork():
            return function(*args, **kwargs)
        fork = self.generators.fork(self._mesh.data_rank)
        try:
            return function(*args, **kwargs)
        finally:
            self.generators.join(fork)

    def for_step(self, step: Callable[..., T]) -> Callable[..., T]:
        """An optimizer's `step`, drawing the shared numbers also in a loop. Its closure draws this rank's own."""
        return partial(self._step, step) if self.is_needed else step

    def _step(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if torch.compiler.is_compiling() or not (self._loops or self._fork) or not self._should_fork():
            return step(*args, **kwargs)
        self._thread = threading.get_ident()
        if args and callable(args[0]):
            args = (self.own(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self.own(kwargs["closure"])
        shared, self._fork = self._shared_states(), None
        self.generators.set(shared)
        try:
            return step(*args, **kwargs)
        finally:
            after = self.generators.get()
            if after != shared and after.with_count(shared.count) != shared:
                # Ranks whose shards differ in size have drawn different amounts.
                self.generators.seed(seeds.derive(shared.with_count(0).checksum()))
            self._follow_loops()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """See `Fabric.shared_rng`."""
        if self._comm.size == 1 or (self._shared_blocks and self.generators.accelerator.ranks_are_threads):
            yield
            return
        from fabric._parallel.randomness.shared_block import same_numbers

        try:
            with same_numbers(self._comm, self.generators) as is_seeded:
                self._shared_blocks.append(is_seeded)
                try:
                    yield
                finally:
                    self._shared_blocks.pop()
        finally:
            self._follow_loops()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The states as they would be if the loop ended now. docs/checkpoint-format.md lists the keys."""
        if any(self._shared_blocks):
            raise UsageError("The random state cannot be saved inside fabric.shared_rng(). Save after the block.")
        accelerator, shared = self.generators.accelerator, self._shared_states()
        state = seeds.host_state() | {accelerator.name: shared.device_state}
        state["thread" if accelerator.ranks_are_threads else "torch"] = shared.host_state
        if self.is_needed:
            state["seeded_apart"] = self._seeded_apart if self.initial_seed() == self._compared_seed else []
        if self._mesh.data_world_size < self._comm.size:
            state["data_rank"] = self._mesh.data_rank
        return state

    def load_state_dicts(self, states: list[dict[str, Any]]) -> None:
        """Take this rank's of all ranks' saved states. On another number of ranks, derive a new seed from rank 0's."""
        from fabric._parallel.randomness.restore import restore

        self._fork = None
        self._seeded_apart = restore(states, self._mesh, self.generators)
        self._compared_seed = torch.initial_seed()
        self._follow_loops()
