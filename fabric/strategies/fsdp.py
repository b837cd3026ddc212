"""Fully sharded data parallelism, on torch's `fully_shard` (FSDP2)."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from fabric._core.config.settings import choose
from fabric._core.tensors.shards import is_sharded
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Axis, Mesh
from fabric._parallel.sharded import wrap_policy
from fabric._parallel.sharded.grad_sync import DTensorGradSync
from fabric._parallel.sharded.shard_dimension import shard_dimension
from fabric._precision.weight_dtypes import HALF_DTYPES
from fabric._quantization.setup import split_for_fsdp
from fabric.errors import ConfigError
from fabric.strategies.strategy import Strategy

_SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD")
# The older FSDP's arguments. Those that ask for what FSDP2 does anyway are accepted.
_IMPLIED = {
    "use_orig_params": True,
    "sync_module_states": True,
    "forward_prefetch": False,
    "backward_prefetch": "BACKWARD_PRE",
}
_OWN_FUNCTION = "Call torch's fully_shard yourself, in the parallelize_fn of a ModelParallelStrategy."
_HINTS = {
    **dict.fromkeys(("forward_prefetch", "backward_prefetch", "ignored_modules", "ignored_states"), _OWN_FUNCTION),
    "process_group": "The model is sharded over all ranks, or as `device_mesh` says. Remove it.",
    "device_id": "Each rank uses fabric.device. Remove it.",
    "param_init_fn": "Build the model under fabric.init_module(empty_init=True), and set-up initialises it.",
    "use_orig_params": "FSDP2 always keeps the original parameters. Remove it.",
    "sync_module_states": "All ranks always start from rank 0's weights. Remove it.",
}


class FSDPStrategy(Strategy):
    """Parameters, gradients and optimizer state are divided among the ranks.

    Args:
        auto_wrap_policy: The blocks that are gathered one at a time: a set of classes, a function of a module, or
            one of torch's policies. By default the model's repeated blocks.
        activation_checkpointing_policy: The blocks whose activations are recomputed in backward, in the same forms.
        sharding_strategy: `"FULL_SHARD"`; `"SHARD_GRAD_OP"`, which keeps parameters gathered from forward to
            backward; `"HYBRID_SHARD"`, which shards within groups and replicates across them; or `"NO_SHARD"`.
        device_mesh: For `"HYBRID_SHARD"`, (replicas, shards) or a `DeviceMesh`. By default (machines, devices).
        param_dtype: The dtype that parameters are gathered and computed in. The shards keep their own. By default the
            16-bit dtype of a mixed precision, and otherwise each parameter's own.
        reduce_dtype: The dtype that gradients are reduced in. By default fp32, or fp64 for parameters that have it.
        cpu_offload: Keep the shards, and step them, on the CPU.
        state_dict_type: `"sharded"` saves a folder, and `"full"` one file.
        accumulate_unsharded: Have `no_backward_sync` skip the reduction, at the cost of whole gradients on every rank.
        limit_all_gathers: Has no effect. FSDP2 gathers at most one block ahead, which is what this asked for.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.

    Example:
        ```python
        strategy = FSDPStrategy(activation_checkpointing_policy={torch.nn.TransformerEncoderLayer})
        fabric = Fabric(strategy=strategy, precision="bf16-mixed")
        ```
    """

    name = "fsdp"
    shards_model = True

    def __init__(
        self,
        *,
        auto_wrap_policy: wrap_policy.Policy | None = None,
        activation_checkpointing_policy: wrap_policy.Policy | None = None,
        sharding_strategy: Any = "FULL_SHARD",
        device_mesh: tuple[int, ...] | DeviceMesh | None = None,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        cpu_offload: Any = False,
        state_dict_type: str = "sharded",
        accumulate_unsharded: bool = False,
        limit_all_gathers: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: str = "popen",
        **unknown: Any,
    ) -> None:
        if (classes := unknown.pop("activation_checkpointing", None)) is not None:
            if activation_checkpointing_policy is not None:
                raise ConfigError("Give activation_checkpointing or activation_checkpointing_policy, but not both.")
            activation_checkpointing_policy = classes
        if (mixed_precision := unknown.pop("mixed_precision", None)) is not None:
            if param_dtype or reduce_dtype:
                raise ConfigError("Give mixed_precision, or param_dtype and reduce_dtype, but not both.")
            param_dtype, reduce_dtype = _dtypes_of(mixed_precision)
        if hasattr(unknown.get("backward_prefetch"), "name"):
            unknown["backward_prefetch"] = unknown["backward_prefetch"].name
        self._take_lightnings_arguments(unknown, _HINTS, _IMPLIED)
        super().__init__(process_group_backend, timeout, start_method)
        self._wrap_policy = wrap_policy.check_policy("auto_wrap_policy", auto_wrap_policy)
        self._checkpoint_policy = wrap_policy.check_policy(
            "activation_checkpointing_policy", activation_checkpointing_policy
        )
        # These two may be given as the older FSDP's ShardingStrategy and CPUOffload.
        sharding_strategy = getattr(sharding_strategy, "name", sharding_strategy)
        self.sharding_strategy = choose("sharding_strategy", sharding_strategy, _SHARDING_STRATEGIES)
        self.cpu_offload = self.offloads_to_cpu = bool(getattr(cpu_offload, "offload_params", cpu_offload))
        self.sharded_checkpoints = choose("state_dict_type", state_dict_type, ("sharded", "full")) == "sharded"
        self._given_mesh, self.accumulate_unsharded = device_mesh, accumulate_unsharded
        self.param_dtype = _float_dtype("param_dtype", param_dtype)
        self.reduce_dtype = _float_dtype("reduce_dtype", reduce_dtype)

    @override
    def check_settings(self) -> None:
        precision = self.precision
        for name, dtype in (("param_dtype", self.param_dtype), ("reduce_dtype", self.reduce_dtype)):
            if dtype == torch.float16 and not precision.scales_loss:
                raise ConfigError(
                    f"{name}=torch.float16 needs a loss scale, which precision={precision.precision!r} does not have. "
                    "Use torch.bfloat16, or precision='16-mixed'."
                )
        allowed = (None, precision.dtype, torch.float32) if precision.mixed else (None, precision.dtype)
        if self.param_dtype not in allowed and precision.precision != "32-true":
            raise ConfigError(
                f"param_dtype={self.param_dtype} contradicts precision={precision.precision!r}, which computes in "
                f"{precision.dtype}. Make them agree."
            )

    @override
    def mesh_axes(self) -> Sequence[Axis]:
        size = self.world_size
        replicas = {"HYBRID_SHARD": self.ranks.num_nodes, "NO_SHARD": size}.get(self.sharding_strategy)
        shape: tuple[int, ...] = (replicas, size // replicas) if replicas else (size,)
        if self._given_mesh is not None:
            given = tuple(self._given_mesh.shape if isinstance(self._given_mesh, DeviceMesh) else self._given_mesh)
            if len(given) != len(shape) or math.prod(given) != size:
                raise ConfigError(
                    f"device_mesh={given} does not fit {self.sharding_strategy} on {size} ranks. Give "
                    "sharding_strategy='HYBRID_SHARD' and (replicas, shards), whose product is the number of ranks."
                )
            shape = given
        if len(shape) == 1:
            return [Axis("shard", shape[0])]
        return [Axis("replicate", shape[0]), Axis("shard", shape[1])]

    @override
    def make_mesh(self) -> Mesh:
        if isinstance(self._given_mesh, DeviceMesh):
            return Mesh(self.comm, self.mesh_axes(), self._given_mesh)
        return super().make_mesh()

    @override
    def parallelize(self, module: nn.Module) -> nn.Module:
        self._checkpoint_activations(module)
        self._shard_blocks(module, self.device_mesh)
        return module

    def _checkpoint_activations(self, module: nn.Module) -> None:
        recompute = partial(checkpoint, use_reentrant=False)
        wrap_policy.apply_activation_checkpointing(module, self._checkpoint_policy, recompute)

    def _shard_blocks(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        before_each: Callable[[nn.Module], None] | None = None,
        own_meshes: Mapping[nn.Module, DeviceMesh] | None = None,
    ) -> None:
        """Apply `fully_shard` to each block, and then to what is left of the module.

        The modules in `own_meshes` are blocks whatever the policy says, and have no others inside them.
        """
        own_meshes = own_meshes or {}
        taken = {inner for block in own_meshes for inner in block.modules()}
        blocks = [block for block in wrap_policy.blocks_to_shard(module, self._wrap_policy) if block not in taken]
        split_for_fsdp(module, self.root_device)
        wrap_policy.make_contiguous(module)
        options: dict[str, Any] = {}
        if self.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.accelerator.pins_memory)
        if self.sharding_strategy in ("SHARD_GRAD_OP", "NO_SHARD"):
            options["reshard_after_forward"] = False
        replicated: set[nn.Parameter] = set()
        done: set[nn.Parameter] = set()
        for block in (*own_meshes, *blocks, module):
            if before_each is not None:
                before_each(block)
            own = [parameter for parameter in block.parameters() if parameter not in done]
            replicated |= _unshardable(own)
            for parameter in replicated:
                if not parameter.is_meta and not is_sharded(parameter):
                    parameter.data = parameter.data.to(self.root_device)
            options["mp_policy"] = self._dtype_policy(block, set(own) - replicated)
            options["mesh"] = own_meshes.get(block, mesh)
            options["shard_placement_fn"] = partial(shard_dimension, ranks=options["mesh"].shape[-1])
            # This also moves the block, so that the device never holds the whole model.
            fully_shard(block, ignored_params=replicated, **options)
            done.update(block.parameters())

    def _dtype_policy(self, block: nn.Module, parameters: set[nn.Parameter]) -> MixedPrecisionPolicy:
        """The dtypes for a block that is about to be sharded, and has these parameters to itself."""
        precision, param_dtype, reduce_dtype = self.precision, self.param_dtype, self.reduce_dtype
        if precision.mixed and param_dtype is None and _can_gather_in_16_bits(block, parameters):
            param_dtype = precision.dtype
        elif not precision.mixed and precision.precision != "32-true":
            param_dtype = None  # the weights have their dtype, or are in fp32 on purpose
        gathered = {param_dtype or parameter.dtype for parameter in parameters}
        if reduce_dtype is None and torch.float64 not in gathered and not gathered.isdisjoint(HALF_DTYPES):
            reduce_dtype = torch.float32
        # Under autocast a block's inputs stay as they are. Without it, they must match the gathered weights.
        casts_inputs = not precision.mixed and precision.cast_inputs is not False
        return MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=casts_inputs)

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        return DTensorGradSync(module, self.mesh, self.accumulate_unsharded)


def _dtypes_of(mixed_precision: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The `param_dtype` and `reduce_dtype` of torch's `MixedPrecision` or `MixedPrecisionPolicy`."""
    if not hasattr(mixed_precision, "param_dtype"):
        raise ConfigError(
            f"mixed_precision={mixed_precision!r} is not valid. "
            "Pass `precision` to Fabric, and param_dtype and reduce_dtype to this strategy."
        )
    for name in ("buffer_dtype", "output_dtype", "keep_low_precision_grads"):
        if (value := getattr(mixed_precision, name, None)) not in (None, False, torch.float32):
            raise ConfigError(
                f"mixed_precision has {name}={value}, but only parameters and their reduction can have another dtype. "
                "Remove it, or pass a true `precision` to Fabric."
            )
    return mixed_precision.param_dtype, mixed_precision.reduce_dtype


def _float_dtype(name: str, value: Any) -> torch.dtype | None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise ConfigError(f"{name}={value!r} is not valid. Give a floating-point dtype, such as torch.bfloat16.")
    return value


def _can_gather_in_16_bits(block: nn.Module, parameters: set[nn.Parameter]) -> bool:
    """False if one of the parameters is of a kind that autocast would never cast."""
    if any(parameter.dtype == torch.float64 for parameter in parameters):
        return False
    if torch.__version__ < "2.13" and not all(parameter.is_floating_point() for parameter in parameters):
        return False  # FSDP would cast integers too
    return not any(_has_spectral_norm(layer) and parameters & set(layer.parameters()) for layer in block.modules())


def _has_spectral_norm(layer: Any) -> bool:
    """In either of torch's forms, it multiplies the weight with fp32 buffers before the layer runs."""
    if parametrize.is_parametrized(layer):
        return next(layer.parametrizations.buffers(), None) is not None
    return hasattr(layer, "weight_u")


def _unshardable(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """Those of a block that FSDP cannot take: scalars, complex ones, and trained ones of all but the main dtype."""
    found = {parameter for parameter in parameters if parameter.dim() == 0 or parameter.is_complex()}
    trained = [parameter for parameter in parameters if parameter.requires_grad and parameter not in found]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in trained:
        sizes[parameter.dtype] += parameter.numel()
    return found | {parameter for parameter in trained if parameter.dtype != sizes.most_common(1)[0][0]}
