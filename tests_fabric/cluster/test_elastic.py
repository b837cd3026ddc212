"""Machines that come and go, as three network namespaces."""

import json
import os
import re
import signal
import time

from tests_fabric.helpers.processes import RUN, SLACK

pytest_plugins = ["tests_fabric.helpers.processes"]
ADDRESSES = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
SAMPLES = 1800
SPARES_TIMEOUT = 2
TRAIN = f"""
import json, os, time
import torch
from torch.utils.data import DataLoader
from fabric import Fabric
from fabric._launch.detect.job_identity import job_key

fabric = Fabric(accelerator="cpu")
print("the job is", job_key())
fabric.seed_everything(0)
model = torch.nn.Linear(1, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
loader = fabric.setup_dataloader(DataLoader(range({SAMPLES}), batch_size=10, shuffle=True))
state = {{"model": model, "optimizer": optimizer, "loader": loader, "step": 0, "seen": ""}}
fabric.resume("checkpoints", state)
for number, batch in enumerate(loader):
    optimizer.zero_grad()
    fabric.backward(model(batch[:, None] / {SAMPLES}).square().mean())
    optimizer.step()
    state["step"] += 1
    state["seen"] += json.dumps(fabric.gather(batch.tolist())) + ","
    stop = fabric.should_stop()
    if stop or number % 3 == 0:
        fabric.checkpoint("checkpoints", state, step=state["step"], keep=2)
    if stop:
        fabric.print("saved on request")
        raise SystemExit
    if number == 1:
        fabric.print("training on", fabric.world_size, "after", os.environ["TORCHELASTIC_RESTART_COUNT"])
    time.sleep(1.5 * os.path.exists("slowly"))
fabric.print("seen", "[" + state["seen"].rstrip(",") + "]")
"""
WAITS = """
import os, time
print("running on", os.environ["WORLD_SIZE"])
time.sleep(1000)
"""


def run_on(place, machine, nodes, *words, **env):
    return place.start(*machine.enter, *RUN, "--num-nodes", nodes, "--main-address", ADDRESSES[0], *words, **env)


def test_a_machine_is_killed_and_comes_back_and_each_sample_is_trained_on_once(place, network):
    machines = network(*ADDRESSES)
    place.write("slowly", "")
    words = ["--max-restarts", 1, "--log-dir", "logs", place.write("train.py", TRAIN)]
    host, second, third = (run_on(place, machine, "2:3", *words) for machine in machines)
    host.says("training on 3 after 0")
    machines[2].unplug()
    os.kill(third.pid, signal.SIGKILL)
    host.says("was lost").says("training on 2 after 1")

    machines[2].ip("link", "set", "wire", "up")
    saves = host.output.count("saved on request")
    third = run_on(place, machines[2], "2:3", *words)
    host.says("training on 3 after 1")
    assert host.output.count("saved on request") == saves + 1
    (place.folder / "slowly").unlink()
    for job in (host, second, third):
        job.succeeds()
    seen = json.loads(host.output.rpartition("seen ")[2].splitlines()[0])
    assert sorted(sample for step in seen for sample in step) == list(range(SAMPLES))
    logs = [(place.folder / f"logs/rank{rank}.log").read_text() for rank in range(3)]
    assert re.findall(r"training on (\d)", logs[0])[-3:] == ["3", "2", "3"] and "was lost" in logs[0]
    assert logs[2].count("rank 2 of 3 starts") == 2
    assert len(set(re.findall("the job is (.*)", "".join(logs))) - {"None"}) == 1
    place.empties()


def test_a_spare_takes_the_place_of_a_machine_that_is_told_to_leave_and_none_outlives_the_host(place, network):
    machines = network(*ADDRESSES)
    script = place.write("waits.py", WAITS)
    host, second = (run_on(place, machine, "2:2", script) for machine in machines[:2])
    for job in (host, second):
        job.says("running on 2")
    spare = run_on(place, machines[2], "2:2", script, FABRIC_JOIN_TIMEOUT=str(SPARES_TIMEOUT))
    assert "--devices 2" in run_on(place, machines[2], "2:2", "--devices", 2, script).fails()
    time.sleep(SPARES_TIMEOUT + 2)  # which does not count while the job runs
    os.kill(second.pid, signal.SIGTERM)
    assert "stopped by SIGTERM" in second.fails()
    spare.says("running on 2")
    assert "machine 1 is leaving" in host.output

    os.kill(host.pid, signal.SIGKILL)
    assert "the machine with the main address was lost" in spare.fails(30 * SLACK)
    place.empties()


def test_an_error_in_the_save_that_a_new_machine_asks_for_is_shown(place, machines):
    saves = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: open('no/such/folder', 'w'))"
    script = place.write("waits.py", saves + WAITS)
    host = run_on(place, machines[0], "1:2", script).says("running on 1")
    run_on(place, machines[1], "1:2", script)
    host.says("a machine is joining")
    assert "FileNotFoundError" in host.output


def test_without_a_main_address_it_says_that_it_runs_alone(place, machines):
    job = place.start(*machines[0].enter, *RUN, "--num-nodes", "1:2", place.write("empty.py", ""))
    assert "no other machine can join" in job.succeeds()


def test_too_few_machines_is_an_error(place, machines):
    job = run_on(place, machines[0], "3:4", place.write("empty.py", ""), FABRIC_JOIN_TIMEOUT="1")
    assert "in vain for a round of at least 3 machines" in job.fails()
