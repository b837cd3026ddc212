"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format, committed by a manifest.

Each rank writes its shards to one file, and tells rank 0 where they are. Rank 0 then writes the tree, with a reference
in place of each tensor, and the index of all shards (`shard_index.py`), and commits them (`commit_protocol.py`).

torch's own writer and reader are not used: the writer makes no checksums and cannot replace a checkpoint safely, and
the reader unpickles without limit.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fabric._checkpoint.format.lazy_tensor import LazyTensor
from fabric._checkpoint.format.nesting import SCALARS, check_nesting
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.rank_zero import from_rank_zero, on_rank_zero
from fabric._checkpoint.sharded import commit_protocol, manifest, saved_shards, shard_index, shard_owners
from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, tree
from fabric._storage import pointers
from fabric._storage.checksums import Writer
from fabric._storage.paths import StoragePath, damaged, not_replaced
from fabric.errors import CheckpointError, DamagedCheckpointError

_REFERENCE = "__tensor__"
_LocalShards = Callable[[Tensor], list[tuple[shards.ShardBounds, Tensor]] | None]


@dataclass
class WritePlan:
    """What one rank is to write."""

    save_id: str
    """The part of their names that this save's files have in common."""
    own_shards: list[tuple[str, shards.ShardBounds, Tensor]] = field(default_factory=list)
    """Each with the name of its tensor."""
    tensors: dict[str, shard_index.TensorInfo] = field(default_factory=dict)
    """All tensors of the checkpoint, by name."""


class _RankFile(NamedTuple):
    """What one rank has written."""

    name: str
    sums: dict[str, int]
    shards: list[tuple[str, shard_index.ShardLocation]]
    """Each with the name of its tensor."""


def plan_writes(saved: dict[str, Any], comm: Communicator, local_shards: _LocalShards) -> tuple[WritePlan, Any]:
    """This rank's plan, and the tree with a reference in place of each tensor that the plans cover.

    `local_shards(tensor)` lists this rank's shards, or is None for an unsharded tensor, which rank 0 writes. A shard
    that several ranks hold is written by one of them.
    """
    plan = WritePlan(comm.broadcast(secrets.token_hex(4)))
    held: list[shard_owners.HeldShard] = []
    first_names: dict[int, str] = {}
    local_shards = functools.cache(local_shards)

    def to_reference(path: tree.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or path[:2] == (KEY, "ranks"):
            return leaf
        own = local_shards(leaf)
        is_dense = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided and not leaf.is_quantized
        if own is None and not is_dense:
            return leaf
        name = ".".join(map(str, path))
        while name in plan.tensors:
            name += "_"
        stored_as = first_names.setdefault(id(leaf), name)
        plan.tensors[name] = shard_index.TensorInfo(leaf.shape, leaf.dtype, tuple(map(str, path)), stored_as)
        if name == stored_as and own is not None:
            held.extend(shard_owners.HeldShard(name, bounds, values, leaf) for bounds, values in own)
        elif name == stored_as and comm.rank == 0:
            plan.own_shards.append((name, shards.shard_bounds(leaf), leaf.detach()))
        return {_REFERENCE: stored_as}

    with_references = tree.map_leaves(to_reference, saved)
    chosen = shard_owners.choose(held, comm)
    plan.own_shards += [shard[:3] for shard, writer in zip(held, chosen, strict=True) if writer == comm.rank]
    return plan, with_references


def write(folder: StoragePath, plan: WritePlan, values: Any, comm: Communicator) -> None:
    """Write this rank's shards and, on rank 0, the tree `values`, and commit the checkpoint. All ranks call this."""

    def commit() -> None:
        with stack:  # so that a failure has been cleared up by the time that the other ranks raise it
            _commit(folder, plan, values, rank_files, like)

    is_free, old_name = from_rank_zero(comm, lambda: _prepare(folder, values))
    if not is_free:
        instead = folder.parent / f"{folder.name}.{plan.save_id}"
        write(instead, plan, values, comm)
        raise not_replaced(folder, instead)
    like = folder / old_name if old_name else None
    with contextlib.ExitStack() as stack:
        on_rank_zero(comm, lambda: stack.enter_context(commit_protocol.under_way(folder, plan.save_id)))
        own_file = comm.run_or_raise_all(lambda: _write_shards(folder, plan, comm.rank, like))
        rank_files = comm.gather_object(own_file)
        on_rank_zero(comm, commit)


def _prepare(folder: StoragePath, values: Any) -> tuple[bool, str | None]:
    """Clear away what killed saves have left.

    Returns whether the storage lets a save be committed here, and the old file whose mode the new ones are to get.
    """
    check_nesting(values)
    commit_protocol.remove_unfinished(folder)
    names = pointers.readable_names(folder)
    if manifest.NAME in names and not manifest.holds_checkpoint(folder):
        raise CheckpointError(f"{folder} has a {manifest.NAME} that is not a checkpoint's. Give a folder of its own.")
    is_free = manifest.NAME not in names or (folder / manifest.NAME).can_replace()
    access_of_others = {}
    for name in names if folder.local else ():
        if name in (manifest.NAME, manifest.METADATA) or manifest.SAVE_FILE.fullmatch(name):
            with contextlib.suppress(OSError):  # another job has just deleted it, or it is a link to nothing
                access_of_others[name] = os.stat((folder / name).path).st_mode & 0o077
    return is_free, min(access_of_others, key=access_of_others.__getitem__, default=None)


def _size_and_crc(writer: Writer) -> dict[str, int]:
    return {"size": writer.size, "crc32": writer.crc32}


def _write_shards(folder: StoragePath, plan: WritePlan, rank: int, like: StoragePath | None) -> _RankFile:
    file, locations = f"__{rank}_{plan.save_id}.distcp", []
    with (folder / file).create(like) as writer:
        for name, bounds, values in plan.own_shards:
            start = writer.size
            values = values.cpu()
            if values.untyped_storage().nbytes() != values.nbytes:  # torch.save would write all of a view's storage
                values = values.clone()
            torch.save(values, writer)  # type: ignore[arg-type]
            locations.append((name, shard_index.ShardLocation(bounds, file, start, writer.size - start)))
    return _RankFile(file, _size_and_crc(writer), locations)


def _commit(
    folder: StoragePath, plan: WritePlan, values: Any, rank_files: list[_RankFile], like: StoragePath | None
) -> None:
    files = {file.name: file.sums for file in rank_files}
    # A network file system may list a new file late, so one that is not listed is also looked for by its name.
    if unseen := [name for name in sorted(files.keys() - folder.names()) if not (folder / name).kind()]:
        commit_protocol.check_not_cancelled(folder, plan.save_id)
        raise CheckpointError(
            f"Rank 0 cannot see {folder / unseen[0]}: a sharded checkpoint needs storage that all machines share."
        )
    locations: dict[str, list[shard_index.ShardLocation]] = {}
    for file in rank_files:
        for name, location in file.shards:
            locations.setdefault(name, []).append(location)
    _check_complete(folder, plan, locations)

    values_file = f"values_{plan.save_id}.pt"
    with (folder / values_file).create(like) as writer:
        torch.save(values, writer)  # type: ignore[arg-type]
    files[values_file] = _size_and_crc(writer)
    with manifest.staged_metadata(folder, plan.save_id).create(like) as writer:
        writer.write(shard_index.dumps(plan.tensors, locations))
    if writer.size > manifest.MAX_METADATA_BYTES:
        raise CheckpointError(
            f"{folder} was not saved: its index has {writer.size:,} bytes, and a load refuses more than "
            f"{manifest.MAX_METADATA_BYTES:,}. Save the model and the optimizer apart, or shard them over fewer ranks."
        )
    files[manifest.METADATA] = _size_and_crc(writer)
    commit_protocol.commit(folder, plan.save_id, files, like)


def _check_complete(
    folder: StoragePath, plan: WritePlan, locations: dict[str, list[shard_index.ShardLocation]]
) -> None:
    incomplete = [name for name in locations if name not in plan.tensors]
    for name, info in plan.tensors.items():
        elements = sum(torch.Size(location.bounds[1]).numel() for location in locations.get(info.stored_as, ()))
        if elements != info.shape.numel():
            incomplete.append(name)
    if incomplete:
        raise CheckpointError(
            f"{folder} was not saved: only some ranks gave the tensor {incomplete[0]!r}. Save the same keys on all."
        )


def read(folder: StoragePath, read_file: Callable[[StoragePath], Any], rank: int, ranks: int) -> dict[str, Any]:
    """The tree, with a `LazyTensor` for each reference. `read_file` reads the file that holds the tree.

    The ranks divide among them the check that every file is there.
    """
    listed = manifest.read(folder)
    for name in list(listed["files"])[rank::ranks]:
        manifest.file(folder, listed, name)
    values = read_file(manifest.file(folder, listed, f"values_{listed['save']}.pt"))
    index = _read_index(folder, listed)

    @functools.cache  # so that tied weights are one object
    def lazy_tensor(name: str) -> LazyTensor:
        if name not in index:
            raise damaged(folder / manifest.METADATA, f"it lacks the tensor {name!r}")
        return saved_shards.lazy_tensor(folder, *index[name])

    def resolve(node: Any) -> Any:
        if type(node) in SCALARS:
            return node
        if type(node) is dict and node.keys() == {_REFERENCE}:
            return lazy_tensor(node[_REFERENCE])
        items = tree.children(node)
        return node if items is None else tree.rebuild(node, [(key, resolve(value)) for key, value in items])

    return resolve(values)


def _read_index(folder: StoragePath, listed: dict[str, Any]) -> shard_index.Index:
    place = manifest.file(folder, listed, manifest.METADATA)
    try:
        index = shard_index.read(place).tensors
    except (OSError, DamagedCheckpointError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, CheckpointError) else f"its records are not as expected ({error!r})"
        if not manifest.is_intact(folder, listed, manifest.METADATA):
            raise damaged(place, cause) from None
        # These are the bytes that were written, so `resume` must stop here, and not go back to an earlier step.
        raise CheckpointError(
            f"{place} is intact, but {cause}. Load it with the versions of torch and fabric that saved it."
        ) from None
    if foreign := {shard.file for _, _, found in index.values() for shard in found} - listed["files"].keys():
        raise damaged(place, f"it names the file {min(foreign)!r}, which the manifest lacks")
    return index
