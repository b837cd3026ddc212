"""What `fabric run` does on one machine: start the ranks, watch them, and start them again after a failure."""

import signal
import sys
from collections.abc import Mapping, Sequence
from functools import partial

from fabric._core.process.log import logger
from fabric._launch.detect import job_identity
from fabric._launch.restart.cold_starter import Starter
from fabric._launch.restart.elastic_machines import ElasticMachines
from fabric._launch.restart.fixed_machines import FixedMachines
from fabric._launch.restart.rounds import Machines, OneMachine, Options, Round
from fabric._launch.start.rank_main import MAY_RESTART
from fabric._launch.supervise.failure import Failure
from fabric._launch.supervise.output import Output
from fabric._launch.supervise.record_signals import record_signals
from fabric._launch.supervise.supervisor import Worker, supervise


def run(
    target: Sequence[str], env: Mapping[str, str], options: Options, output: Output, preload: Sequence[str] | None
) -> Failure | None:
    """Run this machine's part of the job, and return the failure that ended it.

    Args:
        target: A script or `-m` and a module, then its arguments.
        env: Variables for the ranks.
        options: The job's shape.
        output: Where the ranks' output goes.
        preload: More packages to keep imported for restarts. With None, restarts are cold.
    """
    machines: Machines
    if isinstance(options.num_nodes, range):
        machines = ElasticMachines(options, options.num_nodes)
    else:
        machines = FixedMachines(options, options.num_nodes) if options.num_nodes > 1 else OneMachine(options)

    env = {**env, **job_identity.environment(machines.identity), "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts)}
    if may_restart := options.max_restarts > 0 or isinstance(options.num_nodes, range):
        env[MAY_RESTART] = "1"
    starter = Starter(target, env, output)
    if may_restart and preload is not None and sys.platform == "linux":
        from fabric._launch.restart.warm_starter import WarmStarter

        starter = WarmStarter(target, env, output, preload)

    with record_signals() as received:
        failure = _run_rounds(machines, starter, options, output, received)
        machines.close(failure)
    return failure


def _run_rounds(
    machines: Machines, starter: Starter, options: Options, output: Output, received: list[int]
) -> Failure | None:
    restarts = 0
    while isinstance(this := machines.next_round(restarts, received), Round):
        restarts = this.clusters[0].attempt  # a machine that joins late learns it from the others
        workers = starter.start(this.clusters, this.signals)
        failure = supervise(workers, this.signals, options.grace_period, partial(_poll, this, starter, workers))
        output.finish({worker.rank: worker.failure for worker in workers}, failure)
        failure = this.conclude(failure)
        if received or this.is_last:
            return failure
        if this.change:
            if failure and failure.summary != Failure.of_signal(signal.SIGTERM).summary:
                failure.show()  # such as an error in the save that SIGTERM asked for
            logger.warning("%s, so the ranks start again", this.change)
        elif failure is None or failure.no_restart or restarts == options.max_restarts:
            return failure
        else:
            restarts += 1
            failure.show()
            logger.warning("restart %d of %d", restarts, options.max_restarts)
    return this


def _poll(this: Round, starter: Starter, workers: list[Worker]) -> Failure | None:
    """While the ranks run, get the next ones ready, and look for a failure on another machine."""
    starter.prepare(this.clusters, workers)
    return this.failure()
