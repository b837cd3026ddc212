"""Two machines, which are two network namespaces."""

import os
import re
import signal
import time

import pytest

from tests_fabric.helpers.processes import PYTHON, RUN, SCRIPTS, SLACK, TORCHRUN, until
from tests_fabric.launch.test_faults_resume import TRAIN, assert_undisturbed
from tests_fabric.launch.test_launch import summing

pytest_plugins = ["tests_fabric.helpers.processes"]


def run_on(place, machines, node, *words, **env):
    options = ["--num-nodes", 2, "--node-rank", node, "--main-address", machines[0].address]
    return place.start(*machines[node].enter, *RUN, *options, *words, **env)


def test_a_rank_is_killed_both_machines_restart_and_the_result_is_exact(place, machines):
    place.write("slowly", "")
    words = ["--max-restarts", 1, TRAIN, "--save-every", 1, "--pace", 0.5]
    jobs = [run_on(place, machines, node, *words) for node in (0, 1)]
    pids = place.rank_pids(2)
    jobs[0].until(lambda: len(list(place.folder.glob("checkpoints/*"))) > 1)
    os.kill(pids[1], signal.SIGKILL)
    (place.folder / "slowly").unlink()
    for job in jobs:
        assert re.search(
            r"rank 1 was killed by SIGKILL.*\nfabric: restart 1 of 1.*resumed from \d", job.succeeds(), re.S
        )
    assert "2 ranks on cpu across 2 machines" in jobs[0].output
    assert_undisturbed(place, 2)


def test_ranks_are_numbered_by_machine_and_all_print_the_first_failure(place, machines):
    script = """
    from fabric import Fabric
    fabric = Fabric(accelerator="cpu")
    places = fabric.gather([(fabric.global_rank, fabric.node_rank, fabric.local_rank)])
    assert places == [(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)]
    fabric.all_reduce(1) if fabric.global_rank == 3 else fabric.barrier()
    """
    for job in [run_on(place, machines, node, "--devices", 2, place.write("train.py", script)) for node in (0, 1)]:
        assert re.search(r"rank 2: barrier +train.py:5\n +rank 3: all_reduce +train.py:5", job.fails()), job.output


def test_a_first_machine_that_is_given_no_particular_address_learns_it_from_the_others(place, machines):
    script = summing(place)
    jobs = [run_on(place, machines, 0, "--main-address", "0.0.0.0", script), run_on(place, machines, 1, script)]
    for node, job in enumerate(jobs):
        assert f"rank {node}: 3" in job.succeeds()


def test_a_cut_wire_ends_both_machines(place, machines):
    jobs = [run_on(place, machines, node, "--max-restarts", 3, SCRIPTS / "endless.py", "ddp", 1) for node in (0, 1)]
    place.rank_pids(2)
    machines[1].unplug()
    for node, job in enumerate(jobs):
        assert f"machine {1 - node} (--node-rank) was lost" in job.fails(30 * SLACK), job.output
    place.empties()


@pytest.mark.parametrize("lost", [0, 1])
def test_a_killed_machine_is_named_by_the_other(place, machines, lost):
    script = place.write("waits.py", "import time\nprint('ready')\ntime.sleep(1000)")
    jobs = [run_on(place, machines, node, script) for node in (0, 1)]
    for job in jobs:
        job.says("ready")
    os.kill(jobs[lost].pid, signal.SIGKILL)
    jobs[1 - lost].fails(30 * SLACK)
    assert f"machine {lost} (--node-rank) was lost" in jobs[1 - lost].tail(1)
    place.empties()


def test_machines_that_disagree_both_say_so(place, machines):
    script = place.write("empty.py", "")
    for job in [run_on(place, machines, node, "--devices", node + 1, script) for node in (0, 1)]:
        assert "--devices 1" in job.fails() and "--devices 2" in job.tail(), job.output


def test_a_machine_that_never_comes_is_named(place, machines):
    job = run_on(place, machines, 0, place.write("empty.py", ""), FABRIC_JOIN_TIMEOUT="1")
    assert "Waited 1 s in vain for machine(s) [1] to join" in job.fails()


def test_launch_on_each_machine(place, machines):
    script = summing(place, "devices=1, num_nodes=2", "fabric.launch()")
    env = {"MASTER_ADDR": machines[0].address, "MASTER_PORT": "29400"}
    jobs = [place.start(*machines[node].enter, *PYTHON, script, NODE_RANK=str(node), **env) for node in (0, 1)]
    for node, job in enumerate(jobs):
        assert f"rank {node}: 3" in job.succeeds()


def test_a_machine_joins_an_elastic_torchrun_job_which_resumes_on_more_ranks(place, machines):
    # Without this, torchrun itself never tells a machine that joins late where to meet.
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def start(node):
        options = ["--nnodes", "1:2", "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-id", "test"]
        options += ["--rdzv-endpoint", machines[0].address, "--local-addr", machines[node].address]
        options += ["--rdzv-conf", f"is_host={int(node == 0)},last_call_timeout=1"]
        words = [TRAIN, "--save-every", 1, "--pace", 1, "--epochs", 8]
        return place.start(*machines[node].enter, *TORCHRUN, *options, *words, **unshared)

    place.write("slowly", "")
    first = start(0)
    first.until(lambda: len(list(place.folder.glob("checkpoints/*"))) > 1)
    second = start(1)
    place.rank_pids(2)
    (place.folder / "slowly").unlink()
    assert re.search(r"resumed from \d.*done on 2 ranks", first.succeeds(), re.S)
    second.succeeds()


def test_a_machine_that_has_finished_and_waits_for_the_other_obeys_a_signal(place, machines):
    script = place.write(
        "waits.py", "import os, time\nprint('pid', os.getpid())\ntime.sleep(1000 * int(os.environ['RANK']))"
    )
    first, _ = (run_on(place, machines, node, script) for node in (0, 1))
    pid = int(re.search(r"pid (\d+)", first.says("pid").output)[1])
    first.until(lambda: pid not in place.pids())
    time.sleep(1)
    os.kill(first.pid, signal.SIGINT)
    assert "stopped by SIGINT" in first.fails(10 * SLACK)


def test_a_node_rank_given_twice(place, machines):
    script = place.write("empty.py", "")
    _, *twins = (run_on(place, machines, node, "--num-nodes", 3, script) for node in (0, 1, 1))
    until(lambda: any("--node-rank 1 has joined this job already" in twin.output for twin in twins))


POSITIONS = """
import os, torch, torch.distributed as dist
from fabric import Fabric
{before}
fabric = Fabric(accelerator="cpu")
fabric.launch()
ranks = fabric.strategy.ranks
assert fabric.all_reduce(torch.ones(1), reduce_op="sum") == fabric.world_size
print("positions", fabric.gather([(ranks.local_rank, ranks.local_size, ranks.node_rank, ranks.num_nodes)]))
"""


def test_pods_that_know_only_their_ranks_find_out_which_share_a_machine_over_ipv6(place, network):
    machines = network("2001:db8::1", "2001:db8::2")
    script = place.write("train.py", POSITIONS.format(before=""))
    jobs = []
    for rank, address in enumerate(["localhost", machines[0].address, machines[0].address]):
        env = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": address, "MASTER_PORT": "23456"}
        env["KUBERNETES_SERVICE_HOST"] = "set"
        jobs.append(place.start(*machines[rank % 2].enter, *PYTHON, script, **env))
    for job in jobs:
        assert "positions [(0, 2, 0, 2), (0, 1, 1, 2), (1, 2, 0, 2)]" in job.succeeds()


def test_the_scripts_own_group_on_two_machines(place, machines):
    # gloo with an interface of its own stands in for NCCL, which finds one by itself.
    before = f"""
os.environ["GLOO_SOCKET_IFNAME"] = "wire"
dist.init_process_group("gloo", "tcp://{machines[0].address}:23456", rank=int(os.environ["INDEX"]), world_size=2)
del os.environ["GLOO_SOCKET_IFNAME"]
"""
    script = place.write("train.py", POSITIONS.format(before=before))
    for job in [place.start(*machines[node].enter, *PYTHON, script, INDEX=str(node)) for node in (0, 1)]:
        assert "positions [(0, 1, 0, 2), (0, 1, 1, 2)]" in job.succeeds()
