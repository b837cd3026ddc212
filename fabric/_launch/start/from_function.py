"""`launch(function)` by spawn or fork: the caller supervises the ranks, and gets the result or the first failure."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from fabric._core.process import exit_hooks, pickled_errors, thread_shutdown
from fabric._launch.detect.cluster import Cluster
from fabric._launch.detect.cores import thread_share
from fabric._launch.start import fork_errors
from fabric._launch.start.from_script import grace_period, is_interactive, plan
from fabric._launch.start.rank_main import attach
from fabric._launch.start.rank_process import announce, is_supervised
from fabric._launch.supervise.failure import Failure
from fabric._launch.supervise.record_signals import record_signals
from fabric._launch.supervise.supervisor import Worker, supervise
from fabric.errors import ConfigError, RankFailedError

_Payload = Callable[[], Any] | bytes
"""A task, or its pickle."""


def run(task: Callable[[], Any], start_method: str, local_size: int, num_nodes: int, device_type: str = "cpu") -> Any:
    """Run `task` in a new process for each rank of this machine, and return the first result that is not None."""
    if start_method == "fork":
        fork_errors.check_before_fork(device_type)
    # Plain pickle, not multiprocessing's, which would put the tensors in shared memory for all ranks to write to.
    payload = task if start_method == "fork" else _pickled(task)
    clusters, port_holder = plan(local_size, num_nodes)
    with port_holder or contextlib.nullcontext(), record_signals() as received:
        workers = _start_ranks(payload, clusters, start_method, device_type)
        failure = supervise(workers, lambda: received, grace_period(), answer_ctrl_c=not is_supervised())
    if failure is not None:
        _raise_in_caller(failure, workers, received)
    results = (pickle.loads(worker.payload) for worker in workers if worker.payload)
    return next((result for result in results if result is not None), None)


def _start_ranks(payload: _Payload, clusters: list[Cluster], start_method: str, device_type: str) -> list[Worker]:
    context: Any = multiprocessing.get_context(start_method)
    workers: list[Worker] = []
    errors: list[BaseException] = []

    def start_all() -> None:
        try:
            for cluster in clusters:
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = (payload, cluster, theirs, start_method, device_type)
                    process = context.Process(target=_run_rank, args=arguments)
                    process.start()
                exit_code = partial(getattr, process, "exitcode")
                workers.append(Worker(cluster.ranks.global_rank, process.pid, exit_code, ours))
        except BaseException as error:
            errors.append(error)

    # Start them from a new thread: a child forked from a thread that has used OpenMP hangs in its first parallel loop.
    # A thread pool would not do, since the rank's own children would try to join its threads as they exit.
    starter = threading.Thread(target=start_all)
    starter.start()
    starter.join()
    if errors:
        for worker in workers:
            worker.kill()
        raise errors[0]
    return workers


def _raise_in_caller(failure: Failure, workers: list[Worker], received: list[int]) -> NoReturn:
    """End as the caller would have, had it run the function itself: by the same signal or the same exception."""
    if received and failure.status == 128 + received[0]:
        if received[0] == signal.SIGINT:
            raise KeyboardInterrupt(failure.summary)
        announce(failure)
        sys.exit(failure.status)
    rank_failed = RankFailedError(f"{failure.summary}\n\n{failure.details}".strip())
    try:
        failed = next(worker for worker in workers if worker.failure and worker.failure.when == failure.when)
        error = pickle.loads(failed.payload)
    except Exception:  # the rank was killed, or its exception does not survive pickling
        raise rank_failed from None
    raise error from rank_failed


def _pickled(task: Callable[[], Any]) -> bytes:
    advice = "Define the function at the top level of a file, or use strategy='ddp_fork' ('ddp_notebook')."
    try:
        payload = pickle.dumps(task)
    except Exception as error:
        raise ConfigError(f"The launched function and its arguments cannot be pickled: {error}. {advice}") from None
    if is_interactive() and b"__main__" in payload:
        raise ConfigError(f"A spawned process cannot import what was defined in a notebook or at a prompt. {advice}")
    return payload


def _run_rank(payload: _Payload, cluster: Cluster, channel: Connection, start_method: str, device_type: str) -> None:
    os.setsid()
    attach(channel, cluster.ranks.global_rank, pickle_error=pickled_errors.pickled)
    os.environ.update(cluster.environment())
    if threads := thread_share(cluster.ranks.local_size):
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    status = 0
    try:
        if start_method != "spawn":
            fork_errors.check_after_fork(device_type)
        task = pickle.loads(payload) if isinstance(payload, bytes) else payload
        result = _call_and_wait(task)
        exit_hooks.finish()
        channel.send((None, result))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            status = 1
            exit_hooks.report(error if start_method == "spawn" else fork_errors.explain(error))
        exit_hooks.finish_or_die()
    exit_hooks.flush()
    os._exit(status)  # a fork must not run its parent's exit handlers


def _call_and_wait(task: Callable[[], Any]) -> bytes:
    """The pickle of the task's result, once its threads have ended too. They may still need the process group."""
    try:
        result = pickle.dumps(task())
    except SystemExit as exit:
        if not exit.code:
            thread_shutdown.wait_for_threads()
        raise
    thread_shutdown.wait_for_threads()
    return result
