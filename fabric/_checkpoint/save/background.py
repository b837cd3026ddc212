"""Saving while the loop goes on: copy the state into buffers that are kept, and write those from a thread."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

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


class Background:
    """Runs background saves. At most one is under way, so its buffers are free when the next begins."""

    def __init__(self, strategy: Strategy) -> None:
        self._accelerator, self._device = strategy.accelerator, strategy.root_device
        self._buffers: dict[Any, list[Tensor]] = {}
        self._save: _Save | None = None
        self._unseen: set[_Save] = set()
        self._has_exit_hooks = False

    def snapshot(self, state: Any) -> Any:
        """A copy of `state` on the CPU. Allocating costs more than copying, so the last save's buffers are reused."""
        skeleton, tensors = pack(tree.map_leaves(_detach_parameter, state))
        spare, self._buffers = self._buffers, {}
        copies: dict[Any, Tensor] = {}
        for tensor in tensors:
            if (key := memory_key(tensor)) not in copies:
                pin = self._accelerator.pins_memory and not tensor.is_cpu
                kind = tensor.shape, tensor.dtype, pin
                if spare.get(kind):
                    buffer = spare[kind].pop()
                else:
                    with torch.inference_mode(False):  # a later save must be able to write to it in any mode
                        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pin)
                copies[key] = buffer.copy_(tensor, non_blocking=pin)
                self._buffers.setdefault(kind, []).append(buffer)
        self._accelerator.wait(self._device)  # the copies from the device are asynchronous
        return unpack(skeleton, [copies[memory_key(tensor)] for tensor in tensors])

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
