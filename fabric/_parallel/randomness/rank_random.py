"""Deciding when the data ranks draw their own random numbers, and when they draw the same.

Ranks that have one seed share one sequence, from which models and data splits are made. For each batch of a set-up
loader, and for a forward outside such a loop, torch's generators are forked by data rank (`generators.py`). Nothing
that a rank does in a fork changes the shared sequence, so only `compare_seeds` and `shared` need the other ranks.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch

from fabric._core.process import seeds
from fabric._parallel.mesh import Mesh
from fabric._parallel.randomness.generators import Fork, Generators, States
from fabric.accelerators import Accelerator
from fabric.errors import UsageError

T = TypeVar("T")


class RankRandom:
    """The random numbers of one rank. With a single data rank, only `shared` changes anything."""

    def __init__(self, mesh: Mesh, accelerator: Accelerator) -> None:
        self._mesh, self._comm = mesh, mesh.comm
        self.generators = Generators(accelerator, mesh.comm.device)
        self.is_needed = mesh.data_world_size > 1
        self._loops: dict[object, object] = {}
        """The open passes over set-up loaders. One that is at its first batch maps to its loader, others to None."""
        self._fork: Fork | None = None
        """The fork for the loops' present batch."""
        self._shared_blocks: list[bool] = []
        """For each open block of `shared`, whether the generators had to be seeded for it."""
        self.thread = threading.get_ident()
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

    def left_alone(self) -> list[str]:
        """The generators that differ by rank already. A seed that was set after the comparison may not."""
        return self._seeded_apart if self.generators.host.initial_seed() == self._compared_seed else []

    def _should_fork(self) -> bool:
        return not (self._shared_blocks or "torch" in self.left_alone() or self.generators.accelerator.is_capturing())

    # Loops

    def next_batch(self, loop: object, first_of: object = None) -> None:
        """Fork anew for a pass's next batch, so that a checkpoint needs only the shared states.

        For its first batch, `first_of` is its loader. That ends any peek at it, which a variable may hold for ever.
        """
        if not self.is_needed:
            return
        for peek in [other for other, loader in self._loops.items() if first_of is not None and loader is first_of]:
            self.end_loop(peek)
        self._loops[loop] = first_of
        is_new = self._fork is not None and self.generators.get() == self._fork.first
        if not is_new and threading.get_ident() == self.thread:
            if self._fork is not None and not self._shared_blocks:
                self.generators.set(self._shared_states())
                self._fork = None
            self._follow_loops()

    def end_loop(self, loop: object) -> None:
        """Note that a pass is exhausted, or that its iterator is deleted."""
        self._loops.pop(loop, None)
        if threading.get_ident() == self.thread:
            self._follow_loops()

    def _follow_loops(self) -> None:
        """Fork if a loop is under way, and join if none is."""
        if self._loops:
            if self._fork is None and not self.generators.are_forked() and self._should_fork():
                self._fork = self.generators.fork(self._mesh.data_rank)
        elif self._fork is not None and not self._shared_blocks:
            if self.generators.are_forked():  # or else the program has set a seed since the last batch, which stays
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
        self.thread = threading.get_ident()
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

    def shared(self) -> AbstractContextManager[None]:
        """See `Fabric.shared_rng`."""
        from fabric._parallel.randomness.shared_block import shared_block

        return shared_block(self._comm, self.generators, self._shared_blocks, on_exit=self._follow_loops)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The states as they would be if the loop ended now. docs/contributing/checkpoint-format.md lists the keys."""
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
