"""Forking torch's default generators, the CPU's and the device's, and joining them again.

A fork seeds both from their present state and an index, such as the rank. Joining puts the old state back, so what is
drawn afterwards does not depend on what any rank drew in the fork, or on whether it forked at all.

The next fork must still give new numbers. So a count of the forks is kept *in* the CPU generator's state, in bits that
none of its numbers depend on. A fork is then a function of that state alone, and `torch.manual_seed`, a checkpoint and
the recomputation of activation checkpointing all repeat it, without knowing of it.
"""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric._core.process.seeds import derive
from fabric._core.tensors import torch_private
from fabric.accelerators import Accelerator

# `Generator.get_state()` holds a Mersenne Twister, whose words begin at byte 24. The first word is output as soon as it
# is made, and only its highest bit goes into later words. Its three low bytes hold the count.
_COUNT = slice(24, 27)
_FORK_TAG = 0xFAB5
"""The highest 16 bits of a fork's seed."""


@dataclass(slots=True)
class States:
    """The states of both generators: as bytes to compare, and in the forms from which they are restored."""

    host: bytes
    device: bytes
    host_state: Tensor = field(compare=False)
    device_state: Any = field(compare=False)

    @property
    def count(self) -> int:
        """Changes with each fork that has drawn. Its first value is arbitrary."""
        return int.from_bytes(self.host[_COUNT], "little")

    def with_count(self, count: int) -> "States":
        """States that give the same numbers, but other forks."""
        host = self.host[: _COUNT.start] + (count % 2**24).to_bytes(3, "little") + self.host[_COUNT.stop :]
        return States(host, self.device, torch.frombuffer(bytearray(host), dtype=torch.uint8), self.device_state)

    def checksum(self) -> tuple[int, int]:
        """A short value that differs for other states."""
        return zlib.crc32(self.host), zlib.crc32(self.device)


class Fork(NamedTuple):
    """The states from just before a fork, and from just after it, and the seed that it has set."""

    outer: States
    first: States
    seed: int


class Generators:
    """This rank's two generators. Their states are on the host, so nothing here waits for the device."""

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self.accelerator, self._device = accelerator, device
        # Ranks that are threads draw different numbers from the CPU's generator already, and must not swap its state.
        self._stand_in = torch.Generator() if accelerator.ranks_are_threads else None
        self._latest: dict[int, Fork] = {}
        """By index. A program that draws nothing makes the same fork in every step, so it is only restored."""

    @property
    def host(self) -> torch.Generator:
        """The CPU's generator. It is looked up each time, so that the hooks of a copied model use it too."""
        return self._stand_in or torch.default_generator

    def get(self) -> States:
        """The present states."""
        host, device = self.host.get_state(), self.accelerator.random_state(self._device)
        return States(_as_bytes(host), _as_bytes(device), host, device)

    def set(self, states: States) -> None:
        """Restore what `get` returned."""
        self.host.set_state(states.host_state)
        self.accelerator.set_random_state(self._device, states.device_state)

    def seed(self, seed: int) -> None:
        """Seed both generators."""
        self.host.manual_seed(seed)
        self.accelerator.seed(self._device, seed)

    def seed_as_fork(self, *parts: Any) -> None:
        """Seed both generators from `parts`, so that `are_forked` is true."""
        self.seed(_FORK_TAG << 48 | derive(*parts) % 2**48)

    def are_forked(self) -> bool:
        """True in a fork, unless the program has seeded the generators since."""
        return self.host.initial_seed() >> 48 == _FORK_TAG

    def fork(self, index: int) -> Fork:
        """Go over to numbers that differ for each index."""
        outer, fork = self.get(), self._latest.get(index)
        if fork is not None and fork.outer == outer:
            self.set(fork.first)
        else:
            self.seed_as_fork(outer.checksum(), index)
            fork = self._latest[index] = Fork(outer, self.get(), self.host.initial_seed())
        return fork

    def after(self, fork: Fork) -> States:
        """The states that joining would restore. A fork that has drawn nothing leaves no trace."""
        return fork.outer if self.get() == fork.first else fork.outer.with_count(fork.outer.count + 1)

    def join(self, fork: Fork) -> None:
        """Go back to the numbers from before the fork."""
        self.set(self.after(fork))


def _as_bytes(state: Any) -> bytes:
    if not isinstance(state, Tensor):
        return repr(state).encode()
    with torch_private.outside_torch_func():
        return state.numpy().tobytes()
