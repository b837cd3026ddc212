"""The base of all strategies: a process's place in its job, and the defaults of plain data parallelism."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from typing_extensions import Self, override

from fabric._comm.communicator import DEFAULT_TIMEOUT, Communicator
from fabric._comm.join import group
from fabric._core.config.lightning_hints import STRATEGY_ATTRIBUTES, STRATEGY_HOOKS, with_hints
from fabric._core.config.ranks import Ranks
from fabric._core.config.settings import choose, refuse_arguments
from fabric._core.process.log import logger
from fabric._core.tensors import shards, tree
from fabric._launch.detect import current_rank
from fabric._launch.detect.cluster import LAUNCH, Cluster
from fabric._parallel.grad_sync import AllReduceGradSync, GradSync
from fabric._parallel.mesh import Axis, Mesh
from fabric._parallel.optimizers.step import OptimizerStep
from fabric._parallel.randomness.rank_random import RankRandom
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError, UsageError
from fabric.plugins.precision.precision import Precision

T = TypeVar("T")

LIGHTNING_HINTS = {
    "accelerator": "Pass it to Fabric.",
    "parallel_devices": "Pass `devices` to Fabric.",
    "precision": "Pass it to Fabric.",
    "cluster_environment": "Pass it to Fabric, in `plugins`.",
    "checkpoint_io": "Pass an fsspec URL as the path of a checkpoint.",
}
"""What to do in place of the arguments that all of Lightning's strategies take."""
COPY_FABRICS = object()
"""In the memo of a deep copy, it asks for new Fabrics. A copy otherwise shares them."""
_PASSED_TO_FABRIC = ("accelerator", "parallel_devices", "precision", "cluster_environment")


@with_hints(STRATEGY_HOOKS | STRATEGY_ATTRIBUTES)
class Strategy:
    """How a model is divided among ranks. Subclassing is provisional: methods may be added or changed.

    By itself it is data parallelism over torch's process group, with gradients averaged after backward. A subclass
    says only what differs: mostly its `mesh_axes`, and how to `parallelize` a module.

    Args:
        process_group_backend: By default the device's own, such as `"nccl"` on CUDA and `"gloo"` on the CPU.
        timeout: How long a rank waits for a slow one. 30 minutes by default.
        start_method: `"popen"` runs the script again for each rank. `"spawn"`, `"fork"` and `"forkserver"` need
            `launch(function)`.

    Example:
        ```python
        class ShardEverything(Strategy):
            name = "shard_everything"
            shards_model = True

            def parallelize(self, module):
                return fully_shard(module, mesh=self.device_mesh)
        ```
    """

    name = "custom"
    """What the start-up line, errors and checkpoints call it."""
    shards_model = False
    """Whether a rank holds only part of the model, as DTensors, so that `forward` communicates."""
    sharded_checkpoints = False
    """Whether a checkpoint is a folder to which every rank writes, rather than one file."""
    sync_module_states = True
    """Whether set-up gives every rank the weights of rank 0."""
    offloads_to_cpu = False
    """Whether shards are kept on the CPU."""
    replicas_differ = False
    """Whether ranks hold different weights between steps."""

    is_single_device = False
    """Whether it runs in this process alone, even inside a larger job."""
    trains_on_all_ranks = True
    """False if `for_models` is another strategy."""
    is_detached = False
    """Whether it was unpickled from a running job, and so cannot start."""
    stands_for: str | None = None
    """What the user has asked for, if this strategy takes its place."""

    # Defaults, so that a subclass need not call the constructor.
    process_group_backend: str | None = None
    timeout = DEFAULT_TIMEOUT
    start_method = "popen"
    fabric_arguments: Mapping[str, Any] = {}
    """The settings of the Fabric that were given to this constructor, as Lightning allows."""

    # Set by `bind`.
    accelerator: Accelerator
    precision: Precision
    parallel_devices: list[torch.device]
    ranks: Ranks
    cluster: Cluster | None = None
    _devices_in: Callable[[Cluster], list[torch.device]] | None = None

    # Set by `start`.
    _comm: Communicator | None = None
    _mesh: Mesh

    def __init__(
        self, process_group_backend: str | None = None, timeout: timedelta | None = None, start_method: str = "popen"
    ) -> None:
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ConfigError(f"timeout={timeout!r} is not valid. Give a timedelta, such as timedelta(minutes=30).")
        self.process_group_backend = process_group_backend
        self.timeout = timeout or DEFAULT_TIMEOUT
        self.start_method = choose("start_method", start_method, ("popen", "spawn", "fork", "forkserver"))

    def _take_lightnings_arguments(
        self, given: Mapping[str, Any], hints: Mapping[str, str] = {}, implied: Mapping[str, Any] = {}
    ) -> None:
        """Keep the arguments that are the Fabric's, and refuse the rest.

        One that has a hint is accepted if it is None, or has the value in `implied`, which is what happens anyway.
        """
        hints = {**LIGHTNING_HINTS, **hints}
        self.fabric_arguments = {name: given[name] for name in _PASSED_TO_FABRIC if given.get(name) is not None}
        refused = {
            name: value
            for name, value in given.items()
            if name not in _PASSED_TO_FABRIC and not (name in hints and value in (None, implied.get(name)))
        }
        refuse_arguments(type(self).__name__, refused, hints)

    # What a subclass may override

    def supports(self, accelerator: Accelerator) -> bool:
        """Whether it can run on this kind of device. XLA has strategies of its own, and MPS has no collectives."""
        return accelerator.name not in ("xla", "mps")

    def check_settings(self) -> None:
        """Raise if the Fabric's devices or precision do not suit this strategy. No rank has started yet."""

    def mesh_axes(self) -> Sequence[Axis]:
        """How the ranks are laid out. By default along one axis, `"data"`."""
        return [Axis("data", self.world_size)]

    def parallelize(self, module: nn.Module) -> nn.Module:
        """Shard or wrap a module that has rank 0's weights, and return it. Optimizers follow its new parameters."""
        return module

    def grad_sync(self, module: nn.Module) -> GradSync:
        """How the gradients of a parallelized module are reduced."""
        if self.shards_model:
            from fabric._parallel.sharded.grad_sync import DTensorGradSync

            return DTensorGradSync(module, self.mesh)
        return AllReduceGradSync(module, self.mesh.gradient_comm)

    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        """How an optimizer's step is taken."""
        if self.shards_model:
            from fabric._parallel.sharded.optimizer_step import DTensorStep

            return DTensorStep(optimizer)
        return OptimizerStep(optimizer)

    def connect(self, cluster: Cluster | None) -> Communicator:
        """Meet the other ranks. `cluster` is None for a process that no launcher has started."""
        backend = self.process_group_backend or self.accelerator.backend
        # A launcher may show each process a single GPU of its own, which all of them then call 0.
        shares_indices = cluster is None or self.accelerator.auto_device_count() > 1
        if backend == "nccl" and shares_indices and len(set(self.parallel_devices)) < len(self.parallel_devices):
            raise ConfigError(
                f"devices={[device.index for device in self.parallel_devices]} names a GPU twice, which NCCL refuses. "
                "Name each once, or pass process_group_backend='gloo' to the strategy."
            )
        return group.join(cluster or Cluster(LAUNCH, Ranks()), self.root_device, backend, self.timeout)

    def make_mesh(self) -> Mesh:
        """Make the process groups, once the ranks have met."""
        mesh = Mesh(self.comm, self.mesh_axes())
        if self.shards_model:
            mesh.device_mesh()  # now, while all ranks are here
        return mesh

    def spawn(self, task: Callable[[], T]) -> T:
        """Run `task` in a new process for each rank of this machine, and return the first one's result."""
        from fabric._launch.start import from_function

        ranks = self.ranks
        return from_function.run(
            task, self.start_method, ranks.local_size, ranks.num_nodes, device_type=self.root_device.type
        )

    def describe(self) -> str:
        """What the job runs on, for the start-up line."""
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size} ranks"
        machines = f" across {self.ranks.num_nodes} machines" if self.ranks.num_nodes > 1 else ""
        return (
            f"{ranks} on {self.accelerator.name}{machines}, {self.describe_layout()} over {self.comm.name}, "
            f"{self.precision.precision}"
        )

    def describe_layout(self) -> str:
        """The part of the start-up line that says how the model is divided."""
        return f"{self.name} (in place of {self.stands_for})" if self.stands_for else self.name

    def context_parallel(self, data: T, dim: int) -> AbstractContextManager[T]:
        """See `Fabric.context_parallel`. By default sequences are not split."""
        return nullcontext(data)

    def check_can_save(self) -> None:
        """Raise if a checkpoint that is taken now could not be resumed."""

    def local_shards(self, tensor: Tensor) -> list[tuple[shards.ShardBounds, Tensor]] | None:
        """The shards of a tensor that this rank holds, for a sharded checkpoint. None if it is not sharded."""
        if not shards.is_sharded(tensor):
            return None
        return [(shards.shard_bounds(tensor), shards.to_local(tensor).detach())]

    # What the Fabric calls

    def bind(
        self,
        accelerator: Accelerator,
        precision: Precision,
        devices: list[torch.device],
        num_nodes: int,
        cluster: Cluster | None,
        devices_in: Callable[[Cluster], list[torch.device]] | None = None,
    ) -> None:
        """Take the job's settings. Touches no device. `devices_in` chooses again, once a guessed layout is known."""
        if hasattr(self, "ranks"):
            raise ConfigError(f"This {type(self).__name__} belongs to another Fabric. Make a new one for each.")
        if not self.supports(accelerator):
            sharded = ", or 'xla_fsdp' to shard" if accelerator.name == "xla" else ""
            raise ConfigError(f"strategy={self.name!r} cannot run on {accelerator.name}. Use strategy='auto'{sharded}.")
        precision.check_hooks()
        for hook, fix in STRATEGY_HOOKS.items():
            if hasattr(type(self), hook):
                raise ConfigError(f"{type(self).__name__}.{hook} would never be called. Remove it. {fix}")
        if precision.device_type not in (None, devices[0].type):  # another Fabric uses it on another device
            precision = copy.copy(precision)
        precision.device_type = devices[0].type
        self.accelerator, self.precision = accelerator, precision
        self.parallel_devices, self.cluster, self._devices_in = devices, cluster, devices_in
        node_rank = int(os.environ.get("NODE_RANK", 0)) if num_nodes > 1 else 0
        self.ranks = cluster.ranks if cluster else Ranks.on_node(0, len(devices), node_rank, num_nodes)
        self.check_settings()

    def start(self, cluster: Cluster | None = None) -> None:
        """Select the device, meet the other ranks and make the mesh. Later calls do nothing."""
        if self._comm is not None:
            return
        self.cluster = cluster = cluster or self.cluster
        if cluster is None and self.world_size > 1:
            raise UsageError(
                f"This Fabric is for {self.world_size} ranks, which have not been started. "
                "Call fabric.launch() first, or start the script with `fabric run`."
            )
        if cluster is not None and cluster.partial_layout is not None and self._devices_in is not None:
            from fabric._comm.join.layout import with_true_layout

            self.cluster = cluster = with_true_layout(cluster, self.timeout)
            self.ranks, self.parallel_devices = cluster.ranks, self._devices_in(cluster)
            self.check_settings()
        if cluster is not None:
            self.ranks = cluster.ranks
            os.environ.update(cluster.environment())
        if (selected := self.accelerator.select(self.root_device)) is not None:  # its runtime numbers it otherwise
            self.parallel_devices = [selected] * len(self.parallel_devices)
        self._comm = self.connect(cluster)
        self._comm.supports_float64 = self.accelerator.supports_float64
        if self.world_size > 1:
            current_rank.set_ranks(self.ranks)
        self._mesh = self.make_mesh()
        if self.is_global_zero:
            _log_once(self.describe(), os.getpid())

    def for_models(self) -> "Strategy":
        """The strategy of the ranks that set up and train models together. That is this one, unless only some do."""
        return self

    def __copy__(self) -> Self:
        """A shallow copy shares the connections."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Connections cannot be pickled or deep-copied, so once there are any, the result only describes the job."""
        if not self.started:
            return super().__reduce_ex__(protocol)
        names = ("name", "shards_model", "accelerator", "precision", "parallel_devices", "ranks")
        fields = {name: getattr(self, name) for name in names}
        return _DetachedStrategy, (), fields | {"_data_ranks": (self.data_rank, self.data_world_size)}

    @property
    def started(self) -> bool:
        """Whether this process has met the other ranks."""
        return self._comm is not None

    @property
    def comm(self) -> Communicator:
        """The communicator of all ranks."""
        if self._comm is None:
            self.start()
        assert self._comm is not None
        return self._comm

    @functools.cached_property
    def rank_random(self) -> RankRandom:
        """Decides when this rank draws random numbers of its own."""
        return RankRandom(self.mesh, self.accelerator) if self.trains_on_all_ranks else self.for_models().rank_random

    @property
    def mesh(self) -> Mesh:
        """This rank's place among the `mesh_axes`."""
        self.start()
        return self._mesh

    @property
    def device_mesh(self) -> DeviceMesh:
        """torch's `DeviceMesh` with the `mesh_axes`. Its process groups have this strategy's timeout."""
        return self.mesh.device_mesh()

    @property
    def data_rank(self) -> int:
        """Which part of each global batch this rank takes."""
        return self.for_models().mesh.data_rank

    @property
    def data_world_size(self) -> int:
        """Into how many parts each global batch is split."""
        return self.for_models().mesh.data_world_size

    @property
    def data_group(self) -> Any:
        """The process group of one rank for each part of the batch, this one among them."""
        return self.for_models().mesh.data_group()

    @property
    def root_device(self) -> torch.device:
        """This rank's device."""
        return self.parallel_devices[self.local_rank]

    @property
    def global_rank(self) -> int:
        """This process's index in the job."""
        return self.ranks.global_rank

    @property
    def local_rank(self) -> int:
        """This process's index on its machine."""
        return self.ranks.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's index in the job."""
        return self.ranks.node_rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.ranks.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    def barrier(self, name: str | None = None) -> None:
        """See `Fabric.barrier`."""
        self.accelerator.wait(self.root_device)
        self.comm.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        """See `Fabric.broadcast`."""
        return self.comm.broadcast(obj, src)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False) -> Any:
        """See `Fabric.all_reduce`."""
        comm = self.comm.for_group(group)
        counts = group is not None or self._mesh.first_partners[comm.rank] == comm.rank
        return comm.all_reduce(tensor, reduce_op, counts, sync_grads)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """See `Fabric.all_gather`."""
        return self.comm.for_group(group).all_gather(tensor, sync_grads)

    def gather(self, data: Any, group: Any = None, pad_value: float | None = None) -> Any:
        """See `Fabric.gather`."""
        comm = self.comm.for_group(group)
        return comm.gather(data, pad_value, self._mesh.first_partners if group is None else None)

    # Lightning's. The attributes are cached so that a subclass can assign its own.

    @functools.cached_property
    def num_nodes(self) -> int:
        """The number of machines."""
        return self.ranks.num_nodes

    @functools.cached_property
    def num_processes(self) -> int:
        """The number of ranks on this machine."""
        return self.ranks.local_size

    @functools.cached_property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The arguments of a `DistributedSampler` for this rank."""
        return {"num_replicas": self.data_world_size, "rank": self.data_rank}

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether `decision` is true on all ranks or, with `all=False`, on any."""
        if all:
            return not self.comm.any("reduce_boolean_decision", not decision)
        return self.comm.any("reduce_boolean_decision", bool(decision))

    def batch_to_device(self, batch: T, device: torch.device | None = None) -> T:
        """Move a nested collection to a device, by default this rank's."""
        return tree.move(batch, device or self.root_device)


class _DetachedStrategy(Strategy):
    """What a running strategy becomes in a pickle. It knows its ranks and device, and cannot reach other ranks."""

    is_detached = True
    _data_ranks: tuple[int, int]

    @property
    @override
    def data_rank(self) -> int:
        return self._data_ranks[0]

    @property
    @override
    def data_world_size(self) -> int:
        return self._data_ranks[1]

    @override
    def start(self, cluster: Cluster | None = None) -> NoReturn:
        raise UsageError(
            "This Fabric was unpickled, as in a loader worker. It knows its ranks, but cannot reach the others, so it "
            "cannot launch, set up, save or run collectives. Use the original Fabric, in the rank's own process."
        )


@functools.cache
def _log_once(line: str, process: int) -> None:
    """A second Fabric in the same job has nothing new to say."""
    logger.info(line)
