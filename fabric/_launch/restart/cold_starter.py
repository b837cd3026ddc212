"""How `fabric run` starts its ranks, each in a new interpreter. `warm_starter.py` has a quicker way for restarts."""

from collections.abc import Callable, Mapping, Sequence

from fabric._launch.detect.cluster import Cluster
from fabric._launch.start import rank_process
from fabric._launch.supervise.output import Output
from fabric._launch.supervise.supervisor import Worker


class Starter:
    """Starts this machine's ranks on `target`, with the variables `env`."""

    def __init__(self, target: Sequence[str], env: Mapping[str, str], output: Output) -> None:
        self._target, self._env, self._output = list(target), env, output

    def start(self, clusters: list[Cluster], signals: Callable[[], list[int]]) -> list[Worker]:
        """Start a rank for each position. Any of the `signals` ends a wait."""
        workers = []
        for cluster in clusters:
            with self._output.streams(cluster) as streams:
                workers.append(self._start_rank(cluster, streams))
        return workers

    def prepare(self, clusters: list[Cluster], workers: list[Worker]) -> None:
        """Called often while ranks run that may have to start again. It must not wait."""

    def _start_rank(self, cluster: Cluster, streams: tuple[int, int]) -> Worker:
        return rank_process.start(self._target, cluster, self._env, streams=streams)
