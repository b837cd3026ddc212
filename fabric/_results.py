"""Bringing what a launched function returns back to the caller's CPU.

The caller of `launch(function)` must stay free of any device: once it has unpickled a CUDA tensor it can no longer fork
ranks. Tensors can sit inside any object, so the result is not walked but pickled, with a pickler that takes each
tensor out. The tensors travel beside the pickle as full CPU tensors, and are put back as the caller unpickles.

Gathering shards is a collective, so every rank pickles its own result to find them. A result that holds DTensors must
be returned by every rank. Under ZeRO the ranks first ask each other what they return, since a script may return its
model and optimizer from rank 0 alone. Returning anything else needs nothing from the other ranks.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from fabric._comm.watchdog.call_log import FINISHED, RETURN
from fabric._core.tensors import shards, tree
from fabric._core.tensors.packing import TensorPickler, unpack
from fabric._launch.supervise.failure import is_peer_loss
from fabric._parallel.optimizers.step import parameters_of
from fabric._parallel.optimizers.zero import ZeROStep
from fabric._parallel.unwrap import reduce_as_plain_module
from fabric._step.module import original
from fabric._step.optimizer import FabricOptimizer, find_record
from fabric.errors import MismatchError
from fabric.strategies import Strategy, ZeROStrategy


@dataclass
class PackedResult:
    """A result on its way to the caller."""

    skeleton: bytes
    tensors: list[Tensor]
    problem: str | None = None
    """What the result lacks. The caller raises this, once it has kept the rest."""

    def unpack(self) -> Any:
        """Rebuild the result."""
        return unpack(self.skeleton, self.tensors)


def pack_result(result: Any, strategy: Strategy) -> PackedResult | None:
    """Called on all ranks. Gives the packed result on the first rank of each machine, and None on the others."""
    is_sender = strategy.local_rank == 0
    try:
        pickler = _Pickler(result)
    except Exception:
        if is_sender:
            raise
        pickler = _Pickler(None)  # this rank's result is not sent anywhere, so it need not be picklable
    problem = None
    if isinstance(strategy, ZeROStrategy):
        if _all_ranks_return(pickler.optimizers, strategy) and pickler.optimizers:
            _gather_optimizer_state(pickler.optimizers, strategy, keep=is_sender)
            pickler = _Pickler(result)
        elif is_sender and strategy.world_size > 1 and any(map(_is_sharded_by_zero, pickler.optimizers)):
            problem = (
                f"The returned optimizer has only rank {strategy.global_rank}'s part of its state, which ZeRO divides "
                "among the ranks. To get all of it, return the optimizer from every rank."
            )

    sharded = [tensor for tensor in pickler.tensors if shards.is_sharded(tensor)]
    full_tensors = {}
    if sharded:
        with strategy.comm.call(RETURN):
            _check_same_shapes(sharded, strategy)
            for tensor in sharded:  # one at a time, since the device may not have room for all
                full = shards.full_tensor(tensor)
                if is_sender:
                    full_tensors[id(tensor)] = full.cpu()
    if not is_sender:
        return None
    tensors = [_on_cpu(tensor, full_tensors.get(id(tensor), tensor)) for tensor in pickler.tensors]
    return PackedResult(pickler.skeleton, tensors, problem)


def _is_sharded_by_zero(optimizer: Optimizer) -> bool:
    record = find_record(optimizer)
    return record is not None and isinstance(record.step, ZeROStep)


def _on_cpu(tensor: Tensor, values: Tensor) -> Tensor:
    """A CPU tensor that stands for `tensor` and holds `values`."""
    if values is tensor and (tensor.is_cpu or tensor.is_meta):
        return tensor
    values = values.detach().cpu()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _check_same_shapes(sharded: list[Tensor], strategy: Strategy) -> None:
    shapes = [tuple(tensor.shape) for tensor in sharded]
    for rank, their_shapes in enumerate(strategy.comm.all_gather_object(shapes)):
        if their_shapes != shapes:
            raise MismatchError(
                f"Ranks {strategy.global_rank} and {rank} return different sharded models or optimizers from launch(), "
                "so their shards cannot be gathered. Return the same objects from every rank."
            )


def _all_ranks_return(optimizers: list[Optimizer], strategy: Strategy) -> bool:
    """Whether every rank's result holds optimizers like these. Waits until all their functions have ended."""
    sizes = [len(parameters_of(optimizer)) for optimizer in optimizers]
    try:
        # A rank that has left by `sys.exit(0)` makes a call of this name too, and so is not out of step.
        with strategy.comm.call(FINISHED, no_timeout=True):
            return all(their_sizes == sizes for their_sizes in strategy.comm.all_gather_object(sizes))
    except Exception as error:
        if not is_peer_loss(error):
            raise
        return False  # if that rank has failed, its own error ends the job


def _gather_optimizer_state(optimizers: list[Optimizer], strategy: Strategy, keep: bool) -> None:
    """Under ZeRO, each rank has the state of only some parameters. If `keep`, fill in that of the others."""
    with strategy.comm.call(RETURN):
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                own_state = tree.map_tensors(Tensor.cpu, optimizer.state.get(parameter))
                states = [state for state in strategy.comm.all_gather_object(own_state) if state]
                if keep and states and not own_state:
                    optimizer.state[parameter] = states[0]


class _Pickler(TensorPickler):
    """Also notes optimizers, and removes from modules what a strategy has added to them."""

    def __init__(self, result: Any) -> None:
        self.optimizers: list[Optimizer] = []
        super().__init__(result)

    @override
    def takes_out(self, tensor: Tensor) -> bool:
        return type(tensor) is not nn.Parameter  # which keeps its attributes by pickling itself

    @override
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Optimizer) and not isinstance(obj, FabricOptimizer):  # which pickles as its original
            self.optimizers.append(obj)
        if isinstance(obj, nn.Module) and original(obj) is obj:
            return reduce_as_plain_module(obj)
        return super().reducer_override(obj)
