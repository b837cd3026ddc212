"""Running a scenario on XLA. The runtime can start once in a process, so each scenario gets a forked one."""

import functools
import os
import threading
from unittest import mock

import pytest
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd

from fabric import Fabric
from fabric._launch.start import from_function

ON_CPU = os.environ["PJRT_DEVICE"] == "CPU"


def in_fork(function, *args, devices=1):
    with mock.patch.dict(os.environ, CPU_NUM_DEVICES=str(devices)):
        return from_function.run(functools.partial(_exactly, function, *args), "fork", 1, 1)


def _exactly(function, *args):
    if not ON_CPU:  # a TPU would multiply fp32 matrices in bf16
        torch_xla.backends.set_mat_mul_precision("highest")
    return function(*args)


def run(job, call, precision):
    """`call(fabric)` on each of the job's ranks."""
    if str(precision).startswith("16"):
        pytest.skip("fp16 is refused on XLA")
    devices = job.ranks if job.devices is None else len(job.devices)
    options = {"accelerator": "xla", "devices": devices, "precision": precision}
    if job.ranks == 1:
        strategy = job.strategy() if job.strategy else "auto"
        return in_fork(lambda: Fabric(strategy=strategy, **options).launch(call), devices=devices)
    with mock.patch.dict(os.environ, CPU_NUM_DEVICES=str(devices)), replicas_in_turn(devices):
        fabric = Fabric(strategy=job.strategy(start_method="fork"), **options)
        return fabric.launch(functools.partial(_exactly, call))


def replicas_in_turn(count):
    """On the CPU runtime a collective works only if all replicas run one and the same compiled program.

    So each is made a graph of its own, which the first replica compiles and the others find in the cache.
    """
    real, barrier, lock = xm.all_reduce, threading.Barrier(count), threading.Lock()

    def cut(tensor, wait):
        state = xm.get_rng_state(tensor.device)
        torch_xla._XLAC._xla_step_marker(str(tensor.device), [], wait=wait)
        torch_xla._XLAC._set_all_reduce_token(str(tensor.device), None)
        xm.set_rng_state(state, tensor.device)

    def all_reduce(op, tensor):
        cut(tensor, wait=True)
        barrier.wait()
        result = real(op, tensor)
        with lock:
            cut(tensor, wait=False)
        barrier.wait()
        return result

    return mock.patch.object(xm, "all_reduce", all_reduce if ON_CPU else real)
