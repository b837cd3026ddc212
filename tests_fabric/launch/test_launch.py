"""Starting and joining jobs, with real processes."""

import os
import re
import signal

import pytest

from tests_fabric.helpers.processes import PYTHON, RUN, SCRIPTS, TORCHRUN, closed_port

pytest_plugins = ["tests_fabric.helpers.processes"]
SUM = """
import sys
import torch
import torch.distributed as dist
from fabric import Fabric

fabric = Fabric(accelerator="cpu", {options})
{launch}
total = fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum")
print(f"rank {{fabric.global_rank}}: {{total}} {{torch.get_num_threads()}} {{sys.argv[1:]}}\\n", end="", flush=True)
"""


def summing(place, options="", launch="", name="train.py"):
    return place.write(name, SUM.format(options=options, launch=launch))


def assert_summed(job, ranks=2, args=(), threads=None):
    threads = threads or max(1, len(os.sched_getaffinity(0)) // ranks)
    lines = job.succeeds().splitlines()
    expected = [f"rank {rank}: {ranks * (ranks + 1) // 2} {threads} {list(args)}" for rank in range(ranks)]
    assert sorted(line for line in lines if line.startswith("rank")) == expected, job.output
    assert sum(line.startswith(f"fabric: {ranks} ranks on cpu") for line in lines) == 1
    return [line for line in lines if not line.startswith("rank")]


def test_fabric_run_hands_over_its_options_starts_the_group_and_says_one_line(place):
    script = summing(
        place, "devices=2", "import gc; assert dist.get_world_size() == 2 and gc.get_threshold()[0] < 9999"
    )
    job = place.start(*RUN, "--devices", 2, "--precision", "bf16", "--strategy", "zero", script)
    assert assert_summed(job) == ["fabric: 2 ranks on cpu, ddp_sharded over shared memory, bf16-mixed"]
    place.empties()


@pytest.mark.slow
def test_fabric_run_without_devices_leaves_the_count_to_the_script(place):
    job = place.start(*RUN, summing(place, "devices=2", "assert dist.get_world_size() == 2"), "x")
    assert len(assert_summed(job, args=["x"])) == 1


def test_launch_reruns_a_script_that_has_changed_its_directory_and_arguments(place):
    launch = "import os; assert os.path.isdir('code'); os.chdir('code'); sys.argv.pop(); fabric.launch()"
    job = place.start(*PYTHON, summing(place, "devices=2", launch, "code/train.py"), "a b", "c")
    assert len(assert_summed(job, args=["a b"])) == 1
    place.empties()


@pytest.mark.slow
def test_launch_reruns_a_package_and_keeps_the_scripts_number_of_threads(place):
    place.write("pkg/__init__.py", "THREADS = 3")
    launch = "from . import THREADS; torch.set_num_threads(THREADS); fabric.launch(); fabric.launch()"
    summing(place, "devices=2", launch, "pkg/__main__.py")
    assert_summed(place.start(*PYTHON, "-m", "pkg", "x"), args=["x"], threads=3)


@pytest.mark.slow
def test_a_script_joins_torchrun_without_launch(place):
    port, holder = closed_port()
    with holder:
        options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
        assert_summed(place.start(*TORCHRUN, *options, summing(place)), threads=1)


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_then_resumes(place):
    place.write("slowly", "")
    options = ["--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    job = place.start(
        *TORCHRUN, *options, "--local-addr", "127.0.0.1", SCRIPTS / "train.py", "--save-every", 1, "--pace", 1
    )
    pids = place.rank_pids(2)
    job.until(lambda: len(list(place.folder.glob("checkpoints/*"))) > 1)
    os.kill(pids[1], signal.SIGKILL)
    (place.folder / "slowly").unlink()
    assert re.search(r"resumed from None.*resumed from \d+.*done on 2 ranks", job.succeeds(), re.DOTALL)


@pytest.mark.slow
def test_the_users_process_group_is_adopted_and_may_be_replaced(place):
    script = """
    import torch.distributed as dist
    from fabric import Fabric

    dist.init_process_group("gloo")
    own = dist.group.WORLD
    assert Fabric(accelerator="cpu").all_reduce(1, reduce_op="sum") == 2 and dist.group.WORLD is own
    dist.destroy_process_group()
    """
    place.start(*RUN, "--devices", 2, place.write("train.py", script)).succeeds()


@pytest.mark.slow
def test_two_fabrics_a_pool_and_a_second_group_in_one_job_which_listens_on_loopback_alone(place):
    pytest.importorskip("psutil")
    script = """
    import multiprocessing, time
    import psutil, torch, torch.distributed as dist
    from fabric import Fabric

    first = Fabric(accelerator="cpu", devices=2)
    first.launch()
    second = Fabric(accelerator="cpu", devices=2, precision="bf16-true")
    second.launch()
    assert first.all_reduce(1, reduce_op="sum") + second.all_reduce(2, reduce_op="sum") == 6
    assert Fabric(accelerator="cpu", devices=1).world_size == 1

    listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}
    assert listening == {"127.0.0.1"}, listening

    # Leaving the block sends SIGTERM to the pool, which is no request to stop the job.
    assert not first.should_stop()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [1000])
        time.sleep(0.5)
    time.sleep(0.5)
    assert not first.should_stop()

    dist.destroy_process_group()
    dist.init_process_group("gloo")
    model = first.setup(torch.nn.Linear(1, 1))
    first.backward(model(torch.ones(1) * first.global_rank).sum())
    assert model.weight.grad == 0.5

    dist.destroy_process_group()
    third = Fabric(accelerator="cpu", devices=2)
    third.launch()
    assert third.gather([third.global_rank]) == [0, 1]
    """
    place.start(*PYTHON, place.write("train.py", script)).succeeds()


@pytest.mark.slow
def test_two_jobs_at_once(place):
    wait = "fabric.launch(); open(sys.argv[1], 'w'); import os, time\n"
    wait += "while not os.path.exists(sys.argv[2]): time.sleep(0.1)"
    script = summing(place, "devices=2", wait)
    first, second = place.start(*RUN, "--devices", 2, script, "a", "b"), place.start(*PYTHON, script, "b", "a")
    assert_summed(first, args=["a", "b"])
    assert_summed(second, args=["b", "a"])


@pytest.mark.slow
def test_hydra_changes_directory_and_all_ranks_share_its_folder(place):
    pytest.importorskip("hydra")
    place.write("conf/config.yaml", "lr: 1")
    script = """
    import os
    import hydra
    from fabric import Fabric

    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(config):
        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        assert fabric.gather([(os.getcwd(), config.lr)]) == [(os.getcwd(), 5)] * 2

    main()
    """
    place.start(*PYTHON, place.write("train.py", script), "lr=5", "hydra.job.chdir=True").succeeds()
    (folder,) = place.folder.glob("outputs/*/*")
    assert {path.name for path in folder.iterdir()} == {".hydra", "train.log", "train_rank1.log"}


@pytest.mark.slow
def test_a_rank_that_ends_before_it_joins_is_reported_after_the_stated_time(place):
    script = """
    import os, datetime
    if os.environ["RANK"] == "0":
        from fabric import Fabric, strategies
        Fabric(accelerator="cpu", strategy=strategies.DDPStrategy(timeout=datetime.timedelta(seconds=1)))
    """
    job = place.start(*RUN, "--devices", 2, place.write("train.py", script), FABRIC_JOIN_TIMEOUT="1")
    assert "Waited 1 s in vain for all 2 ranks to join" in job.fails()
