"""Reading what a load needs into CPU memory, and deciding on which device each tensor will end up.

A load reads everything before it changes anything. It holds that copy on the CPU, because the device still holds the
old values and may have no room for both. A tensor moves to the device only when it replaces the old one.

A tensor follows its live counterpart, if that is on a device or is a DTensor. Otherwise it goes where it was saved.
"""

import copy
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fabric._checkpoint.format import lazy_tensor, tensors
from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._checkpoint.load.layouts import SavedLayouts
from fabric._core.tensors import shards, tree
from fabric.errors import CheckpointError
from fabric.strategies import Strategy


@dataclass
class Staged:
    """A part of a checkpoint in CPU memory. Of a DTensor it holds only this rank's shard."""

    values: Any
    path: tree.Path
    """Where `values` lies in the state. The paths in `devices` begin with it."""
    devices: dict[tree.Path, torch.device]
    """The destination of each tensor that is not to stay on the CPU."""

    @classmethod
    def backup(cls, live: Any, path: tree.Path, copied: bool = True) -> "Staged":
        """A live state dict, for an undo. Unless the load may write into what is on the CPU, that is not `copied`."""
        found = tensors.by_path(live, path)
        devices = {at: tensor.device for at, tensor in found.items() if is_on_device(tensor)}
        if not copied:
            return cls(tensors.map_once(_on_cpu, live), path, devices)
        copies = {id(tensor): _on_cpu(tensor, copy=True) for tensor in found.values()}
        return cls(copy.deepcopy(live, copies), path, devices)

    def child(self, key: Any) -> "Staged":
        """One entry of a staged dict or list."""
        return Staged(self.values[key], (*self.path, key), self.devices)

    def on_devices(self, only: Collection[tree.Path] | None = None) -> Any:
        """The values with their tensors, or `only` those at some paths, moved to their destinations."""
        if not self.devices:
            return self.values
        move_once = functools.cache(tensors.to_device)

        def move(path: tree.Path, tensor: Tensor) -> Tensor:
            if path in self.devices and (only is None or path in only):
                return move_once(tensor, self.devices[path])
            return tensor

        return tensors.map_with_paths(move, self.values, self.path)


class Source:
    """An open checkpoint, with the options of the load that reads it."""

    def __init__(self, name: str, saved: Any, target: Any, strategy: Strategy, strict: bool, mapped: bool) -> None:
        """`saved` is the checkpoint's tree, and `target` the state, module or optimizer that is being loaded.

        `mapped` says that tensors may be memory-mapped views of the file, which must be copied to be kept.
        """
        self.name, self.saved, self.strategy = name, saved, strategy
        self.strict, self.mapped = strict, mapped
        self.layouts = SavedLayouts(saved, strategy, target)

    def read(self, saved: Any) -> Any:
        """A saved tree with all of its tensors in CPU memory, unsharded."""
        return lazy_tensor.read_all(saved, self.mapped)

    def read_like(self, saved: Any, live: Any, keep: bool = True) -> Any:
        """A saved value on the CPU, sharded as `live` is. Unless it is to `keep`, it may stay a view of the file."""
        if shards.is_sharded(live) and is_tensor(saved) and saved.shape == live.shape:
            return shards.shard_like(saved, live, tensors.CPU)
        if type(saved) is Tensor:  # the common case, without a walk
            return lazy_tensor.read_tensor(saved, self.mapped and keep)
        return lazy_tensor.read_all(saved, self.mapped and keep)

    def stage(
        self, saved: Any, replaced: Any, path: tree.Path, shaped_like: Mapping[tree.Path, Tensor] | None = None
    ) -> Staged:
        """Read the saved tree at `path`. Its tensors follow those of the tree `replaced`, or else of `shaped_like`."""
        live = {**(shaped_like or {}), **tensors.by_path(replaced, path)}
        devices = {}
        read_once = functools.cache(self.read)
        # Without records, the further items of a list that has grown follow its first.
        first_items = {} if self.layouts.has_devices else {at[:-1]: live[at] for at in live if at[-1:] == (0,)}

        def read(at: tree.Path, tensor: Any) -> Tensor:
            counterpart = live.get(at)
            neighbor = first_items.get(at[:-1]) if counterpart is None else counterpart
            if neighbor is not None and is_on_device(neighbor):
                devices[at] = neighbor.device
            elif not shards.is_sharded(counterpart) and self.layouts.device(at) != tensors.CPU:
                devices[at] = self.layouts.device(at)
            if counterpart is None or counterpart.shape != tensor.shape:
                counterpart = self.layouts.template(at, tensor.shape, counterpart)
            return self.read_like(tensor, counterpart) if shards.is_sharded(counterpart) else read_once(tensor)

        return Staged(tensors.map_with_paths(read, saved, path), path, devices)

    def check_shape(self, live: Tensor, saved: Any, path: tree.Path) -> None:
        """Raise unless `saved` is a tensor of the live one's shape."""
        if not is_tensor(saved):
            raise self.mismatch(path, f"is a {type(saved).__name__} there, but a tensor here")
        if saved.shape != live.shape:
            raise self.mismatch(path, f"has shape {list(saved.shape)} there, but {list(live.shape)} here")

    def mismatch(self, path: tree.Path, how: str) -> CheckpointError:
        """The error for an entry that does not fit its live object."""
        what = tree.show_path(path, "state")
        return CheckpointError(f"{self.name} does not fit: {what} {how}. Build the same objects that were saved.")

    def refusal(self, path: tree.Path, error: Exception) -> CheckpointError:
        """The error for an entry that its live object has refused."""
        cause = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        what = tree.show_path(path, "state") if path else "the optimizer"
        return CheckpointError(f"{self.name} cannot be loaded into {what}. {cause}")


def is_on_device(tensor: Tensor) -> bool:
    """Whether a tensor takes up an accelerator's memory."""
    return not tensor.is_cpu and not tensor.is_meta


def _on_cpu(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor if tensor.is_meta else tensors.to_device(tensor, tensors.CPU, copy)
