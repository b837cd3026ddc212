"""Ranks that hang, and ranks that are only slow."""

import io
import logging
import os
import signal
import time

from tests_fabric.soak.faults.kinds import kind, wait_until

SHORT_TIMEOUT = 3


def stuck_in_an_upload(seconds):
    time.sleep(seconds)


@kind
def hang(attempt):
    def strike(attempt, training):
        if attempt.is_victim(training):
            attempt.struck()
            stuck_in_an_upload(1000)
        attempt.chance.choice([training.checkpoint, training.resume, lambda: training.train(1)])()
        time.sleep(1000)

    error = attempt.launch_with_timeout(strike, SHORT_TIMEOUT)
    if f"[{attempt.victim}]" not in str(error) or "stuck_in_an_upload" not in str(error):
        attempt.findings.add("unexplained", repr(error))


@kind
def rank_stopped_in_a_save(attempt):
    """As when a machine loses power: its rank neither answers nor closes its connections."""

    def strike(attempt, training):
        def stop(name, value):
            if attempt.is_victim(training):
                attempt.struck()
                os.kill(os.getpid(), signal.SIGSTOP)
            return True

        training.fabric.checkpoint(training.checkpoints, training.state, training.step, filter={"model": stop})

    error = attempt.launch_with_timeout(strike, SHORT_TIMEOUT)
    if "has waited" not in str(error):
        attempt.findings.add("unexplained", repr(error))


@kind
def rank_that_outlasts(attempt):
    """It goes on until it has logged its stack, and must not be ended."""

    def strike(attempt, training):
        if attempt.is_victim(training):
            log = io.StringIO()
            logging.getLogger("fabric").addHandler(logging.StreamHandler(log))
            wait_until(lambda: "in wait_until" in log.getvalue())
            attempt.struck()

    if error := attempt.launch_with_timeout(strike, SHORT_TIMEOUT):
        raise error
