"""How the `fabric run` commands of several machines start, fail and restart together, through torch's store.

The first machine serves the store. During a round, each machine has a thread that, five times a second, adds to its
heartbeat and reads the others' news. Only that thread uses the store then, since a call into a network that has gone
may never return. Values are text or JSON. The keys of a round:

    heartbeat/<node>   a counter, which the first machine watches. The second watches the first's
    lost               a machine whose heartbeat has stopped
    outcome/<node>     how the round has ended on a machine: its failure, or null
    failed             the first machine to report a failure
    ended              how many machines have written their outcome
    read               how many have read all the outcomes
"""

import json
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING

from typing_extensions import override

from fabric._launch.detect import job_identity
from fabric._launch.detect.cluster import Cluster
from fabric._launch.detect.rendezvous import join_timeout, open_store, wait_for
from fabric._launch.restart.rounds import Options, Round
from fabric._launch.supervise.failure import Failure
from fabric.errors import ConfigError, LaunchError

if TYPE_CHECKING:
    from torch.distributed import Store

DEFAULT_PORT = 29400
TICK = 0.2
"""Seconds between two looks at the store."""


def to_json(failure: Failure | None) -> str:
    """A failure as it goes into the store."""
    return json.dumps(failure and asdict(failure))


def from_json(text: bytes) -> Failure | None:
    """The reverse of `to_json`."""
    fields = json.loads(text)
    return Failure(**fields) if fields else None


class FixedMachines:
    """A job of a fixed number of machines, which have all joined."""

    def __init__(self, options: Options, num_nodes: int) -> None:
        from torch.distributed import DistError

        self._options, self._size, self._port = options, num_nodes, options.port or DEFAULT_PORT
        node, timeout = options.node_rank, timedelta(seconds=2 * LinkedRound.lost_after)
        self._store = open_store(options.address, self._port, serve=node == 0, one_machine=False, timeout=timeout)
        if self._store.add(f"joined/{node}", 1) > 1:
            raise ConfigError(f"--node-rank {node} has joined this job already. Give each machine its own.")
        self.identity = self._store.compare_set("identity", "", job_identity.new()).decode()
        self._store.set(f"options/{node}", options.common_flags())
        missing = list(range(num_nodes))

        def all_here() -> bool:
            missing[:] = [node for node in missing if not self._has_joined(node)]
            return not missing

        advice = f"Start `fabric run` there with that --node-rank, and check that it can reach {options.address}."
        try:
            wait_for(all_here, lambda: f"machine(s) {missing} to join", advice, join_timeout())
        except DistError:
            raise LaunchError("Machine 0 gave up before all machines had joined. Its output says why.") from None

    def _has_joined(self, node: int) -> bool:
        if not self._store.check([f"options/{node}"]):
            return False
        ours, theirs = self._options.common_flags(), self._store.get(f"options/{node}").decode()
        if theirs != ours:
            time.sleep(1)  # the others need the store to find that out too
            raise ConfigError(f"This machine runs with {ours}, but machine {node} with {theirs}. Make them equal.")
        return True

    def next_round(self, restarts: int, received: list[int]) -> Round:
        """The machines have concluded the last round together, so all come to this one."""
        options = self._options
        clusters = options.clusters(options.node_rank, self._size, options.address, self._port, restarts, "none")
        return LinkedRound(clusters, received, self._store, restarts)

    def close(self, failure: Failure | None) -> None:
        """All machines know how the last round has ended."""


class LinkedRound(Round):
    """A round of several machines, with the thread that links this one to the others."""

    lost_after = 20
    """After this many seconds without a heartbeat, a machine counts as lost."""

    def __init__(self, clusters: list[Cluster], received: list[int], store: "Store", number: int) -> None:
        from torch.distributed import PrefixStore

        super().__init__(clusters, received)
        self._store = PrefixStore(f"round/{number}", store)
        self._node, self._size = clusters[0].ranks.node_rank, clusters[0].ranks.num_nodes
        self._own_outcome: Future[Failure | None] = Future()
        self._job_outcome: Future[Failure | None] = Future()
        self._first_failure: Failure | None = None
        self._lost: Failure | None = None
        self._last_answer = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @override
    def failure(self) -> Failure | None:
        if self._lost is None and time.monotonic() - self._last_answer > self.lost_after:
            self._lost = self._loss_of(0)
        return self._lost or self._first_failure

    @override
    def conclude(self, own_failure: Failure | None) -> Failure | None:
        self._own_outcome.set_result(own_failure)
        earlier_signals = len(self._received)
        try:
            while not wait([self._job_outcome], timeout=0.05).done:
                if len(self._received) > earlier_signals:
                    return Failure.of_signal(self._received[-1])
                if self.failure() and self._lost:
                    time.sleep(1 if self._node == 0 else 0)  # the others need the store to learn which machine it was
                    return own_failure if own_failure and own_failure.no_restart else self._lost
            return self._job_outcome.result()
        finally:  # a thread that returned from torch while Python is exiting would abort the process
            self._closed.set()
            self._thread.join(1)

    def _run(self) -> None:
        watched = {0: range(1, self._size), 1: range(1)}.get(self._node, range(0))
        heartbeats = {node: (0, time.monotonic()) for node in watched}
        has_written = False
        try:
            while not self._closed.is_set():
                self._store.add(f"heartbeat/{self._node}", 1)
                self._check_heartbeats(heartbeats)
                has_new_outcome = self._own_outcome.done() and not has_written
                self._write_requests()
                if has_new_outcome:
                    has_written = True
                    self._write_outcome(self._own_outcome.result())
                all_ended = self._store.add("ended", 0) == self._size
                self._read_news()
                if all_ended:
                    self._job_outcome.set_result(self._read_outcomes())
                    return
                self._last_answer = time.monotonic()
                self._closed.wait(TICK)
        except RuntimeError:
            self._lost = self._lost or self._loss_of(0)

    def _check_heartbeats(self, heartbeats: dict[int, tuple[int, float]]) -> None:
        """`heartbeats` has each watched machine's last count, and when that was first seen."""
        for node, (last_count, since) in heartbeats.items():
            count = self._store.add(f"heartbeat/{node}", 0)
            if count > last_count:
                heartbeats[node] = (count, time.monotonic())
            elif time.monotonic() - since > self.lost_after:
                self._store.set("lost", str(node))

    def _write_requests(self) -> None:
        """For a subclass: write keys of its own, which the others then read before they conclude the round."""

    def _write_outcome(self, failure: Failure | None) -> None:
        self._store.set(f"outcome/{self._node}", to_json(failure))
        if failure:
            self._store.compare_set("failed", "", str(self._node))
        self._store.add("ended", 1)

    def _read_news(self) -> None:
        store = self._store
        if store.check(["lost"]):
            self._lost = self._loss_of(int(store.get("lost")))
        if store.check(["failed"]) and (first := from_json(store.get(f"outcome/{int(store.get('failed'))}"))):
            self._first_failure = replace(first, when=0)  # clocks differ between machines, and it came before any here

    def _read_outcomes(self) -> Failure | None:
        """The round's first failure that is not the effect of another."""
        outcomes = [self._first_failure, *(from_json(self._store.get(f"outcome/{node}")) for node in range(self._size))]
        self._store.add("read", 1)
        deadline = time.monotonic() + self.lost_after / 2
        while self._node == 0 and self._store.add("read", 0) < self._size and time.monotonic() < deadline:
            time.sleep(0.05)  # the store must outlive its readers
        return min(filter(None, outcomes), key=lambda failure: failure.is_secondary, default=None)

    def _loss_of(self, node: int) -> Failure:
        return Failure(f"machine {node} (--node-rank) was lost: it has stopped answering", no_restart=True, when=0)
