"""fabric's own messages can be silenced and turned up, but the report of a failure always shows."""

import contextlib
import os
import subprocess
from unittest import mock

import pytest

from fabric._core.process.log import logger
from tests_fabric.helpers.processes import PATIENCE, RUN


@pytest.mark.parametrize(("level", "restart", "process"), [("ERROR", 0, 0), ("INFO", 1, 0), ("DEBUG", 1, 2)])
def test_the_level_reaches_the_command(place, level, restart, process):
    script = place.write("train.py", "1 / 0")
    job = place.start(*RUN, "--max-restarts", 1, script, FABRIC_LOG_LEVEL=level)
    assert job.fails().endswith("fabric: rank 0 failed at train.py:1 with ZeroDivisionError: division by zero")
    assert job.output.count("fabric: restart 1 of 1") == restart
    assert job.output.count("fabric: rank 0 is process") == process


def test_a_message_with_nowhere_to_go_does_not_stop_a_restart(place):
    script = """
    import os, sys
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    open("restarted", "w").close()
    """
    reader, writer = os.pipe()
    os.close(reader)
    command = [*RUN, "--max-restarts", "1", place.write("train.py", script)]
    subprocess.run(command, cwd=place.folder, env=place.env, stderr=writer, timeout=PATIENCE)
    os.close(writer)
    assert (place.folder / "restarted").exists()


def test_a_message_is_one_write_which_another_ranks_output_cannot_split():
    with contextlib.redirect_stderr(mock.Mock()) as stderr:
        logger.warning("a whole line")
    assert [text for (text,), _ in stderr.write.call_args_list if text] == ["fabric: a whole line\n"]
