"""Reading a launcher's variables. The real launchers are in tests_fabric/cluster; these are shapes that they lack."""

import os
from unittest import mock

import pytest

from fabric import Fabric
from fabric._core.config.ranks import Ranks
from fabric._launch.detect.cluster import detect
from fabric._launch.detect.cores import cpu_quota, thread_share
from fabric._launch.detect.machine_layout import PartialLayout, arrange
from fabric.errors import ConfigError
from fabric.plugins import ClusterEnvironment, Precision

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[03-04,09]",
}


def test_srun_over_unequal_machines():
    cluster = detect(SRUN)
    assert (cluster.launcher, cluster.ranks, cluster.address) == ("srun", Ranks(9, 11, 1, 3, 2, 3), "gpu03")
    assert cluster.port != detect({**SRUN, "SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"},
        {**SRUN, "SLURM_STEP_ID": "4294967290"},
        {**SRUN, "SLURM_STEP_NUM_TASKS": "1", "SLURM_PTY_PORT": "1"},
    ],
    ids=["sbatch", "salloc", "srun --pty"],
)
def test_an_allocation_is_not_a_job(env):
    assert detect(env) is None


def test_the_innermost_launcher_wins_and_its_variables_say_it_all():
    cluster = detect({**SRUN, "RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "gpu03"})
    assert (cluster.launcher, cluster.ranks) == ("torchrun", Ranks(3, 4, 1, 2, 1, 2))
    assert detect(cluster.environment()) == cluster


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ({"RANK": "one", "WORLD_SIZE": "2"}, {}, "RANK='one' must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "each rank must lie below its size"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"devices": 3}, "started 2 rank.* devices=3"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"num_nodes": 2}, "1 machine.* num_nodes=2"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {}, "Set MASTER_ADDR"),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "11"}, {}, "RANK=0, but srun has started this process as rank 9"),
        ({"RANK": "1", "WORLD_SIZE": "8", "PET_NNODES": "2", "PET_NODE_RANK": "1"}, {}, "with torchrun there"),
        ({}, {"num_nodes": 2}, "MASTER_ADDR, MASTER_PORT, NODE_RANK is not set"),
        ({"MASTER_PORT": "http"}, {"devices": 2}, "MASTER_PORT='http' must be a whole number"),
    ],
)
def test_a_job_that_cannot_work_is_an_error_at_once(env, options, message):
    with mock.patch.dict(os.environ, env), pytest.raises(ConfigError, match=message):
        Fabric(accelerator="cpu", strategy="ddp", **options).launch()


def variables(text, **more):
    return dict(pair.split("=") for pair in text.split()) | more


MEET = "MASTER_ADDR=gpu03 MASTER_PORT=61007"
MPICH = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
JSRUN = "LSB_JOBID=5 JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=0 JSM_NAMESPACE_LOCAL_SIZE=2"
LAUNCHERS = {
    "enroot": (variables(f"{MEET} RANK=9 WORLD_SIZE=11 LOCAL_RANK=1", **SRUN), Ranks(9, 11, 1, 3, 2, 3), "gpu03"),
    "sbatch": (variables("RANK=9 WORLD_SIZE=11 NODE_RANK=0", **SRUN), Ranks(9, 11, 1, 3, 2, 3), "gpu03"),
    "srun --mpi=pmi2": (variables("PMI_RANK=9 PMI_SIZE=11", **SRUN), Ranks(9, 11, 1, 3, 2, 3), "gpu03"),
    "Azure ML": (variables(f"{MEET} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1"), Ranks(5, 8, 1, 4, 1, 2), "gpu03"),
    "Kubeflow": (variables("MASTER_ADDR=localhost RANK=0 WORLD_SIZE=2"), Ranks(0, 2, 0, 1, 0, 2), "localhost"),
    "Ray Train": (
        variables(f"{MEET} RANK=3 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NODE_RANK=1"),
        Ranks(3, 4, 0, 1, 1, 2),
        "gpu03",
    ),
    "MPICH": (variables(MPICH), Ranks(1, 2, 1, 2), "127.0.0.1"),
    "MPICH, whose proxies srun starts": (variables(MPICH, **SRUN), Ranks(1, 2, 1, 2), "127.0.0.1"),
    "jsrun": (variables(JSRUN, LSB_MCPU_HOSTS="batch1 1 a01 42 a02 42"), Ranks(2, 4, 0, 2, 1, 2), "a01"),
}


@pytest.mark.parametrize(("env", "ranks", "address"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_what_other_launchers_set(env, ranks, address):
    assert (detect(env).ranks, detect(env).address) == (ranks, address)


def test_jsrun_meets_on_the_first_compute_node_of_the_rank_file(tmp_path):
    (tmp_path / "hosts").write_text("batch1\nb07\nb07\nb08\nb08\n")
    assert detect(variables(JSRUN, LSB_DJOB_RANKFILE=str(tmp_path / "hosts"))).address == "b07"


@pytest.mark.parametrize(
    ("machines", "stated", "expected"),
    [
        ("aba", [(), (), ()], [(0, 2, 0), (0, 1, 1), (1, 2, 0)]),
        ("aab", [(1,), (0,), (0,)], [(1, 2, 0), (0, 2, 0), (0, 1, 1)]),
        ("aaa", [(0,), (1,), (0,)], [(0, 2, 0), (1, 2, 0), (0, 1, 1)]),
        ("aaa", [(None, 2)] * 3, [(0, 2, 0), (1, 2, 0), (0, 1, 1)]),
        ("abc", [(None, None, 1), (None, None, 0), (None, None, 0)], [(0, 1, 1), (0, 2, 0), (1, 2, 0)]),
    ],
    ids=["round robin", "local ranks", "repeated local ranks", "local size", "node ranks"],
)
def test_what_is_stated_stands_and_the_machines_give_the_rest(machines, stated, expected):
    found = arrange([(machine, PartialLayout(*fields)) for machine, fields in zip(machines, stated, strict=True)])
    assert found == [Ranks(rank, 3, *position, 2) for rank, position in enumerate(expected)]


@pytest.mark.parametrize("variable", ["WORLD_SIZE=4", "PMIX_RANK=1", "LSF_PM_TASKID=2", "PET_NNODES=2"])
def test_separate_jobs_are_not_run_in_silence(variable):
    with mock.patch.dict(os.environ, variables(variable)), pytest.raises(ConfigError, match=f"{variable} .* its own"):
        Fabric(accelerator="cpu")


class Scheduler(ClusterEnvironment):
    creates_processes_externally = True
    main_address, main_port = "first", 29400

    def world_size(self):
        return 4

    def global_rank(self):
        return 3

    def local_rank(self):
        return 1

    def node_rank(self):
        return 1


def test_a_cluster_environment_gives_the_position():
    strategy = Fabric(accelerator="cpu", plugins=[Scheduler(), Precision("64-true")]).strategy
    assert (strategy.ranks, strategy.cluster.address) == (Ranks(3, 4, 1, 2, 1, 2), "first")
    assert strategy.precision.precision == "64-true"
    for plugins in (Scheduler, [Scheduler(), Scheduler()]):
        with pytest.raises(ConfigError, match="one ClusterEnvironment, as instances"):
            Fabric(accelerator="cpu", plugins=plugins)


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "quota"),
    [
        ("0::/", "/", "cgroup2", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/pod/job", "/", "cgroup2", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/1", "/docker/1", "cgroup", {"cpu.cfs_quota_us": "50", "cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu:/", "/", "cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_a_containers_cpu_quota(tmp_path, membership, root, kind, files, quota):
    files = files | {"cgroup": membership, "mountinfo": f"37 36 0:33 {root} {tmp_path} rw shared:1 - {kind} cgroup rw"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(8, 4, 2), (8, 1, 8), (0.5, 2, 1), (float("inf"), 1, None)])
def test_ranks_divide_the_quota_and_not_the_machines_cores(monkeypatch, quota, ranks, threads):
    monkeypatch.setattr("fabric._launch.detect.cores.cores", lambda: set(range(64)))
    monkeypatch.setattr("fabric._launch.detect.cores.cpu_quota", lambda: quota)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert thread_share(ranks) == threads
