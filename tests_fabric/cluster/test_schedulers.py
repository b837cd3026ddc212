"""Real Open MPI and a real SLURM."""

import os
import re
import shutil
import sys
import time

from tests_fabric.helpers.processes import PYTHON, ROOT, until
from tests_fabric.launch.test_faults_resume import TRAIN, assert_undisturbed
from tests_fabric.launch.test_launch import assert_summed, summing

pytest_plugins = ["tests_fabric.helpers.processes"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]


def test_mpirun(place):
    assert_summed(place.start(*MPIRUN, "-np", 3, *PYTHON, summing(place)), ranks=3)


def test_mpirun_with_another_size_than_the_script(place):
    job = place.start(*MPIRUN, "-np", 2, *PYTHON, summing(place, "devices=3"))
    job.fails()
    assert re.search("mpirun has started 2 rank.* devices=3", job.output)


def test_srun(place, slurm):
    script = summing(place, "devices=2", "fabric.launch()")
    assert_summed(place.start("srun", "-n", 2, *PYTHON, script, **slurm.env))


def test_srun_with_another_size_than_the_script(place, slurm):
    job = place.start("srun", "-n", 1, *PYTHON, summing(place, "devices=2", "fabric.launch()"), **slurm.env)
    assert re.search("srun has started 1 rank.* devices=2.*--ntasks-per-node", job.fails())


def test_sbatch_without_srun_starts_its_own_ranks(place, slurm):
    command = f"{sys.executable} {summing(place, 'devices=2', 'fabric.launch()')}"
    job = place.start("sbatch", "-n", 2, "--wait", "-o", "job.txt", "--wrap", command, **slurm.env)
    job.wait()
    job.log = place.folder / "job.txt"
    assert_summed(job)


def test_an_interactive_allocation_starts_its_own_ranks(place, slurm):
    assert_summed(place.start("salloc", "-n", 4, *PYTHON, summing(place, "devices=2", "fabric.launch()"), **slurm.env))


def test_the_documented_script_saves_on_a_signal_requeues_and_resumes_exactly(place, slurm):
    page = (ROOT / "docs/guide/launching.md").read_text()
    (script,) = re.findall(r"```bash\n(#!/bin/bash\n.*?)```", page, re.DOTALL)
    shutil.copy(TRAIN, place.folder / "train.py")
    place.write("slowly", "")
    options = ["--workers", 1, "--pace", 2]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    submit = place.start("sbatch", "--parsable", place.write("job.sh", script), *options, PATH=path, **slurm.env)
    job = submit.succeeds().strip()

    def output():
        return "".join(path.read_text() for path in place.folder.glob("slurm-*.out"))

    def explain():
        return f"{output()}\n{slurm('scontrol', 'show', 'job', job)}\n{slurm('sinfo', '--list-reasons')}"

    # First SLURM's own warning, for the time limit is suddenly near, and then what pre-emption does.
    update = ("scontrol", "update", f"JobId={job}")
    for start, stop in enumerate([(*update, "TimeLimit=2"), ("scontrol", "requeue", job)], 1):
        until(lambda: len(list(place.folder.glob("pid?"))) == 2, explain=explain)
        for pid in place.folder.glob("pid?"):
            pid.unlink()
        slurm(*stop)
        until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", explain=explain)
        assert output().count("stopped at step") == 2 * start, output()
        time.sleep(2)  # SLURM kills a job that starts in the second of its requeue: "Job credential revoked"
        slurm(*update, "TimeLimit=240", "StartTime=now")
    (place.folder / "slowly").unlink()
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), explain=explain)

    stops = re.findall(r"rank 0 stopped at step (\d+)", output())
    assert re.findall(r"resumed from (\w+)", output()) == ["None", *stops]
    assert_undisturbed(place, 2, *options)
