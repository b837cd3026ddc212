"""A process that a rank starts is not a rank. A script that a wrapper starts for the launcher is one."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric._core.config.ranks import Ranks
from fabric._launch.detect import current_rank
from fabric._launch.detect.cluster import claim_rank, detect
from tests_fabric.helpers.harness import on_ranks
from tests_fabric.helpers.processes import PYTHON, RUN

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
}
MPIRUN = {f"OMPI_COMM_WORLD_{local}{name}": n for local in ("", "LOCAL_") for name, n in (("RANK", "1"), ("SIZE", "2"))}


@pytest.mark.parametrize("env", [TORCHRUN, SRUN, MPIRUN, SRUN | TORCHRUN], ids=["torchrun", "srun", "mpirun", "nested"])
def test_only_the_process_that_has_joined_is_a_rank(env):
    as_child = mock.patch("os.getpid", return_value=os.getpid() + 1)
    with mock.patch.dict(os.environ, env):
        with as_child:
            assert detect().ranks.global_rank == 1  # its parent is a wrapper, which has not joined
        os.environ.update(detect().environment())
        claim_rank()
        assert detect().ranks.global_rank == 1
        with as_child:
            assert detect() is None
            assert detect(inherited=True).ranks.global_rank == 1
            os.environ.update(RANK="0", MASTER_PORT="2")  # the rank runs a launcher
            assert detect().port == 2


def score(results):
    fabric = Fabric(accelerator="cpu", devices=1)
    fabric.launch()
    fabric.setup(torch.nn.Linear(1, 1))
    results.put((fabric.world_size, fabric.all_reduce(1, reduce_op="sum").item(), current_rank.ranks()))


def ranks_in_worker(_):
    return current_rank.ranks().global_rank, Fabric(accelerator="cpu").global_rank


@on_ranks(["ddp2"])
def test_what_a_ranks_threads_loader_workers_and_forks_are(fabric):
    rank = fabric.global_rank
    assert ThreadPoolExecutor().submit(current_rank.ranks).result().global_rank == rank
    assert list(DataLoader([0], num_workers=1, collate_fn=ranks_in_worker)) == [(rank, rank)]

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=score, args=(results,))
    child.start()
    assert results.get(timeout=60) == (1, 1, Ranks())
    child.join()
    assert fabric.all_reduce(1, reduce_op="sum") == 2


def test_a_thread_that_is_a_rank_has_its_own_answer():
    seen = {}

    def look(name, ranks=None):
        if ranks:
            current_rank.set_ranks(ranks)
        seen[name] = (current_rank.ranks().global_rank, current_rank.is_replica_thread())

    try:
        look("main", Ranks.on_node(2, 4))
        for arguments in (("replica", Ranks.on_node(3, 4)), ("helper",)):
            thread = threading.Thread(target=look, args=arguments)
            thread.start()
            thread.join()
    finally:
        current_rank.reset()
    assert seen == {"main": (2, False), "replica": (3, True), "helper": (2, False)}


@pytest.mark.slow
def test_a_rank_behind_a_wrapper_runs_a_script_that_launches_its_own_job(place):
    place.write("wrapper.py", "import subprocess, sys; subprocess.run([sys.executable, 'train.py'], check=True)")
    place.write(
        "train.py",
        """
        import subprocess, sys
        from fabric import Fabric
        fabric = Fabric()
        if fabric.global_rank == 1:
            subprocess.run([sys.executable, "score.py"], check=True)
        fabric.print("trained on", fabric.all_reduce(1, reduce_op="sum").item())
        """,
    )
    place.write(
        "score.py",
        """
        from fabric import Fabric
        print("alone:", Fabric(accelerator="cpu", devices=1).world_size)
        fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp_fork", precision="32-true")
        print("scored on", fabric.launch(lambda fabric: fabric.all_reduce(1, reduce_op="sum").item()))
        """,
    )
    output = place.start(*RUN, "--devices", 2, "--precision", "64-true", "wrapper.py").succeeds()
    assert "alone: 1" in output and "scored on 3" in output and "trained on 2" in output


@pytest.mark.slow
@pytest.mark.parametrize("guard", ['__name__ == "__main__"', "True"], ids=["guarded", "unguarded"])
def test_a_spawned_loader_worker_does_not_launch_the_job_again(place, guard):
    script = f"""
    from torch.utils.data import DataLoader
    from fabric import Fabric
    from fabric.loggers import CSVLogger

    fabric = Fabric(accelerator="cpu", devices=2, loggers=CSVLogger("logs"))
    fabric.launch()
    if {guard}:
        loader = DataLoader(range(4), num_workers=1, multiprocessing_context="spawn")
        fabric.print("got", sorted(fabric.gather([batch.item() for batch in fabric.setup_dataloader(loader)])))
    """
    job = place.start(*PYTHON, place.write("train.py", script))
    if guard == "True":
        job.fails()
        assert 'put the training code under `if __name__ == "__main__":`' in job.output
    else:
        assert "got [0, 1, 2, 3]" in job.succeeds()
