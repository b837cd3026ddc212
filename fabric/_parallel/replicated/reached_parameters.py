"""Which of DDP's parameters a backward pass reaches. If it misses any, `unused_parameters` lets DDP finish."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fabric._comm.communicator import Communicator


class ReachedParameters:
    """Those of one DDP, by their index. All ranks construct it in the same call."""

    def __init__(self, module: nn.Module, parameters: list[Tensor], comm: Communicator) -> None:
        store = comm.watchdog.part_of_store(f"unused parameters {comm.watchdog.current.number}")
        self._arguments = module, parameters, comm, store
        self._unused: Any = None
        self._reduced_passes = 0
        self.clear()
        # DDP's hooks are on these nodes too. Unlike a tensor's hook, they also run for a gradient of None.
        self._edges = [get_gradient_edge(parameter) for parameter in parameters]
        hooks = [partial(self._on_gradient, weakref.ref(self), index) for index in range(len(parameters))]
        self._handles = [edge.node.register_prehook(hook) for edge, hook in zip(self._edges, hooks, strict=True)]

    def clear(self) -> None:
        """Start again, with DDP not armed and no parameter reached."""
        self._is_armed = False
        self._indices: set[int] = set()
        self._latest: tuple[int, bool] | None = None

    def begin_pass(self) -> None:
        """Called as DDP is armed, inside the hooks of the latest parameter. That is the first one that DDP sees."""
        self._is_armed = True
        self._count_latest()

    @staticmethod
    def _on_gradient(reference: "weakref.ref[ReachedParameters]", index: int, gradients: tuple[Tensor | None]) -> None:
        if (self := reference()) is not None:
            self._latest = index, gradients[0] is None
            if self._is_armed:
                self._count_latest()

    def _count_latest(self) -> None:
        if self._latest is not None:
            index, is_none = self._latest
            self._indices.add(index)
            if is_none:
                self._unused_parameters().note_missed(index, self._reduced_passes)

    def _unused_parameters(self) -> Any:
        from fabric._parallel.replicated.unused_parameters import UnusedParameters

        self._unused = self._unused or UnusedParameters(*self._arguments)
        return self._unused

    def fill_missed(self) -> None:
        """Called when the pass has ended."""
        if len(self._indices) < len(self._edges):
            missed = {index: edge for index, edge in enumerate(self._edges) if index not in self._indices}
            self._unused_parameters().fill(missed, self._reduced_passes)

    def end_pass(self) -> None:
        """Called once the buckets are reduced."""
        if self._unused is not None:
            self._unused.end_pass(self._reduced_passes)
        self._reduced_passes += 1
        self.clear()

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()
