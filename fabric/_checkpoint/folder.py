"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format, committed by a manifest.

Each rank writes its shards to one file, which ends with a list of them (`shard_list.py`). Rank 0 then writes the tree,
with a reference in place of each tensor, and the index of all shards (`metadata.py`), and commits them (`saves.py`).
No other rank touches, or hears of, more files as the job grows.

torch's own writer and reader are not used: the writer makes no checksums and cannot replace a checkpoint safely, and
the reader unpickles without limit.
"""

import contextlib
import functools
import secrets
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint import manifest, metadata, plain_data, saves, shard_list, writers
from fabric._checkpoint.lazy_tensor import LazyTensor, StoredShard
from fabric._checkpoint.storage import StoragePath, Writer, damaged
from fabric._checkpoint.version import KEY
from fabric._comm.communicator import Communicator
from fabric._core import shards, tree
from fabric.errors import CheckpointError, FabricError

_REFERENCE = "__tensor__"
_PARALLEL_REQUESTS = 16
_LocalShards = Callable[[Tensor], list[tuple[shards.ShardBounds, Tensor]] | None]


@dataclass
class WritePlan:
    """What one rank is to write."""

    save_id: str
    """The part of their names that this save's files have in common."""
    own_shards: list[tuple[str, shards.ShardBounds, Tensor]] = field(default_factory=list)
    """Each with the name of its tensor."""
    tensors: dict[str, metadata.TensorInfo] = field(default_factory=dict)
    """All tensors of the checkpoint, by name."""
    other_writers: list[int] = field(default_factory=list)
    """The ranks that write the rest of this rank's shards."""


def plan_writes(saved: dict[str, Any], comm: Communicator, local_shards: _LocalShards) -> tuple[WritePlan, Any]:
    """This rank's plan, and the tree with a reference in place of each tensor that the plans cover.

    `local_shards(tensor)` lists this rank's shards, or is None for an unsharded tensor, which rank 0 writes. A shard
    that several ranks hold is written by one of them.
    """
    plan = WritePlan(comm.broadcast(secrets.token_hex(4)))
    held: list[writers.HeldShard] = []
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
        plan.tensors[name] = metadata.TensorInfo(leaf.shape, leaf.dtype, tuple(map(str, path)), stored_as)
        if name == stored_as and own is not None:
            held.extend(writers.HeldShard(name, bounds, values, leaf) for bounds, values in own)
        elif name == stored_as and comm.rank == 0:
            plan.own_shards.append((name, shards.shard_bounds(leaf), leaf.detach()))
        return {_REFERENCE: stored_as}

    with_references = plain_data.map_leaves(to_reference, saved)
    chosen = writers.choose(held, comm)
    plan.own_shards += [shard[:3] for shard, writer in zip(held, chosen, strict=True) if writer == comm.rank]
    plan.other_writers = sorted(set(chosen) - {comm.rank})
    return plan, with_references


def write(folder: StoragePath, plan: WritePlan, values: Any, comm: Communicator) -> None:
    """Write this rank's shards and, on rank 0, the tree `values`, and commit the checkpoint. All ranks call this."""

    def on_rank_zero(work: Callable[[], Any]) -> None:
        comm.run_or_raise_all(work if comm.rank == 0 else lambda: None)

    def commit() -> None:
        with stack:  # so that a failure has been cleared up by the time that the other ranks raise it
            _commit(folder, plan, values, comm.size)

    with contextlib.ExitStack() as stack:
        on_rank_zero(lambda: stack.enter_context(saves.under_way(folder, plan.save_id)))
        comm.run_or_raise_all(lambda: _write_shards(folder, plan, comm.rank))
        on_rank_zero(commit)


def _size_and_crc(writer: Writer) -> dict[str, int]:
    return {"size": writer.size, "crc32": writer.crc32}


def _shard_file(rank: int, save: str) -> str:
    return f"__{rank}_{save}.distcp"


def _write_shards(folder: StoragePath, plan: WritePlan, rank: int) -> None:
    file = _shard_file(rank, plan.save_id)
    listed = shard_list.ShardList([], plan.other_writers, {})
    if rank == 0:
        listed.tensors = {info.stored_as: (info.shape, info.dtype) for info in plan.tensors.values()}
    with (folder / file).create() as writer:
        for name, bounds, values in plan.own_shards:
            start = writer.size
            values = values.cpu()
            if values.untyped_storage().nbytes() != values.nbytes:  # torch.save would write all of a view's storage
                values = values.clone()
            writer.save(values)
            listed.locations.append((name, metadata.ShardLocation(bounds, file, start, writer.size - start)))
        shard_list.write(writer, listed)


def _commit(folder: StoragePath, plan: WritePlan, values: Any, ranks: int) -> None:
    def read_list(name: str) -> tuple[shard_list.ShardList, dict[str, int]]:
        with contextlib.suppress(FileNotFoundError):
            if found := shard_list.read(folder / name):
                return found
        saves.check_not_cancelled(folder, plan.save_id)
        raise CheckpointError(
            f"Rank 0 cannot see {folder / name}: a sharded checkpoint needs storage that all machines share."
        )

    names = [_shard_file(rank, plan.save_id) for rank in range(ranks)]
    folder.fs.invalidate_cache()
    if folder.local or ranks <= _PARALLEL_REQUESTS:
        lists = list(map(read_list, names))
    else:
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            lists = list(pool.map(read_list, names))
    files = {name: sums for name, (_, sums) in zip(names, lists, strict=True)}
    locations = _by_tensor([listed for listed, _ in lists])
    _check_complete(folder, plan, locations)

    values_file = f"values_{plan.save_id}.pt"
    with (folder / values_file).create() as writer:
        writer.save(values)
    files[values_file] = _size_and_crc(writer)
    with manifest.staged_metadata(folder, plan.save_id).create() as writer:
        writer.write(metadata.dumps(plan.tensors, locations))
    files[manifest.METADATA] = _size_and_crc(writer)
    saves.commit(folder, plan.save_id, files)


def _by_tensor(lists: list[shard_list.ShardList]) -> dict[str, list[metadata.ShardLocation]]:
    locations: dict[str, list[metadata.ShardLocation]] = {}
    for listed in lists:
        for name, location in listed.locations:
            locations.setdefault(name, []).append(location)
    return locations


def _check_complete(folder: StoragePath, plan: WritePlan, locations: dict[str, list[metadata.ShardLocation]]) -> None:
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
    for name in manifest.share_of(listed, rank, ranks):
        manifest.file(folder, listed, name)
    values = read_file(manifest.file(folder, listed, f"values_{listed['save']}.pt"))
    full_index = functools.cache(lambda: _read_metadata(folder, listed))
    # Rank 0 always reads the full index, so that a fault in it is found before anything is loaded.
    own_index = _read_own_lists(folder, listed, rank, ranks) if rank > 0 else {}
    if not own_index:
        full_index()

    def stored(locations: list[metadata.ShardLocation]) -> list[StoredShard]:
        return [(shard.bounds, folder / shard.file, shard.start, shard.length) for shard in locations]

    @functools.cache  # so that tied weights are one object
    def lazy_tensor(name: str) -> LazyTensor:
        if name in own_index:
            shape, dtype, locations = own_index[name]
            return LazyTensor(folder, shape, dtype, stored(locations), lambda: stored(full_index()[name][2]))
        if name not in full_index():
            raise damaged(folder / manifest.METADATA, f"it lacks the tensor {name!r}")
        shape, dtype, locations = full_index()[name]
        return LazyTensor(folder, shape, dtype, stored(locations))

    def resolve(node: Any) -> Any:
        if type(node) is dict and node.keys() == {_REFERENCE}:
            return lazy_tensor(node[_REFERENCE])
        items = None if plain_data.is_flat(node) else tree.children(node)
        return node if items is None else tree.rebuild(node, [(key, resolve(value)) for key, value in items])

    return resolve(values)


def _read_own_lists(folder: StoragePath, listed: dict[str, Any], rank: int, ranks: int) -> metadata.Index:
    """An index of the shards that this rank held at the save, and of rank 0's. Empty if the ranks were others."""
    save, files = listed["save"], listed["files"]
    if _shard_file(ranks - 1, save) not in files or _shard_file(ranks, save) in files:
        return {}
    lists: dict[int, shard_list.ShardList] = {}
    wanted = [0, rank]
    for number in wanted:
        if number not in lists:
            found = shard_list.read(manifest.file(folder, listed, _shard_file(number, save)))
            if found is None:
                return {}
            lists[number] = found[0]
            if number == rank:
                wanted += found[0].writers
    locations = _by_tensor(list(lists.values()))
    return {name: (shape, dtype, locations.get(name, [])) for name, (shape, dtype) in lists[0].tensors.items()}


def _read_metadata(folder: StoragePath, listed: dict[str, Any]) -> metadata.Index:
    data = manifest.file(folder, listed, manifest.METADATA).read()
    try:
        index = metadata.loads(data)
        if foreign := {shard.file for _, _, found in index.values() for shard in found} - listed["files"].keys():
            raise CheckpointError(f"it names the file {min(foreign)!r}, which the manifest lacks")
        return index
    except Exception as error:
        cause = str(error) if isinstance(error, FabricError) else f"its records are not as expected ({error!r})"
        if zlib.crc32(data) != listed["files"][manifest.METADATA]["crc32"]:
            raise damaged(folder / manifest.METADATA, cause) from None
        # These are the bytes that were written, so `resume` must stop here, and not go back to an earlier step.
        raise CheckpointError(
            f"{folder / manifest.METADATA} is intact, but {cause}. "
            "Load it with the versions of torch and fabric that saved it."
        ) from None
