"""Sharding on XLA, in the way of torch_xla's FSDPv2: one process marks tensors, and the compiler (SPMD) shards them.

The marks are made here, by hooks, because FSDPv2's wrapper module would rename the parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core.config.ranks import Ranks
from fabric._core.config.settings import choose
from fabric._core.tensors import shards, tree
from fabric._core.tensors.torch_private import tree_flatten, tree_unflatten
from fabric._launch.detect.cluster import Cluster
from fabric._parallel import placement
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Mesh
from fabric._parallel.optimizers.step import OptimizerStep, parameters_of
from fabric._parallel.sharded import wrap_policy
from fabric.accelerators import Accelerator
from fabric.accelerators.xla import layout, split_rows
from fabric.errors import ConfigError
from fabric.strategies.strategy import Strategy
from fabric.strategies.xla import check_all_devices, pod_hosts

_HINTS = {
    "sequential_save": "One process writes all the shards. Remove it.",
    "compute_dtype": "Pass `precision` to Fabric.",
}


class XLAFSDPStrategy(Strategy):
    """One process divides parameters, gradients, optimizer state and each batch among the machine's XLA devices.

    Args:
        auto_wrap_policy: The blocks that are gathered one at a time: a set of classes, a function of a module, or
            one of torch's policies. By default the model's repeated blocks.
        activation_checkpointing_policy: The blocks whose activations are recomputed in backward, in the same forms.
        state_dict_type: `"sharded"` saves a folder, and `"full"` one file.

    Example:
        ```python
        fabric = Fabric(accelerator="xla", strategy=XLAFSDPStrategy(auto_wrap_policy={Block}))
        ```
    """

    name = "xla_fsdp"
    shards_model = True

    def __init__(
        self,
        *,
        auto_wrap_policy: wrap_policy.Policy | None = None,
        activation_checkpointing_policy: wrap_policy.Policy | None = None,
        state_dict_type: str = "sharded",
        **unknown: Any,
    ) -> None:
        self._take_lightnings_arguments(unknown, _HINTS, implied={"sequential_save": False})
        self._wrap_policy = wrap_policy.check_policy("auto_wrap_policy", auto_wrap_policy)
        self._checkpoint_policy = wrap_policy.check_policy(
            "activation_checkpointing_policy", activation_checkpointing_policy
        )
        self.sharded_checkpoints = choose("state_dict_type", state_dict_type, ("sharded", "full")) == "sharded"

    @override
    def check_settings(self) -> None:
        from torch_xla import runtime

        check_all_devices(self)
        if (machines := max(self.ranks.num_nodes, len(pod_hosts()))) > 1:
            raise ConfigError(f"strategy='xla_fsdp' runs on one machine, but this job has {machines}. Use 'xla'.")
        self.ranks = Ranks()
        runtime.use_spmd()  # now, before any tensor reaches a device; it starts nothing

    @override
    def describe(self) -> str:
        return f"1 process over {len(self.parallel_devices)} xla devices, xla_fsdp, {self.precision.precision}"

    @override
    def supports(self, accelerator: Accelerator) -> bool:
        return accelerator.name == "xla"

    @override
    def connect(self, cluster: Cluster | None) -> Communicator:
        import torch_xla.distributed.spmd as xs

        count = len(self.parallel_devices)
        xs.set_global_mesh(xs.Mesh(list(range(count)), (count,), ("fsdp",)))
        return Communicator.local(self.root_device)

    @override
    def make_mesh(self) -> Mesh:
        return Mesh(self.comm, self.mesh_axes())  # of one rank: the devices are in the compiler's mesh

    @override
    def parallelize(self, module: nn.Module) -> nn.Module:
        placement.move(module, self.root_device)  # SPMD copies nothing yet, so no device holds the whole model
        for parameter in module.parameters():
            _shard(parameter)
        wrap_policy.apply_activation_checkpointing(module, self._checkpoint_policy, _checkpoint)
        for block in wrap_policy.blocks_to_shard(module, self._wrap_policy):
            block.register_forward_pre_hook(_end_backward_here)
            block.register_forward_hook(_split_output)
        module.register_forward_pre_hook(_split_input, with_kwargs=True)
        module.register_forward_hook(_split_output)
        return module

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        return GradSync(module)  # the compiler inserts the reductions

    @override
    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        return SPMDStep(optimizer)

    @override
    def local_shards(self, tensor: Tensor) -> list[tuple[shards.ShardBounds, Tensor]] | None:
        import torch_xla.distributed.spmd as xs

        if tensor.device.type != "xla":
            return None
        self.accelerator.wait(self.root_device)  # only what has been computed has shards
        if not _is_sharded(tensor):
            return None
        found = {}
        for shard in xs.XLAShardedTensor(tensor).local_shards:
            if (values := shard.unpadded_data).numel():
                found[tuple(span.start for span in shard.indices), tuple(values.shape)] = values.contiguous()
        return list(found.items())


class SPMDStep(OptimizerStep):
    """Gradients, and state that has been loaded, have no layout until they are given their parameter's."""

    @override
    def step(self, call_step: Callable[[], Any]) -> Any:
        self._shard_state()
        result = call_step()
        self._shard_state()
        return result

    @override
    def load_extra_state(self, common: Any, own: Any) -> None:
        self._shard_state()

    def _shard_state(self) -> None:
        for parameter in parameters_of(self.optimizer):
            for value in (parameter, parameter.grad, *self.optimizer.state.get(parameter, {}).values()):
                if isinstance(value, Tensor) and value.device.type == "xla" and value.shape == parameter.shape:
                    _shard(value)


def _is_sharded(tensor: Tensor) -> bool:
    return "devices=" in layout(tensor)


def _shard(tensor: Tensor) -> None:
    """Shard a tensor along its longest axis."""
    import torch_xla.distributed.spmd as xs

    if tensor.dim() and tensor.numel() and not _is_sharded(tensor):
        longest = tensor.shape.index(max(tensor.shape))
        xs.mark_sharding(tensor, xs.get_global_mesh(), tuple(0 if i == longest else None for i in range(tensor.dim())))


def _split_input(module: nn.Module, args: Any, kwargs: Any) -> None:
    tree.map_tensors(split_rows, (args, kwargs))


def _split_output(module: nn.Module, args: Any, output: Any) -> None:
    tree.map_tensors(split_rows, output)


def _end_backward_here(block: nn.Module, args: Any) -> None:
    """Have a block's gradients finished before backward goes on, so that its gathered weights can be freed."""
    import torch_xla.core.xla_model as xm

    def barrier(gradient: Tensor) -> None:
        xm.optimization_barrier_([gradient, *(p.grad for p in block.parameters() if p.grad is not None)])

    if args and isinstance(args[0], Tensor) and args[0].grad_fn is not None:
        args[0].register_hook(barrier)


def _checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's own does not run on XLA. torch_xla's takes flat arguments, and needs one that requires grad."""
    from torch_xla.utils.checkpoint import checkpoint

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    inputs, given = tree_flatten((args, kwargs))
    returned = []

    def flat(_: Tensor, *leaves: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(leaves, given)
        outputs, structure = tree_flatten(forward(*args, **kwargs))
        returned.append(structure)
        return tuple(outputs)

    return tree_unflatten(checkpoint(flat, torch.zeros((), device="xla", requires_grad=True), *inputs), returned[0])
