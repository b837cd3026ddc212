"""`--log-dir` and `--tag-output`, and the terminal without them."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest

from tests_fabric.helpers.processes import PATIENCE, RUN, until
from tests_fabric.launch import test_warm_restart as warm

pytest_plugins = ["tests_fabric.helpers.processes"]


def log_of(place, rank):
    return (place.folder / f"logs/rank{rank}.log").read_bytes().decode(errors="replace")


@pytest.mark.slow
def test_each_rank_has_a_file_through_warm_restarts_and_it_says_why_the_rank_ended(place):
    after = "os.system('echo from a child >&2'); assert (attempt, rank) != ('2', '0'), 'why'"
    job = warm.start(place, "--log-dir", "logs", after=after).says(warm.READY)
    assert all(one["warm"] for one in warm.restart(job))
    os.kill(warm.ranks_of(job, 1)[1]["pid"], signal.SIGKILL)
    warm.ranks_of(job, 3)
    os.kill(job.pid, signal.SIGTERM)
    job.fails()
    for rank in (0, 1):
        log = log_of(place, rank)
        assert re.findall(rf"rank {rank} of 2 starts .* after (\d) restart", log) == list("0123")
        assert set(re.findall(r'"rank": "(\d)"', log)) == {str(rank)}
        assert log.count("from a child\n") == 4
        assert log.count("rank 1 was killed by SIGKILL") == 2 and log.count("with AssertionError: why") == 1
        assert ("Traceback" in log) == (rank == 0)
    place.empties()


def test_lines_stay_whole_and_in_their_stream_and_none_is_lost_at_the_end(place):
    script = """
    import os, sys
    rank = os.environ["RANK"]
    for number in range(2000):
        print(rank, number)
    os.write(2, b"caf\\xe9\\r10%\\r20%\\n")
    """
    command = [*RUN, "--devices", "3", "--tag_output", "--log-dir=logs", place.write("train.py", script)]
    done = subprocess.run(command, cwd=place.folder, env=place.env, capture_output=True, check=True, timeout=PATIENCE)
    for rank in range(3):
        tagged = re.findall(rf"^\[rank {rank}\] (.*)$", done.stdout.decode(), re.MULTILINE)
        assert tagged == [f"{rank} {number}" for number in range(2000)]
        assert b"[rank N] caf\xe9\r[rank N] 10%\r[rank N] 20%\n".replace(b"N", b"%d" % rank) in done.stderr
        assert f"{rank} 1999\n" in log_of(place, rank) and "\r10%\r20%" in log_of(place, rank)
    assert all(line.startswith(b"[rank ") for line in done.stdout.splitlines())


def test_neither_a_daemon_nor_a_full_disk_nor_a_closed_console_holds_up_the_job(place):
    script = """
    import subprocess
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    for _ in range(20_000):
        print("a line of output")
    """
    (place.folder / "logs").mkdir()
    (place.folder / "logs/rank0.log").symlink_to("/dev/full")
    command = [*RUN, "--devices", "2", "--log-dir", "logs", place.write("train.py", script)]
    job = subprocess.Popen(command, cwd=place.folder, env=place.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.stdout.close()
    with job.stderr:
        assert job.stderr.read().count(b"rank0.log misses some output: No space left") == 1
    assert job.wait() == 0
    assert log_of(place, 1).count("a line of output\n") == 20_000


@pytest.mark.parametrize("options", [[], ["--tag-output"]], ids=str)
def test_breakpoint_works_on_a_terminal(place, options):
    script = """
    import os, sys
    if os.environ["RANK"] == "1":
        print("terminal:", sys.stdout.isatty(), sys.stderr.isatty())
        secret = 6 * 7
        breakpoint()
        print("went on")
    """
    ours, theirs = pty.openpty()
    command = [*RUN, "--devices", "2", *options, place.write("train.py", script)]
    job = subprocess.Popen(command, cwd=place.folder, env=place.env, stdin=theirs, stdout=theirs, stderr=theirs)
    seen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    for expected, answer in ((b"(Pdb) ", b"p -secret\n"), (b"-42", b"continue\n"), (b"went on", b"")):
        until(lambda text=expected: shows(text), explain=lambda: seen)
        os.write(ours, answer)
    assert job.wait() == 0
    assert (b"[rank 1] terminal: False False" if options else b"terminal: True True") in seen
    os.close(ours)
    os.close(theirs)


def test_a_later_job_starts_on_a_line_of_its_own(place):
    script = place.write("train.py", "print('50%', end='')")
    for _ in range(2):
        place.start(*RUN, "--log-dir", "logs", script).succeeds()
    assert re.fullmatch(r"fabric: .*\n50%\nfabric: .*\n50%", log_of(place, 0))


def test_a_console_that_does_not_block_loses_nothing(place):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)  # as Node.js leaves a pipe that it shares
    script = place.write("train.py", "print('x' * 500_000)")
    job = subprocess.Popen([*RUN, "--log-dir", "logs", script], cwd=place.folder, env=place.env, stdout=writer)
    until(lambda: not select.select([], [writer], [], 0)[1])
    os.close(writer)
    with open(reader, "rb") as console:
        assert len(console.read()) == 500_001
    assert job.wait() == 0


def test_a_job_whose_console_has_closed_still_restarts(place):
    script = """
    import os, sys
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    print("a line of output\\n" * 20_000)
    """
    (place.folder / "logs").mkdir()
    (place.folder / "logs/rank0.log").symlink_to("/dev/full")  # whose warning has nowhere to go
    reader, writer = os.pipe()
    os.close(reader)
    command = [*RUN, "--devices", "2", "--max-restarts", "1", "--log-dir", "logs", place.write("train.py", script)]
    subprocess.run(command, cwd=place.folder, env=place.env, stdout=writer, stderr=writer, check=True, timeout=PATIENCE)
    os.close(writer)
    assert log_of(place, 1).count("a line of output\n") == 20_000


@pytest.mark.slow
def test_a_warm_rank_can_change_the_encoding_of_its_pipes(place):
    after = "import io; sys.stdout.reconfigure(encoding='ascii'); kept = io.TextIOWrapper(sys.stderr.buffer)"
    job = warm.start(place, "--tag-output", after=after).says(warm.READY).says('"pid"', 2)
    os.kill(int(re.findall(r'"pid": (\d+)', job.output)[0]), signal.SIGKILL)
    job.says('"warm": true', 2)
