"""Data parallelism on XLA: a process for each chip, and in it a thread for each of the chip's devices."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from torch import nn
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._comm.join import xla
from fabric._core.config.ranks import Ranks
from fabric._core.config.settings import choose
from fabric._core.process import exit_hooks
from fabric._launch.detect import current_rank
from fabric._launch.detect.cluster import LAUNCH, LOOPBACK, Cluster, detect
from fabric._launch.start.from_script import is_interactive
from fabric._parallel.grad_sync import AllReduceGradSync, GradSync
from fabric.accelerators import Accelerator
from fabric.accelerators.xla import XLAAccelerator, device_kind
from fabric.errors import ConfigError, LaunchError
from fabric.strategies.strategy import COPY_FABRICS, Strategy

T = TypeVar("T")
_replica = threading.local()
"""In a replica's thread: its `device`, `cluster` and `comm`, and whether it `shares_process` with other replicas."""


class XLAStrategy(Strategy):
    """Every XLA device of the machine, or of the pod, holds the whole model. Needs `launch(function)`.

    Args:
        sync_module_states: Give every replica rank 0's weights at set-up.
        timeout: How long a rank waits on the host for a slow one. 30 minutes by default.
        start_method: `"spawn"`, `"fork"` or `"forkserver"`. By default fork in a notebook, and otherwise spawn.

    Example:
        ```python
        Fabric(accelerator="xla", strategy=XLAStrategy()).launch(train)
        ```
    """

    name = "xla"
    accelerator: XLAAccelerator

    def __init__(
        self,
        *,
        sync_module_states: bool = True,
        timeout: timedelta | None = None,
        start_method: str | None = None,
        **unknown: Any,
    ) -> None:
        self._take_lightnings_arguments(unknown)
        super().__init__(timeout=timeout)
        self.sync_module_states = sync_module_states
        start_method = start_method or ("fork" if is_interactive() else "spawn")
        self.start_method = choose("start_method", start_method, ("spawn", "fork", "forkserver"))

    @override
    def check_settings(self) -> None:
        count, hosts = len(self.parallel_devices), pod_hosts()
        if self.world_size == 1:
            self.start_method = "popen"
            return
        check_all_devices(self)
        if self.ranks.num_nodes not in (1, len(hosts)):
            raise ConfigError(
                f"num_nodes={self.ranks.num_nodes} was asked for, but the XLA runtime has {len(hosts)} machine(s). "
                "Leave it out: a pod is found by itself."
            )
        self.ranks = Ranks.on_node(0, count, 0, len(hosts))

    @override
    def spawn(self, task: Callable[[], T]) -> T:
        import torch_xla
        from torch_xla._internal import tpu

        if torch_xla._XLAC._xla_runtime_is_initialized():
            raise LaunchError(
                "XLA has already started in this process, so the replicas cannot have its devices. Restart the "
                "process or kernel, and keep every XLA tensor and call inside the launched function."
            )
        processes = tpu.num_local_processes() if device_kind() == "TPU" else 1
        from fabric._launch.start import from_function

        return from_function.run(partial(_run_replicas, task), self.start_method, processes, 1)

    @override
    def start(self, cluster: Cluster | None = None) -> None:
        if self.started or not hasattr(_replica, "cluster"):
            return super().start()
        self.parallel_devices = [_replica.device] * len(self.parallel_devices)
        if _replica.shares_process:
            self.precision.sets_default_dtype = False
            self.accelerator.ranks_are_threads = True
        return super().start(_replica.cluster)

    @override
    def supports(self, accelerator: Accelerator) -> bool:
        return accelerator.name == "xla"

    @override
    def connect(self, cluster: Cluster | None) -> Communicator:
        if cluster is None:
            return Communicator.local(self.root_device)
        comm = _replica.comm = xla.join(cluster, self.accelerator, self.root_device, self.timeout)
        # The runtime orders devices by its wiring. Count a machine's in that order, so that rank 0 is its first.
        ranks = cluster.ranks
        nodes = comm.all_gather_object(ranks.node_rank)
        self.ranks = replace(ranks, local_rank=nodes[: ranks.global_rank].count(ranks.node_rank))
        return comm

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        return AllReduceGradSync(module, self.comm)


def pod_hosts() -> list[str]:
    """The machines of the pod, or just this one."""
    if device_kind() != "TPU":
        return [LOOPBACK]
    from torch_xla._internal import tpu

    return tpu.get_worker_ips()


def check_all_devices(strategy: Strategy) -> None:
    """Raise unless the strategy has been given every device, in order."""
    indices, present = [device.index for device in strategy.parallel_devices], XLAAccelerator.auto_device_count()
    if indices != list(range(present)):
        raise ConfigError(
            f"strategy={strategy.name!r} was given the devices {indices}, but XLA joins all {present} or none. "
            "Use devices='auto', or devices=1 with strategy='auto'."
        )


def _run_replicas(task: Callable[[], T]) -> T | None:
    """Start the runtime in this process, and run a copy of `task` on each of its devices."""
    import torch_xla
    from torch_xla import runtime
    from torch_xla._internal import pjrt

    process, hosts, host = detect(), pod_hosts(), runtime.host_index()  # the next lines change what that reads
    assert process is not None
    pjrt.initialize_multiprocess(process.ranks.local_rank, process.ranks.local_size)
    count, results = runtime.addressable_device_count(), []
    address, port = (LOOPBACK, process.port) if len(hosts) == 1 else (hosts[0], xla.POD_PORT)

    def run(index: int, task: Callable[[], T]) -> None:
        try:
            _replica.device, _replica.shares_process = torch_xla.device(index), count > 1
            rank, local = runtime.global_ordinal(), (runtime.local_ordinal(), runtime.local_device_count())
            ranks = Ranks(rank, runtime.world_size(), *local, host, len(hosts))
            current_rank.set_ranks(ranks)
            _replica.cluster = Cluster(LAUNCH, ranks, address, port)
            try:
                results.append(task())
            except SystemExit as exit:
                if exit.code:
                    raise
            _replica.comm.wait_checks()
            torch_xla.sync(wait=True)  # the process must not end before its part of the last collective
            _replica.comm.watchdog.close()
        except BaseException as error:
            exit_hooks.die(error)  # the other threads may be waiting for this one, where nothing can reach them

    tasks = [copy.deepcopy(task, {id(COPY_FABRICS): COPY_FABRICS}) for _ in range(1, count)]
    threads = [threading.Thread(target=run, args=pair, daemon=True) for pair in enumerate(tasks, 1)]
    for thread in threads:
        thread.start()
    run(0, task)  # here, where signals are delivered
    for thread in threads:
        thread.join()
    return next((result for result in results if result is not None), None)
