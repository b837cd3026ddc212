"""One estimate: fork a process, make it rank 0 of a pretended job, and run the script there for two steps."""

import faulthandler
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from fabric._core.config.settings import Config
from fabric._estimate import failure, like_cuda, one_rank
from fabric._estimate.files import landlock, outputs, weights
from fabric._estimate.files.overlay import DEVICES, Overlay, caches_made, download_caches
from fabric._estimate.result import Estimate
from fabric._estimate.tensors import reading
from fabric._estimate.tensors.ledger import Ledger
from fabric._estimate.tensors.mode import DryRunMode
from fabric._estimate.tensors.storages import Allocator
from fabric._estimate.training import STEPS, Training
from fabric.errors import UsageError

_OUTPUT = "output.txt"
_LINES_SHOWN = 12


def estimate(config: Config, target: Sequence[str]) -> Estimate:
    """`target` is a script, or -m and a module, and then its arguments. This process is left as it is."""
    forking = multiprocessing.get_context("fork")  # so that torch is imported once for all strategies
    reader, writer = forking.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="fabric-") as folder, caches_made(), reader, writer:
        scratch = Path(folder).resolve()
        process = forking.Process(target=_in_child, args=(config, list(target), scratch, writer))
        process.start()
        try:
            while not wait([reader], timeout=0.2) and process.is_alive():  # its workers may hold the pipe open
                pass
            outcome = reader.recv() if reader.poll() else f"Its process ended with status {process.exitcode}."
        finally:
            process.kill()
            process.join()
        if isinstance(outcome, Estimate):
            return outcome
        printed = (scratch / _OUTPUT).read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
    last_lines = ["Its last output was:", *(f"  {line}" for line in printed)] if printed else []
    raise UsageError("\n".join([outcome, *last_lines]))


def _in_child(config: Config, target: list[str], scratch: Path, parent: Connection) -> None:
    finish, ledger = partial(_finish, parent), Ledger()
    training = Training(ledger, finish)
    try:
        _keep_output_in(scratch / _OUTPUT)
        mode = _pretend(config, scratch, ledger)
        training.install()
        with mode:
            _run(target)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            finish(failure.explain(error, os.path.abspath(target[0])))
    finish(
        f"It ended after {training.steps} optimizer step(s), and an estimate needs {STEPS}. Let it train for longer."
    )


def _keep_output_in(path: Path) -> None:
    """What the script prints is made up, so it is shown only beside an error."""
    sys.stdout = sys.stderr = file = path.open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)
    faulthandler.enable(file, all_threads=False)


def _pretend(config: Config, scratch: Path, ledger: Ledger) -> DryRunMode:
    os.environ["FABRIC_ESTIMATE"] = "1"
    landlock.allow_writes_only_in([str(scratch), DEVICES, *download_caches()])
    overlay = Overlay(scratch)
    overlay.install()
    weights.install()
    outputs.install(scratch)
    one_rank.install(config)
    like_cuda.install()
    allocator = Allocator(ledger)
    allocator.follow_storage_methods()
    reading.show_stand_ins(on_read=overlay.close_caches)
    mode = DryRunMode(allocator, on_read=overlay.close_caches)
    os.register_at_fork(after_in_child=partial(setattr, mode, "is_in_worker", True))
    return mode


def _run(target: list[str]) -> None:
    if target[0] == "-m":
        sys.argv = target[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = target
        sys.path.insert(0, os.path.dirname(os.path.realpath(target[0])))
        runpy.run_path(os.path.abspath(target[0]), run_name="__main__")


def _finish(parent: Connection, outcome: Estimate | str) -> NoReturn:
    """End at once. An exception would run the script's `finally` blocks and exit handlers, which save and upload."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a loader would raise an error for its workers
    for worker in multiprocessing.active_children():
        worker.kill()
    parent.send(outcome)
    os._exit(0)
