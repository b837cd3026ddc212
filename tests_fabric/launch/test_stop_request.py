"""`should_stop()` shares its signals with the program, and gives them back."""

import gc
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabric import Fabric
from fabric._launch.supervise import stop_request
from tests_fabric.launch.test_function import forked


def in_a_fork(function):
    """The exit status of a process that calls the function."""

    def run():
        stop_request.reset()  # earlier tests may have left Fabrics that listen
        function()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("thread", [False, True])
def test_the_programs_own_handler_is_called_once(number, thread):
    def scenario(fabric):
        def should_stop():
            return ThreadPoolExecutor().submit(fabric.should_stop).result() if thread else fabric.should_stop()

        calls = []
        signal.signal(number, lambda number, _: calls.append(number))
        assert not should_stop()
        signal.raise_signal(number)
        return calls, should_stop()

    assert forked().launch(scenario) == ([number], True)


def test_a_later_handler_that_calls_fabrics_is_called_too():
    def scenario(fabric):
        calls = []
        fabric.should_stop()
        earlier = signal.signal(signal.SIGUSR1, lambda *args: calls.append(earlier(*args)))
        fabric.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        return len(calls), fabric.should_stop()

    assert forked().launch(scenario) == (1, True)


def test_the_signals_are_given_back_when_the_launched_function_returns():
    def scenario():
        signal.signal(signal.SIGUSR1, print)
        fabric = Fabric(accelerator="cpu", devices=1)
        fabric.launch(Fabric.should_stop)
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == (signal.SIG_DFL, print)

    assert in_a_fork(scenario) == 0


def test_sigterm_ends_the_process_again_once_the_fabric_has_gone():
    def scenario():
        Fabric(accelerator="cpu", devices=1).should_stop()
        gc.collect()
        signal.raise_signal(signal.SIGTERM)

    assert in_a_fork(scenario) == -signal.SIGTERM
