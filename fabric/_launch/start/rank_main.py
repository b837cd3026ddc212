"""What the process of a rank that fabric has started does before and after the script."""

import atexit
import faulthandler
import gc
import os
import runpy
import signal
import sys
import types
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from fabric._core.process import exit_hooks
from fabric._launch.detect import current_rank, job_identity
from fabric._launch.detect.cluster import FABRIC_RUN, detect
from fabric._launch.start import hydra_folder, import_report, rank_process
from fabric._launch.supervise import stop_request
from fabric._launch.supervise.failure import Failure
from fabric._launch.supervise.stop_signals import STOP_SIGNALS

MAY_RESTART = "FABRIC_MAY_RESTART"
"""An environment variable that tells a rank that its job has restarts, or is elastic."""
_USUAL_GC_THRESHOLD = gc.get_threshold()[0]
_IMPORT_GC_THRESHOLD = 99_999


def main() -> None:
    """The entry point of a rank that starts in a new interpreter."""
    _, descriptor, *target = sys.argv
    run(Connection(int(descriptor)), target)


def run(
    channel: Connection, target: list[str], check_variables: Callable[[import_report.Changes], None] | None = None
) -> None:
    """Run the script or module as `python` would, and report a failure on the channel.

    A rank of a warm restart gives `check_variables`, which is called when the script launches.
    """
    os.set_inheritable(channel.fileno(), False)
    attach(channel, int(os.environ["RANK"]))
    job_identity.take_from_environment()
    faulthandler.enable(all_threads=False)  # a crash in native code then shows its Python line
    gc.set_threshold(_IMPORT_GC_THRESHOLD)  # otherwise a seventh of the time to import torch goes to collections
    rank_process.at_launch.append(_collect_garbage_as_usual)
    may_restart = os.environ.pop(MAY_RESTART, None) is not None
    if (cluster := detect()) and cluster.launcher == FABRIC_RUN:
        rank_process.at_launch.append(partial(hydra_folder.check_shared, cluster.ranks.world_size, may_restart))
    if packages := os.environ.pop(import_report.PACKAGES, None):
        import_report.at_first_launch(packages.split(","), check_variables)
    atexit.register(exit_hooks.flush)
    for stream in (sys.stdout, sys.stderr):  # write whole lines, so that those of different ranks do not mix
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.orig_argv = [sys.executable, *target]
    script = types.ModuleType("__main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script  # the second is its name in a spawned process
    if may_restart:
        atexit.register(_shorten_exit_after_failure, script)
    try:
        if target[0] == "-m":
            sys.argv = ["-m", *target[2:]]
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(target[1])  # type: ignore[attr-defined]
        else:
            script.__file__ = os.path.abspath(target[0])
            sys.argv = target
            sys.path.insert(0, os.path.dirname(os.path.realpath(target[0])))
            with open(target[0], "rb") as source:
                code = compile(source.read(), script.__file__, "exec")
            exec(code, vars(script))
    except SystemExit as exit:
        if not exit.code:
            raise
        exit_hooks.report(exit)
        sys.exit(exit.code if isinstance(exit.code, int) else 1)
    except BaseException as error:
        below_this_frame = error.__traceback__.tb_next if error.__traceback__ else None
        exit_hooks.report(error.with_traceback(below_this_frame))
        sys.exit(1)


def attach(channel: Connection, rank: int, pickle_error: Callable[[BaseException], bytes | None] | None = None) -> None:
    """Make this process report its failure to its supervisor. With `pickle_error`, the exception is sent too."""

    def report(error: BaseException) -> None:
        payload = pickle_error(error) if pickle_error else None
        ranks = current_rank.recorded_ranks()  # under XLA, a rank is a thread, whose index the supervisor does not know
        rank_process.send(Failure.of_error(ranks.global_rank if ranks else rank, error), payload)

    rank_process.set_supervisor(channel)
    current_rank.reset()
    stop_request.reset()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    exit_hooks.report_to(report)


def _collect_garbage_as_usual() -> None:
    """A script's own setting stands."""
    if gc.get_threshold()[0] == _IMPORT_GC_THRESHOLD:
        gc.set_threshold(_USUAL_GC_THRESHOLD)


def _shorten_exit_after_failure(script: types.ModuleType) -> None:
    """A restart waits for this process. Finalize the script's objects, such as open files, and leave the libraries'."""
    if exit_hooks.has_failed():
        while vars(script):
            vars(script).popitem()  # the latest first, so that a `__del__` still finds the script's imports
        gc.collect()
        gc.freeze()
