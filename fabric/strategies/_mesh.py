"""Data, tensor, context and expert parallelism in any combination, by naming their sizes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from typing_extensions import override

from fabric._core.config import mesh_sizes
from fabric._core.process.log import logger
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Axis, Mesh
from fabric._parallel.tensor.plan import Plan, check_plan
from fabric._parallel.tensor.split import TensorParallel, TensorParallelGradSync
from fabric.errors import ConfigError, UsageError
from fabric.strategies.fsdp import FSDPStrategy

if TYPE_CHECKING:
    from fabric._parallel.context.split import ContextParallel
    from fabric._parallel.experts.find import ExpertModules
    from fabric._parallel.experts.split import ExpertParallel

T = TypeVar("T")


class MeshStrategy(FSDPStrategy):
    """Lays the ranks out along four axes, whose sizes multiply to the number of ranks.

    One size may be -1, for the ranks that are left. Text such as `strategy="tensor=2,context=2"` means the same.

    Args:
        replicate: How many copies of the model train on different batches, as under DDP.
        shard: Among how many ranks, with different batches, FSDP divides each copy. By default the ranks that are left.
        tensor: Among how many ranks each layer's computation is divided.
        context: Among how many ranks `fabric.context_parallel` divides each sequence. FSDP shards over these too.
        expert: Among how many ranks each layer's experts are divided. It adds no ranks, and must divide those of
            `shard`, `context` and `tensor`. Left at 1, the ranks of `tensor` divide a model's experts.
        tensor_plan: Maps patterns of module names to `"colwise"`, `"rowwise"` or one of torch's `ParallelStyle`s.
            A transformers model needs none.
        expert_modules: The modules that hold experts: a set of classes, or of patterns of module names.
            A transformers model needs none.
        **options: Those of `FSDPStrategy`, except `device_mesh`.

    Example:
        ```python
        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        fabric = Fabric(devices=8, strategy=MeshStrategy(tensor=2, context=2, tensor_plan=plan))
        ```
    """

    def __init__(
        self,
        *,
        replicate: int = 1,
        shard: int | None = None,
        tensor: int = 1,
        context: int = 1,
        expert: int = 1,
        tensor_plan: Plan | None = None,
        expert_modules: "ExpertModules | type[nn.Module] | str | None" = None,
        **options: Any,
    ) -> None:
        for name in options:
            mesh_sizes.refuse_unsupported_axis(name)
        super().__init__(**options)
        if self._given_mesh is not None or self.sharding_strategy in ("HYBRID_SHARD", "NO_SHARD"):
            given = "device_mesh" if self._given_mesh is not None else f"sharding_strategy={self.sharding_strategy!r}"
            raise ConfigError(f"MeshStrategy does not take {given}. Say the same with `replicate` and `shard`.")
        given_sizes = {"replicate": replicate, "context": context, "tensor": tensor, "expert": expert}
        self._sizes = mesh_sizes.check_sizes(given_sizes if shard is None else given_sizes | {"shard": shard})
        self._tensor_plan = None if tensor_plan is None else check_plan(tensor_plan)
        self._expert_modules = None
        if expert_modules is not None:
            from fabric._parallel.experts.find import check_expert_modules

            self._expert_modules = check_expert_modules(expert_modules)
        self.name = mesh_sizes.show_sizes(self._sizes)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis in this job."""
        return mesh_sizes.fit_sizes(self._sizes, self.world_size)

    @override
    def check_settings(self) -> None:
        super().check_settings()
        tensor, per_machine = self.sizes["tensor"], self.ranks.local_size
        if per_machine % tensor and self.is_global_zero:
            logger.info(
                f"tensor={tensor} does not divide the {per_machine} rank(s) of a machine, so every layer will wait "
                "for the network. Choose a size that does, and use `shard` across machines."
            )

    @override
    def mesh_axes(self) -> Sequence[Axis]:
        sizes = self.sizes
        return [
            Axis("replicate", sizes["replicate"]),
            Axis("shard", sizes["shard"]),
            Axis("context", sizes["context"], splits_batch=False, splits_sequence=True),
            Axis("tensor", sizes["tensor"], splits_batch=False),
        ]

    @override
    def make_mesh(self) -> Mesh:
        mesh = super().make_mesh()
        # FSDP wants one axis to shard over, and a parameter's two meshes must be slices of one.
        merged = {"replicate": ["replicate"], "shard": ["shard", "context"], "tensor": ["tensor"]}
        self._parameter_mesh = mesh.merged_device_mesh(merged)
        return mesh

    @cached_property
    def _context(self) -> "ContextParallel | None":
        if self.sizes["context"] == 1:
            return None
        from fabric._parallel.context.split import ContextParallel  # it imports the compiler, which is slow

        return ContextParallel(self.mesh, self.rank_random.generators)

    @property
    def _expert_axis(self) -> str:
        """The axis whose size says among how many ranks a model's experts are divided."""
        return "expert" if "expert" in self._sizes else "tensor"

    @cached_property
    def _experts(self) -> "ExpertParallel":
        from fabric._parallel.experts.split import ExpertParallel

        return ExpertParallel(self.mesh, self.sizes[self._expert_axis], self.rank_random.generators)

    def _find_experts(self, module: nn.Module) -> dict[nn.Module, str]:
        """The modules whose experts are to be divided, with their names."""
        axis, given = self._expert_axis, getattr(module, "expert_modules", self._expert_modules)
        if axis == "tensor":
            stays_whole = self.sizes["tensor"] == 1 or getattr(module, "tensor_plan", self._tensor_plan) == {}
            if stays_whole or (given is None and not any(getattr(part, "ep_plan", None) for part in module.modules())):
                return {}
        from fabric._parallel.experts.find import experts_to_split

        return experts_to_split(module, given, axis, self.sizes[axis])

    @override
    def context_parallel(self, data: T, dim: int) -> AbstractContextManager[T]:
        if self._context is None:
            return super().context_parallel(data, dim)
        return self._context.split(data, dim)

    @override
    def check_can_save(self) -> None:
        if self._context is not None and self._context.is_open:
            raise UsageError(
                "The random state cannot be saved inside fabric.context_parallel(), where each rank draws its own "
                "numbers. Save after the block."
            )

    @override
    def parallelize(self, module: nn.Module) -> nn.Module:
        sizes, mesh = self.sizes, self._parameter_mesh
        fsdp_mesh = mesh["replicate", "shard"] if sizes["replicate"] > 1 else mesh["shard"]
        experts = self._find_experts(module)
        layers = None
        if sizes["tensor"] > 1:
            layers = TensorParallel(module, mesh["tensor"], self.comm, self._tensor_plan, experts)
        for block, name in experts.items():
            self._experts.replace_forward(block, name)
        self._checkpoint_activations(module)

        def split(block: nn.Module) -> None:
            if block in experts:
                self._experts.split_parameters(block)
            elif layers is not None:
                layers.split_layers(block)

        has_fsdp_options = self.cpu_offload or self.param_dtype or self.reduce_dtype
        if layers is None or experts or fsdp_mesh.size() > 1 or has_fsdp_options:
            own_meshes = dict.fromkeys(experts, self._experts.fsdp_mesh) if experts else None
            self._shard_blocks(module, fsdp_mesh, split, own_meshes)
        else:
            split(module)
        if layers is not None:
            layers.watch_first_forward(module)
        if self._context is not None:
            self._context.add_hooks(module)
        return module

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        if self.sizes["tensor"] == 1:
            return super().grad_sync(module)
        return TensorParallelGradSync(module, self.mesh, self.accumulate_unsharded)

    @override
    def describe_layout(self) -> str:
        return "mesh " + ",".join(f"{name}={size}" for name, size in self.sizes.items())
