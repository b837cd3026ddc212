import gc
import importlib
import os

# torch_xla and S3 clients would otherwise call a cloud metadata address.
os.environ.update(TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or bitsandbytes asks the hub for a kernel

from tests_fabric.helpers.selection import asks_for_cuda, command_asks_for_gpus

# With a GPU in sight, torch refuses backward in a rank forked after one. So the GPU tests run apart.
_WANTS_GPUS = "GPUSIM_TYPE" in os.environ or command_asks_for_gpus()
if not _WANTS_GPUS and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch

# Ranks are forked from this process, so whatever is imported here they need not import again.
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.experimental
import torch.distributed.tensor.parallel

pytest.register_assert_rewrite("tests_fabric.helpers.harness")

import fabric.fabric  # noqa: F401
from tests_fabric import gpusim
from tests_fabric.helpers import fork_server
from tests_fabric.helpers.harness import GPU_TYPES, gpu_count, on_gpus
from tests_fabric.helpers.processes import place  # noqa: F401

torch.set_num_threads(1)

_SET_ON_PURPOSE = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_OURS = ("FABRIC_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "NODE_RANK", "OMP_NUM_THREADS")


def pytest_addoption(parser):
    parser.addoption("--on-gpus", action="store_true", help="run the harness's CPU jobs on GPUs, real or simulated")
    parser.addoption("--require-packages", action="store_true", help="fail, not skip, without an optional package")


def pytest_configure(config):
    if config.getoption("--require-packages"):
        pytest.importorskip = lambda name, *_, **__: importlib.import_module(name)
    if asks_for_cuda(expression := config.getoption("markexpr")) and not gpu_count("cuda"):
        cause = (
            "torch finds none" if _WANTS_GPUS else "it was hidden before -m was read: give -m as an argument of its own"
        )
        raise pytest.UsageError(
            f"-m {expression!r} needs a GPU, but {cause}. For simulated ones, see tests_fabric/gpusim/README.md."
        )
    if config.getoption("--on-gpus"):
        if not gpu_count():
            raise pytest.UsageError("--on-gpus needs GPUs. For simulated ones, see tests_fabric/gpusim/README.md.")
        os.environ["TEST_ON_GPUS"] = "1"


def pytest_collection_finish():
    # A full collection would visit all that the test files have imported. That takes most of a second in a forked
    # rank, which must copy each page that it visits.
    gc.freeze()


def pytest_runtest_setup(item):
    for device_type in GPU_TYPES:
        if item.get_closest_marker(device_type) and not gpu_count(device_type):
            pytest.skip(f"needs a {device_type} device, and `-m {device_type}`")
    if item.get_closest_marker("simulated") and not gpusim.IS_ACTIVE:
        pytest.skip("needs the simulator: `make test-gpu-sim`")
    if on_gpus() and (marker := item.get_closest_marker("cpu_only")):
        pytest.skip(*marker.args)


@pytest.fixture(autouse=True, scope="session")
def server_for_gpu_ranks():
    if gpu_count():
        fork_server.start()


@pytest.fixture(autouse=True, scope="session")
def default_allocator_in_new_processes(server_for_gpu_ranks):
    """The Makefile sets these to make forks cheap. A script that a test starts runs as a user's would."""
    for name in ("GLIBC_TUNABLES", "PYTHONMALLOC"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def no_leaked_environment():
    """A launcher's variable left in the caller would make its next Fabric join a job that has gone."""
    before = dict(os.environ)
    yield
    for name in set(_SET_ON_PURPOSE) - set(before):
        os.environ.pop(name, None)
    leaked = [name for name, value in os.environ.items() if name.startswith(_OURS) and before.get(name) != value]
    for name in leaked:
        del os.environ[name]
    assert not leaked
