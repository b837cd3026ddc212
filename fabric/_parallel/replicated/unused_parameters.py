"""Letting DDP finish a backward pass that has not reached every parameter.

DDP waits for a gradient of each parameter. So when a pass ends, those that it has missed are given one of zeros. If no
rank had a real one, `.grad` is then set to None again, as in one process.

A rank that has all its gradients sends nothing and waits for nothing. Any other counts itself in the job's store before
it sends its last bucket, so the count is complete once the buckets are reduced. Unless it covers all ranks, some rank
has used every parameter. If it does, the ranks compare what they lack.

torch's `find_unused_parameters` searches the graph in every step, makes one more all-reduce, and cannot see into a
reentrant checkpoint.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator


class UnusedParameters:
    """Those of one DDP, on a rank that has missed some. A parameter is known by its index, and a pass by its number."""

    def __init__(self, module: nn.Module, parameters: list[Tensor], comm: Communicator, store: Any) -> None:
        self._parameters, self._comm, self._store = parameters, comm, store
        embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {layer.weight for layer in embeddings if layer.sparse}
        self._lacking: set[int] = set()
        """The parameters that this rank has no gradient for, from this pass or an earlier one."""
        self._old_key: str | None = None

    def note_missed(self, index: int, pass_number: int) -> None:
        """Called for a parameter that a pass gives no gradient, before DDP learns of that."""
        if self._parameters[index].grad is None:
            if not self._lacking and self._comm.size > 1:
                self._store.add(str(pass_number), 1)
            self._lacking.add(index)

    def fill(self, edges: dict[int, Any], pass_number: int) -> None:
        """Give zeros to the parameters with these gradient edges, so that DDP sends its remaining buckets."""
        for index in edges:
            self.note_missed(index, pass_number)
        torch.autograd.backward(list(edges.values()), [self._zeros_like(self._parameters[index]) for index in edges])

    def _zeros_like(self, parameter: Tensor) -> Tensor:
        if parameter in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return parameter.new_zeros(()).expand(parameter.shape)

    def end_pass(self, pass_number: int) -> None:
        """Called once the buckets are reduced. Takes the zeros from the parameters that no rank has a gradient for."""
        lacking, self._lacking = self._lacking, set()
        if lacking and self._comm.size > 1:
            lacking = self._lacking_on_all_ranks(lacking, key=str(pass_number))
        for index in lacking:
            self._parameters[index].grad = None

    def _lacking_on_all_ranks(self, lacking: set[int], key: str) -> set[int]:
        if self._comm.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()
        if self._old_key is not None:  # all ranks have read it, or this pass could not have been reduced
            self._store.delete_key(self._old_key)
        self._old_key = key
        if self._store.add(key, 0) < self._comm.size:
            return set()
        return set.intersection(*self._comm.all_gather_object(lacking))
