"""The inside of multiprocessing's fork server: making a rank's imports in advance, and becoming a rank after a fork.

All that the server can be told is which modules to import. So it imports this one, whose last lines find a request in
the environment. A forked rank must be as good as a cold one. Where imports make that impossible, `probe` says why.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from fabric._launch.start import rank_main, rank_process
from fabric._launch.start.import_report import Changes, Imports
from fabric._launch.supervise.stop_signals import STOP_SIGNALS

REQUEST = "FABRIC_PRELOAD_REQUEST"
"""An environment variable with the path of a pickle: a rank's command line, its variables, and its `Imports`."""
# The server imports for all ranks and restarts. With text in these, a module that needs one as a number raises.
_PER_RANK = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
_PR_SET_PDEATHSIG = 1
_PROBE_SECONDS = 20

_problem: str | None = "the fork server has not made the imports"


def _preload(target: list[str], variables: dict[str, str], imports: Imports) -> str | None:
    """Make the imports, and return why no rank can be forked after them, if so."""
    _set_environment({**variables, **{name: f"{name} is not known yet" for name in _PER_RANK}, **imports.changes})
    sys.argv, sys.path[:] = target, imports.path
    gc.disable()
    try:
        for name in ("numpy.random", "torch"):
            if name.partition(".")[0] in imports.modules:
                importlib.import_module(name)
        before = _process_state()
        for name in imports.modules:
            with contextlib.suppress(ImportError):  # an alias, or an error that the rank will meet for itself
                importlib.import_module(name)
    except Exception as error:
        return f"importing {name} in advance fails with {type(error).__name__}: {error}"
    gc.freeze()  # a collection would write to every object, and so copy the memory that the ranks share
    gc.enable()
    return next((f"an import {what}" for what, value in _process_state().items() if value != before[what]), None)


def _process_state() -> dict[str, Any]:
    """What a forked rank would not get from the imports. The keys complete the words "an import"."""
    random.random()  # a first draw rewrites the key, which then stays for hundreds of draws
    seeds: list[Any] = [random.getstate()[1][:-1]]
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.random()
        seeds.append(numpy_random.get_state()[1].tobytes())
    if torch := sys.modules.get("torch"):
        seeds.append(torch.initial_seed())
    return {
        "seeds a random generator": seeds,
        "starts a thread": threading.active_count(),
        "sets a signal handler": [signal.getsignal(number) for number in (signal.SIGINT, *STOP_SIGNALS)],
    }


def probe(channel: Connection) -> None:
    """In a trial fork: send the server's process id, and then what is wrong with its forks, or None.

    Only a forked process can tell whether a device's driver, or OpenMP, had started before it. OpenMP then hangs.
    """
    channel.send(os.getppid())
    problem = _problem
    if problem is None and (torch := sys.modules.get("torch")):
        from fabric._core.tensors import torch_private

        signal.alarm(_PROBE_SECONDS)
        torch.ones(1 << 17, device="cpu").sum()
        device = torch.accelerator.current_accelerator()
        if device is not None and torch_private.is_in_bad_fork(device.type):
            problem = "an import starts the device, as torch.cuda.is_available() does"
    channel.send(problem)


def run_rank(
    channel: Connection, target: list[str], variables: dict[str, str], imports: Imports, streams: list[Connection]
) -> None:
    """In a fork: become like a rank that has started cold, run the script, and exit as Python does."""
    os.setsid()
    _set_environment(variables)
    sys.path[:] = imports.path
    for stream, source in zip((sys.__stdout__, sys.__stderr__), streams, strict=True):
        _redirect(stream, source)
    _undo_multiprocessing()
    if numpy_random := sys.modules.get("numpy.random"):  # Python seeds its own generator anew in every fork
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    start_cold = partial(_start_cold, channel, target, variables, os.getcwd())

    def check(changes: Changes) -> None:
        """The script must have set what the imports have seen. What it has not set at all, they had set."""
        if not changes.items() <= imports.changes.items():
            start_cold()
        _set_environment({**os.environ, **imports.changes})

    status = 0
    try:
        rank_main.run(channel, target, check)
    except SystemExit as exit:
        status = int(exit.code or 0)
    # multiprocessing would use `os._exit`, which runs no exit handler and loses what open files have buffered.
    ctypes.pythonapi.Py_Exit(status)


def _undo_multiprocessing() -> None:
    """Let the script find what it would in a main process."""
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    multiprocessing.set_start_method(None, force=True)
    vars(multiprocessing.process)["_parent_process"] = None
    atexit.register(logging.shutdown)  # newer Pythons drop the server's exit handlers


def _start_cold(channel: Connection, target: list[str], variables: dict[str, str], directory: str) -> None:
    os.set_inheritable(channel.fileno(), True)
    os.chdir(directory)
    os.execve(sys.executable, rank_process.command(channel.fileno(), target), variables)


def _redirect(stream: Any, source: Connection) -> None:
    """Move a descriptor under stdout or stderr, and keep the object, which imported modules may hold.

    It is initialized again, since it remembers whether its first file could seek. A pipe or a terminal cannot, so
    `sys.stdout.reconfigure(encoding=...)` would fail.
    """
    stream.flush()  # what the imports have printed
    with source:
        os.dup2(source.fileno(), stream.fileno())
    raw = io.FileIO(stream.fileno(), "wb", closefd=False)
    raw.name = stream.name
    stream.__init__(raw, stream.encoding, stream.errors, write_through=True)


def _set_environment(variables: Mapping[str, str | None]) -> None:
    os.environ.clear()
    os.environ.update({name: value for name, value in variables.items() if value is not None})


def _become_server(request: str) -> str | None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the imports may last longer than `fabric run`
    os.setsid()
    for number in STOP_SIGNALS:  # a scheduler signals every process, and only the server learns how its forks end
        signal.signal(number, signal.SIG_IGN)
    with open(os.devnull, "w") as nothing:  # what the imports print has been seen once
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    with open(request, "rb") as file:
        return _preload(*pickle.load(file))


if REQUEST in os.environ:
    _problem = _become_server(os.environ[REQUEST])
