"""Reading a folder that `torch.distributed.checkpoint` has written, by itself or for Lightning Fabric.

It has no manifest and no checksums. torch writes `.metadata` last, so a folder that has that file is complete. The
format flattens the state, and the index holds each entry's path. Lightning adds `meta.pt`, with all that is neither a
module nor an optimizer.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fabric._checkpoint.format import nesting, safe_values
from fabric._checkpoint.sharded import manifest, saved_shards, shard_index
from fabric._storage.paths import StoragePath, damaged
from fabric.errors import CheckpointError, DamagedCheckpointError

_LIGHTNINGS_VALUES = "meta.pt"
_MAX_LIST_LENGTH = 10**6


def holds_checkpoint(folder: StoragePath) -> bool:
    """Whether this is such a folder, and not one of fabric's own that has lost its manifest."""
    names = folder.names()
    return manifest.METADATA in names and not any(map(manifest.SAVE_FILE.fullmatch, names))


def read(folder: StoragePath, read_file: Callable[[StoragePath], Any], weights_only: bool) -> dict[str, Any]:
    """The tree, with a `LazyTensor` for each tensor. `read_file` reads one torch file."""
    index = _read_index(folder)
    _check_files(folder, index)
    saved: dict[Any, Any] = {}
    for name, entry in index.tensors.items():
        _insert(saved, index.paths.get(name, (name,)), saved_shards.lazy_tensor(folder, *entry))
    for name, location in index.values.items():
        _insert(saved, index.paths.get(name, (name,)), _Value(_read_value(folder, name, location, weights_only)))
    saved = _unflattened(saved)
    if (folder / _LIGHTNINGS_VALUES).kind():
        saved.update(read_file(folder / _LIGHTNINGS_VALUES))
    return saved


def _read_index(folder: StoragePath) -> shard_index.Contents:
    place = folder / manifest.METADATA
    place.check_size(manifest.MAX_METADATA_BYTES)
    try:
        index = shard_index.read(place)
    except (OSError, DamagedCheckpointError):
        raise
    except CheckpointError as error:
        raise CheckpointError(f"{place} cannot be read: {error}.") from None
    except Exception as error:
        raise damaged(place, f"its records are not as expected ({error!r})") from None
    if any(len(path) > nesting.MAX_DEPTH for path in index.paths.values()):
        raise damaged(place, f"its entries are nested more than {nesting.MAX_DEPTH} deep")
    if any(type(key) is int and key > _MAX_LIST_LENGTH for path in index.paths.values() for key in path):
        raise damaged(place, f"it has a list of more than {_MAX_LIST_LENGTH:,} entries")
    return index


def _check_files(folder: StoragePath, index: shard_index.Contents) -> None:
    """Find a missing or truncated file before anything is loaded."""
    sizes: dict[str, int] = {}
    for location in (*index.values.values(), *(shard for _, _, found in index.tensors.values() for shard in found)):
        sizes[location.file] = max(sizes.get(location.file, 0), location.start + location.length)
    present = set(folder.names())
    for name, size in sizes.items():
        if name not in present:
            raise damaged(folder, f"its file {name} is missing, or is outside the folder")
        if (folder / name).kind() != "file" or (folder / name).size() < size:
            raise damaged(folder / name, "it is truncated, or is not a regular file")


def _read_value(folder: StoragePath, name: str, location: shard_index.ShardLocation, weights_only: bool) -> Any:
    data = io.BytesIO((folder / location.file).read(location.start, location.length))
    try:
        with safe_values.allowed():
            value = torch.load(data, "cpu", weights_only=weights_only, mmap=False)
        nesting.check_nesting(value)
        return value
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{folder} holds a pickled object as {name!r}, and loading that can run any code. "
                "If you trust the folder, pass weights_only=False (to a command, --no-weights-only)."
            ) from None
        raise damaged(folder / location.file, f"{name!r} in it cannot be read ({error})") from None


class _Value:
    """An entry that was stored whole, so that its keys are as they were saved."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _insert(node: dict[Any, Any], path: tuple[str | int, ...], leaf: Any) -> None:
    for key in path[:-1]:
        node = node.setdefault(key, {})
    node[path[-1]] = leaf


def _unflattened(node: Any) -> Any:
    """In a path, an int is an index into a list, and the key of a dict has become text."""
    if not isinstance(node, dict):
        return node.value if isinstance(node, _Value) else node
    items = {key: _unflattened(value) for key, value in node.items()}
    if items and all(isinstance(key, int) for key in items):
        return [items.get(position, {}) for position in range(max(items) + 1)]  # an empty dict leaves no entry
    if isinstance(items.get("param_groups"), list):
        items["state"] = _by_saved_key(items.get("state", {}), items["param_groups"])
    return items


def with_number_keys(saved: Any, live: Any) -> Any:
    """`saved`, with keys that have become text turned back into integers wherever the live state has integers.

    A scheduler's milestones, for one, would otherwise never be reached.
    """
    if not isinstance(live, torch.nn.Module | torch.optim.Optimizer | type) and hasattr(type(live), "state_dict"):
        live = live.state_dict()
    if type(saved) is list and isinstance(live, list | tuple):
        return [*map(with_number_keys, saved, live), *saved[len(live) :]]
    if type(saved) is not dict or not isinstance(live, Mapping):
        return saved
    are_numbers = all(isinstance(key, str) and key.removeprefix("-").isdecimal() for key in saved)
    if are_numbers and live and all(type(key) is int for key in live):
        saved = {int(key): value for key, value in saved.items()}
    converted = {key: with_number_keys(value, live.get(key)) for key, value in saved.items()}
    return Counter(converted) if isinstance(live, Counter) else converted


def _by_saved_key(state: dict[str, Any], groups: list[Any]) -> dict[Any, Any]:
    """An optimizer's state, under the numbers or names by which its groups list the parameters."""
    keys = {str(key): key for group in groups for key in group.get("params", ())}
    return {keys.get(text, text): value for text, value in state.items()}
