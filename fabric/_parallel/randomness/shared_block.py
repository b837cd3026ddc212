"""Giving all ranks the same random numbers for a block, however they were seeded and whatever they have drawn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.data import get_worker_info

from fabric._comm.communicator import Communicator
from fabric._core.process import seeds
from fabric._core.process.private_random import PrivateRandom
from fabric._parallel.randomness.generators import Generators
from fabric.errors import UsageError


@contextmanager
def shared_block(
    comm: Communicator, generators: Generators, open_blocks: list[bool], on_exit: Callable[[], None]
) -> Iterator[None]:
    """The block of `Fabric.shared_rng`. Meanwhile, `open_blocks` ends with whether it had to seed the generators."""
    if comm.size == 1 or (open_blocks and generators.accelerator.ranks_are_threads):
        yield
        return
    try:
        with _same_numbers(comm, generators) as is_seeded:
            open_blocks.append(is_seeded)
            try:
                yield
            finally:
                open_blocks.pop()
    finally:
        on_exit()


@contextmanager
def _same_numbers(comm: Communicator, generators: Generators) -> Iterator[bool]:
    """All ranks enter this. It yields whether their generators differed, and so were seeded for the block.

    Afterwards those go on as before, but would give another block a new seed.
    """
    if get_worker_info() is not None:
        raise UsageError(
            "fabric.shared_rng() needs the other ranks, which a loader's worker cannot reach. Draw in the loop."
        )
    states = generators.get()
    with comm.call("shared_rng"):
        ranks = comm.all_gather_object((states.with_count(0).checksum(), seeds.checksums(), states.count))
    if not generators.accelerator.ranks_are_threads and all(theirs[:2] == ranks[0][:2] for theirs in ranks):
        yield False
        return
    seed = seeds.derive(ranks[0][0], ranks[0][2])  # from torch's states, all that activation checkpointing restores
    try:
        with PrivateRandom(seed):  # its lock also makes ranks that are threads take turns
            generators.seed_as_fork(seed)
            yield True
    finally:
        generators.set(states.with_count(states.count + 1))
