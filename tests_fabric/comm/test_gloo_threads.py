import sys
from pathlib import Path

import pytest

from fabric._comm.join import gloo_threads
from tests_fabric.helpers.harness import on_ranks, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@on_ranks(["ddp2-gloo"])
def test_torch_gives_gloos_threads_that_name(fabric):
    fabric.barrier()
    assert gloo_threads.THREAD_NAME in [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]


BUSY_AT_EXIT = """
import hashlib, os, threading
from pathlib import Path
from fabric import Fabric
from fabric._comm.join import gloo_threads

def work():
    Path("/proc/thread-self/comm").write_text(gloo_threads.THREAD_NAME)
    has_started.set()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000)  # which runs without the GIL
    os.write(1, b"finished")

Fabric(accelerator="cpu", devices=1, strategy="ddp").launch()
gloo_threads._PATIENCE = 100
has_started = threading.Event()
threading.Thread(target=work, daemon=True).start()
has_started.wait()
"""


def test_a_rank_waits_for_a_busy_thread_before_python_exits():
    done = python("-c", BUSY_AT_EXIT)
    assert (done.returncode, done.stdout) == (0, "finished"), done.stderr
