"""Saving the values that differ by rank, such as a metric's sums, a generator or a hidden state.

A checkpoint's tree holds rank 0's values. The ranks compare digests of theirs, and send rank 0 only those that differ.
The record lists them for each rank, by their paths in the tree. `load/own_values.py` puts them back.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Collection
from typing import Any

from fabric._checkpoint.format import tensors
from fabric._checkpoint.save.divergence import checksums
from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, tree


def gather(
    saved: dict[str, Any], job_paths: Collection[tree.Path], layouts: dict[str, Any], comm: Communicator
) -> list[dict[tree.Path, Any]]:
    """On rank 0, each rank's own values, or an empty list if no rank has any. All ranks call this.

    The entries at `job_paths`, and DTensors, are one for the whole job, and are not compared. `layouts` gains those of
    the tensors that only other ranks have.
    """
    values = comm.run_or_raise_all(lambda: _Values(saved, job_paths))
    rank_zeros, *others = comm.distinct_objects(values.digests)
    if not others:
        return []
    differing = [path for path, digest in values.digests.items() if rank_zeros.get(path) != digest]
    inside = set(differing)
    outermost = [path for path in differing if inside.isdisjoint(_parents(path))]
    own = {path: (values.digest(path), values.nodes[path]) for path in outermost}
    own_tensors = {repr(at) for path in own for at in tensors.by_path(values.nodes[path], path)}

    by_rank: list[dict[tree.Path, Any]] = []
    by_digest: dict[bytes, Any] = {}  # a file holds an object once, however many ranks refer to it
    for theirs, their_layouts in comm.gather_object((own, {at: layouts[at] for at in own_tensors & layouts.keys()})):
        layouts.update({at: layout for at, layout in their_layouts.items() if at not in layouts})
        by_rank.append(
            {
                path: by_digest.setdefault(repr(path).encode() + digest, value)
                for path, (digest, value) in theirs.items()
                if not (path in values.nodes and values.equals(path, value))
            }
        )
    return by_rank if any(by_rank) else []


class _Values:
    """This rank's values, as they are compared: a container of tensors entry by entry, and anything else as a whole."""

    def __init__(self, saved: dict[str, Any], job_paths: Collection[tree.Path]) -> None:
        found = tensors.by_path(saved)
        self._job_paths = {*job_paths, *(path for path, tensor in found.items() if shards.is_sharded(tensor))}
        own = {path: t for path, t in found.items() if self._job_paths.isdisjoint((path, *_parents(path)))}
        self._checksums = checksums(own)
        self._hold_tensors = {parent for path in own for parent in _parents(path)}
        self._hold_job_paths = {(), *(parent for path in self._job_paths for parent in _parents(path))}
        self.nodes: dict[tree.Path, Any] = {}
        self.digests: dict[tree.Path, bytes] = {}
        """Of a container that is compared entry by entry, the digest covers only the keys."""
        self._add(saved, ())

    def _add(self, node: Any, path: tree.Path) -> None:
        if path in self._job_paths:
            return
        items = tree.children(node) if path in self._hold_tensors or path in self._hold_job_paths else None
        if path not in self._hold_job_paths:
            self.nodes[path] = node
            if items is None or not all(isinstance(key, str | int) for key, _ in items):
                self.digests[path] = self.digest(path)
                return
            self.digests[path] = _digest(sorted(repr(key) for key, _ in items))
        for key, value in items or ():
            self._add(value, (*path, key))

    def digest(self, path: tree.Path) -> bytes:
        """That of all that lies at `path`."""
        return _digest(tensors.map_with_paths(lambda at, _: self._checksums.get(at), self.nodes[path], path))

    def equals(self, path: tree.Path, value: Any) -> bool:
        """Whether another rank's value equals this one's after all, as sets may whose pickles differ."""
        own = self.nodes[path]
        if type(own) is type(value) and not tensors.by_path([own, value]):
            with contextlib.suppress(Exception):  # an array, for one, has no truth value
                return bool(own == value)
        return False


def _parents(path: tree.Path) -> list[tree.Path]:
    return [path[:length] for length in range(len(path))]


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(pickle.dumps(value), digest_size=8).digest()
