"""Saving while the loop goes on: copy the state into buffers that are kept, and write those from a thread."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._checkpoint.save.pinned_blocks import PinnedBlocks
from fabric._checkpoint.state.views import memory_key
from fabric._core.process import exit_hooks, thread_shutdown
from fabric._core.tensors import tree
from fabric._core.tensors.packing import pack, unpack
from fabric.strategies import Strategy


class _Save(Future[None]):
    """A future that is in the set `unseen` until it has succeeded, or the caller has seen its failure."""

    def __init__(self, unseen: set["_Save"]) -> None:
        super().__init__()
        self.pid = os.getpid()
        self._unseen = unseen
        unseen.add(self)

    @override
    def set_result(self, result: None) -> None:
        self._unseen.discard(self)
        super().set_result(result)

    @override
    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    @override
    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unseen.discard(self)
        return error


def _add_exit_hooks(unseen: set[_Save]) -> None:
    """Wait for these saves at exit, and raise a failure. The hooks hold no buffers, which go with their Fabric."""

    def wait() -> None:
        for save in list(unseen):
            Future.exception(save)

    def finish() -> None:
        for save in list(unseen):
            save.result()

    thread_shutdown.before_thread_pools_end(wait)
    exit_hooks.at_end(finish)


def _detach_parameter(_: tree.Path, leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, nn.Parameter) else leaf


class _Kind(NamedTuple):
    """What tensors have in common if one's buffer can serve another."""

    shape: torch.Size
    dtype: torch.dtype
    pin: bool


class Background:
    """Runs background saves. At most one is under way, so its buffers are free when the next begins."""

    def __init__(self, strategy: Strategy) -> None:
        self._accelerator, self._device = strategy.accelerator, strategy.root_device
        self._buffers: dict[_Kind, list[Tensor]] = {}
        self._blocks = PinnedBlocks()
        self._save: _Save | None = None
        self._unseen: set[_Save] = set()
        self._has_exit_hooks = False

    def snapshot(self, state: Any) -> Any:
        """A copy of `state` on the CPU. Allocating costs more than copying, so the last save's buffers are reused."""
        skeleton, tensors = pack(tree.map_leaves(_detach_parameter, state))
        by_kind: dict[_Kind, dict[Any, Tensor]] = {}
        for tensor in tensors:
            pin = self._accelerator.pins_memory and not tensor.is_cpu and tensor.numel() > 0
            by_kind.setdefault(_Kind(tensor.shape, tensor.dtype, pin), {})[memory_key(tensor)] = tensor
        with torch.inference_mode(False):  # a later save must be able to write to them in any mode
            self._provide_buffers({kind: list(group.values()) for kind, group in by_kind.items()})
        copies: dict[Any, Tensor] = {}
        for kind, group in by_kind.items():
            for buffer, (key, tensor) in zip(self._buffers[kind], group.items(), strict=True):
                copies[key] = buffer.copy_(tensor, non_blocking=kind.pin)
        self._accelerator.wait(self._device)  # the copies from the device are asynchronous
        return unpack(skeleton, [copies[memory_key(tensor)] for tensor in tensors])

    def _provide_buffers(self, tensors: dict[_Kind, list[Tensor]]) -> None:
        """Have one buffer for each tensor."""
        self._buffers = {kind: self._buffers.get(kind, [])[: len(group)] for kind, group in tensors.items()}
        lacking = [kind for kind, group in tensors.items() if len(self._buffers[kind]) < len(group)]
        if any(kind.pin for kind in lacking):
            pinned = {kind: group for kind, group in tensors.items() if kind.pin}
            buffers = iter(self._blocks.divide([tensor for group in pinned.values() for tensor in group]))
            self._buffers |= {kind: [next(buffers) for _ in group] for kind, group in pinned.items()}
        for kind in lacking:
            while len(self._buffers[kind]) < len(tensors[kind]):
                self._buffers[kind].append(torch.empty(kind.shape, dtype=kind.dtype, device="cpu"))

    def start(self, write: Callable[[], None]) -> Future[None]:
        """Run `write` in a thread, which the process waits for at its end."""

        def run() -> None:
            try:
                write()
            except BaseException as error:
                save.set_exception(error)
            else:
                save.set_result(None)

        if not self._has_exit_hooks:
            self._has_exit_hooks = True
            _add_exit_hooks(self._unseen)
        self._save = save = _Save(self._unseen)
        save.set_running_or_notify_cancel()
        threading.Thread(target=run, name="fabric-save", daemon=True).start()
        return save

    def wait(self) -> None:
        """Wait for the save under way, without raising its error. `finish` raises that later."""
        if self._save is not None and self._save.pid != os.getpid():  # a fork has none of its parent's threads
            self._save, self._unseen, self._has_exit_hooks = None, set(), False
        if self._save is not None:
            Future.exception(self._save)

    def finish(self) -> None:
        """Wait for the save under way, and raise its failure."""
        self.wait()
        save, self._save = self._save, None
        if save is not None:
            save.result()
