"""Comparing the first batches that the ranks read from a stream.

Set-up does not read a stream, which may not be ready then, or may give each sample only once. And the first pass cannot
use a collective, since one rank may peek or evaluate alone. So each rank leaves digests of its first batches in the
job's store, and compares them if all ranks have. The last rank to arrive always finds them all.
"""

import json
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import Store

from fabric._comm.communicator import Communicator
from fabric._data.reading.same_samples import Field, are_same_samples, fields
from fabric.errors import MismatchError

_WAIT_SECONDS = 3.0
"""How long the first pass waits for the other ranks, so that an error is raised on all of them."""
_LABELS_THAT_ARE_NO_COINCIDENCE = 4


class StreamCheck:
    """The check of one loader. Ranks pair their loaders by the order in which they set them up."""

    def __init__(
        self, store: Store, comm: Communicator, data_rank: int, name: str, is_split: bool, must_differ: bool
    ) -> None:
        """`is_split` says that all ranks must read the same batches, and `must_differ` that data ranks must not."""
        self._store: Any = store  # torch's type stubs lack `append`
        self._number = self._store.add(f"loaders/{comm.rank}", 1)
        self._rank, self._ranks, self._data_rank = comm.rank, comm.size, data_rank
        self._name, self._is_split, self._must_differ = name, is_split, must_differ
        self._posted: set[str] = set()
        self._has_passed = False

    def compare(self, place: tuple[int, ...], batches: Sequence[Any], are_batched: bool) -> None:
        """Called with the first batches of each pass. Ranks that read at the same `place` are compared."""
        if self._has_passed:
            return
        key = f"{self._number}/{place}"
        deadline = time.monotonic() + (0 if self._posted else _WAIT_SECONDS)
        if key not in self._posted:
            self._posted.add(key)
            own = [self._rank, self._data_rank, fields(batches, are_batched) if batches else []]
            self._store.append(f"{key}/digests", json.dumps(own) + "\n")
            self._store.add(f"{key}/count", 1)
        pause = 0.001
        while self._store.add(f"{key}/count", 0) < self._ranks:
            if time.monotonic() > deadline:
                return
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

        posts = sorted(map(json.loads, self._store.get(f"{key}/digests").splitlines()), key=lambda post: post[0])
        by_rank = [[Field(*field) for field in found] for _, _, found in posts]
        if self._is_split:
            self._check_same(by_rank)
        else:
            self._check_partners(by_rank, [data_rank for _, data_rank, _ in posts])
        if self._must_differ:
            self._check_different(by_rank)
        self._has_passed = True

    def _check_same(self, by_rank: list[list[Field]]) -> None:
        for rank, found in enumerate(by_rank):
            if not are_same_samples(by_rank[0], found, distinct_rows=2):
                raise MismatchError(
                    f"With split_stream=True every rank must read the same stream, but {self._name} gave rank {rank} "
                    "other batches than rank 0, so samples would be missed or repeated. Give its shuffle, and any "
                    "generator of its own, the same seed on all ranks. If it splits itself, leave split_stream out."
                )

    def _check_partners(self, by_rank: list[list[Field]], data_ranks: list[int]) -> None:
        for rank, found in enumerate(by_rank):
            partner = data_ranks.index(data_ranks[rank])
            if found != by_rank[partner]:
                raise MismatchError(
                    f"Ranks {partner} and {rank} are in one tensor or context group, and need the same batches, but "
                    f"{self._name} gave them different ones. Split and seed it by fabric.data_rank and "
                    "fabric.data_world_size, not by the global rank."
                )

    def _check_different(self, by_rank: list[list[Field]]) -> None:
        if all(_is_repeat(by_rank[0], found) for found in by_rank):
            raise MismatchError(
                f"{self._name} gave all ranks the same first batch, so each sample would count once for each rank. "
                "Set the loader up with split_stream=True to give each rank every N-th batch. If the ranks are meant "
                "to read the same data, or the stream does split itself, pass use_distributed_sampler=False."
            )


def _is_repeat(first: list[Field], second: list[Field]) -> bool:
    """Whether these are surely the same samples. Only floating-point fields may differ, by a random augmentation."""
    if not first or len(first) != len(second) or any(field.digest is None for field in first):
        return False
    differing = [ours for ours, theirs in zip(first, second, strict=True) if ours.digest != theirs.digest]
    only_augmented = all(field.is_floating_point for field in differing)
    return only_augmented and are_same_samples(first, second, _LABELS_THAT_ARE_NO_COINCIDENCE)
