"""Tensor parallelism, alone or with FSDP: the user's function of a model and a mesh says how."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric._parallel.mesh import Axis
from fabric.errors import ConfigError
from fabric.strategies.strategy import Strategy


class ModelParallelStrategy(Strategy):
    """Lays the ranks out as a mesh with the axes `"data_parallel"` and `"tensor_parallel"`.

    The ranks of one tensor-parallel group get the same batches, and from set-up on the same random state.
    Gradients are averaged over the data-parallel axis, by FSDP where the function applies it and otherwise here.

    Args:
        parallelize_fn: Called at set-up with the model and the `DeviceMesh`. Returns the model. It may
            swap layers, and may return the model compiled.
        data_parallel_size: By default what the other axis leaves, or the number of machines.
        tensor_parallel_size: By default what the other axis leaves.
        save_distributed_checkpoint: Save a folder of shards rather than one file.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.

    Example:
        ```python
        def parallelize(model, mesh):
            return parallelize_module(model, mesh["tensor_parallel"], {"up": ColwiseParallel()})

        fabric = Fabric(devices=4, strategy=ModelParallelStrategy(parallelize, tensor_parallel_size=2))
        ```
    """

    name = "model_parallel"
    shards_model = True

    def __init__(
        self,
        parallelize_fn: Callable[[Any, DeviceMesh], Any],
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        *,
        start_method: str = "popen",
        **unknown: Any,
    ) -> None:
        self._take_lightnings_arguments(unknown)
        super().__init__(process_group_backend, timeout, start_method)
        self._parallelize_fn, self.sharded_checkpoints = parallelize_fn, save_distributed_checkpoint
        self._data_size = _size("data_parallel_size", data_parallel_size)
        self._tensor_size = _size("tensor_parallel_size", tensor_parallel_size)

    @override
    def mesh_axes(self) -> Sequence[Axis]:
        data, tensor = self._data_size, self._tensor_size
        if data is None:
            data = self.ranks.num_nodes if tensor is None else self.world_size // tensor
        if tensor is None:
            tensor = self.world_size // data
        if data * tensor != self.world_size:
            raise ConfigError(
                f"data_parallel_size={data} times tensor_parallel_size={tensor} is not the job's {self.world_size} "
                "ranks. Change one of them, or `devices`."
            )
        return [Axis("data_parallel", data), Axis("tensor_parallel", tensor, splits_batch=False)]

    @override
    def parallelize(self, module: nn.Module) -> nn.Module:
        return self._parallelize_fn(module, self.device_mesh)


def _size(name: str, value: int | str) -> int | None:
    return None if value == "auto" else whole_number(name, value)
