"""Letting DDP finish a backward pass that has not reached every parameter.

DDP waits for a gradient of each parameter. So when a pass ends, those that it has missed are given one of zeros. If no
rank had a real one, `.grad` is then set to None again, as in one process.

A rank that has all its gradients sends nothing and waits for nothing. Any other counts itself in the job's store before
it sends its last bucket, so the count is complete once the buckets are reduced. Unless it covers all ranks, some rank
has used every parameter. If it does, the ranks compare what they lack.

torch's `find_unused_parameters` searches the graph in every step, makes one more all-reduce, and cannot see into a
reentrant checkpoint.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fabric._comm.communicator import Communicator


class UnusedParameters:
    """Follows which of one DDP's parameters each backward pass reaches. All ranks construct it in the same call."""

    def __init__(self, module: nn.Module, parameters: list[Tensor], comm: Communicator) -> None:
        self._parameters = parameters
        embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {layer.weight for layer in embeddings if layer.sparse}
        self._pass = _Pass(parameters, comm)
        # DDP's hooks are on these nodes too. Unlike a tensor's hook, they also run for a gradient of None.
        self._edges = [get_gradient_edge(parameter) for parameter in parameters]
        self._handles = [
            edge.node.register_prehook(partial(self._pass.on_gradient, index)) for index, edge in enumerate(self._edges)
        ]

    def begin_pass(self) -> None:
        """Called whenever DDP's reducer is armed."""
        self._pass.begin()

    def fill_missed(self) -> None:
        """Called when the pass has ended. Has DDP send its remaining buckets."""
        parameters, this_pass = self._parameters, self._pass
        if len(this_pass.reached) < len(parameters):
            missed = [index for index in range(len(parameters)) if index not in this_pass.reached]
            for index in missed:
                this_pass.on_gradient(index, (None,))
            edges: Any = [self._edges[index] for index in missed]
            torch.autograd.backward(edges, [self._zeros_like(parameters[index]) for index in missed])

    def end_pass(self) -> None:
        """Called once the buckets are reduced. Takes the zeros from the parameters that no rank has a gradient for."""
        for index in self._pass.end():
            self._parameters[index].grad = None

    def _zeros_like(self, parameter: Tensor) -> Tensor:
        if parameter in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return parameter.new_zeros(()).expand(parameter.shape)

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()


class _Pass:
    """The backward pass that DDP is armed for. Parameters are known by their index."""

    def __init__(self, parameters: list[Tensor], comm: Communicator) -> None:
        self._parameters, self._comm = parameters, comm
        self._store: Any = comm.watchdog.part_of_store(f"unused parameters {comm.watchdog.current.number}")
        self._number = 0
        """How many passes DDP has reduced."""
        self._old_key: str | None = None
        self._is_armed = False
        self.reached: set[int] = set()
        self._lacking: set[int] = set()

    def begin(self) -> None:
        """Start again with no parameter reached."""
        self._is_armed = True
        self.reached.clear()

    def on_gradient(self, index: int, gradients: tuple[Tensor | None]) -> None:
        """Called before DDP sees a parameter's gradient."""
        self.reached.add(index)
        if gradients[0] is None and self._is_armed and self._parameters[index].grad is None:
            if not self._lacking and self._comm.size > 1:
                self._store.add(str(self._number), 1)
            self._lacking.add(index)

    def end(self) -> set[int]:
        """Called once DDP has finished. Returns the parameters that all ranks lack a gradient for."""
        key, lacking = str(self._number), self._lacking
        self._number, self._lacking, self._is_armed = self._number + 1, set(), False
        if not lacking or self._comm.size == 1:
            return lacking
        if self._comm.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()
        if self._old_key is not None:  # all ranks have read it, or this pass could not have been reduced
            self._store.delete_key(self._old_key)
        self._old_key = key
        if self._store.add(key, 0) < self._comm.size:
            return set()
        return set.intersection(*self._comm.all_gather_object(lacking))
