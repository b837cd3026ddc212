"""From a bound strategy to running ranks.

There are two ways to launch. `start_here` makes the calling process one of the ranks. `spawn` starts a new process for
every rank, and the caller stays outside the job and waits for the result.
"""

import os
from collections.abc import Callable
from typing import Any

from fabric._comm.join import group
from fabric._core.config.settings import Config
from fabric._launch.detect import current_rank
from fabric._launch.detect.cluster import FABRIC_RUN, LAUNCH, detect
from fabric._launch.start import from_script, rank_process
from fabric.errors import UsageError
from fabric.strategies import Strategy


def starts_at_once() -> bool:
    """Whether constructing a Fabric joins the job: under `fabric run`, other libraries expect the process group."""
    cluster = detect()
    has_options = Config().environment().keys() <= os.environ.keys()  # so do the ranks that the script itself starts
    return cluster is not None and cluster.launcher in (FABRIC_RUN, LAUNCH) and has_options


def spawns(strategy: Strategy) -> bool:
    """Whether launching means new processes for all ranks, with the caller left outside the job."""
    return strategy.start_method != "popen" and strategy.cluster is None


def start_here(strategy: Strategy) -> None:
    """Make this process a rank, starting the others from the script if nobody else has."""
    rank_process.end_of_imports()
    if strategy.started:
        return
    if strategy.world_size > 1 and current_rank.works_for_its_rank():
        return  # a spawned loader worker, which imports the script again
    if strategy.cluster is not None or strategy.world_size == 1 or strategy.is_detached:
        strategy.start()
    else:
        group.leave()
        strategy.accelerator.before_launch(strategy.ranks.local_size, strategy.ranks.num_nodes)
        strategy.start(from_script.start_others(strategy.ranks.local_size, strategy.ranks.num_nodes))


def spawn(strategy: Strategy, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `function` on new ranks, and bring rank 0's result and trained weights back."""
    from fabric import _launched_function

    if strategy.started:
        raise UsageError(
            "This Fabric has been used in this process already, so it cannot launch. Use it inside the function only."
        )
    rank_process.end_of_imports()
    group.leave()
    strategy.accelerator.before_launch(strategy.ranks.local_size, strategy.ranks.num_nodes)
    return _launched_function.run(strategy, function, args, kwargs)
