"""Running scenarios under `horovodrun`. One job serves them all, and a failure ends it, so that none inherits it."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parents[2]
_running = {}


def horovodrun(ranks, *target):
    """The command line that runs Python on that many ranks."""
    return [str(Path(sys.executable).with_name("horovodrun")), "--gloo", "-np", str(ranks), sys.executable, *target]


def run(job, call, precision):
    """`call(fabric)` on each of the job's ranks."""
    if job.ranks not in _running:
        _start(job.ranks)
    _, waiting = _running[job.ranks]
    waiting, results = list(waiting), []
    try:
        for connection in waiting:
            connection.send_bytes(cloudpickle.dumps((call, precision)))
        while waiting:
            for connection in wait(waiting):
                failure, result = connection.recv()
                assert failure is None, failure
                waiting.remove(connection)
                results.append(result)
    except BaseException:
        _stop(job.ranks, signal.SIGTERM)
        raise
    return results[0]


def _start(ranks):
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket", backlog=ranks) as listener:
        process = subprocess.Popen(horovodrun(ranks, "-m", __name__, listener.address), cwd=ROOT)
        _running[ranks] = process, [listener.accept() for _ in range(ranks)]
    atexit.register(_stop, ranks)


def _stop(ranks, number=None):
    if ranks in _running:
        process, connections = _running.pop(ranks)
        for connection in connections:
            connection.close()
        if number:
            process.send_signal(number)
        process.wait(60)


def _serve(address):
    import torch

    from fabric import Fabric

    torch.set_num_threads(1)
    connection, environment = Client(address), dict(os.environ)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            call, precision = pickle.loads(message)
            connection.send((None, Fabric(accelerator="cpu", strategy="horovod", precision=precision).launch(call)))
        except BaseException:
            connection.send((traceback.format_exc(), None))
        os.environ.clear()
        os.environ.update(environment)


if __name__ == "__main__":
    _serve(sys.argv[1])
