"""A job whose number of machines may change, as with `fabric run --num-nodes 2:4`.

The machine that has the main address is the *host*. It serves the store, so the job cannot outlive it, and it chooses
the machines of each round from those that are waiting. Within a round they run as a job of fixed size does
(`fixed_machines.py`). A failure or a lost machine ends the round, and costs a restart. A machine that joins, or that is
told to leave, ends it too, but at no cost: the ranks get SIGTERM, so that they can save first.

torchelastic's rendezvous is not used, because it unpickles what it finds in the store. The keys:

    tickets            how many machines have come, beside the host. Each keeps its ticket, and the host's is 0
    waiting/<ticket>   a counter, to which a machine adds for as long as it waits for a round
    latest             the latest round: its number, the restarts before it, and its machines' tickets
    closed             how the job has ended
"""

import json
import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from typing_extensions import override

from fabric._core.process.log import logger
from fabric._launch.detect import addresses, job_identity, rendezvous
from fabric._launch.detect.cluster import LOOPBACK, Cluster
from fabric._launch.restart.fixed_machines import DEFAULT_PORT, TICK, LinkedRound, from_json, to_json
from fabric._launch.restart.rounds import Options, Round
from fabric._launch.supervise.failure import Failure
from fabric.errors import ConfigError, LaunchError

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")

# In seconds.
_LOST_AFTER = 15
_GONE_AFTER = 2  # how long a machine counts as waiting after it has last said so
_LAST_CALL = 5  # how long a round that has enough machines waits for more
_LINGER = 2  # how long the host stays, so that waiting machines learn that the job has ended

_HOST_LOST = Failure(
    "the machine with the main address was lost: it has stopped answering, and the job cannot go on without it",
    no_restart=True,
    when=0,
)


class ElasticMachines:
    """This machine's part in a job that runs on any number of machines in `sizes`."""

    def __init__(self, options: Options, sizes: range) -> None:
        self._options, self._sizes = options, sizes
        address, self._port = options.address, options.port or DEFAULT_PORT
        if address == LOOPBACK and sizes[-1] > 1:
            logger.info("--main-address is %s, so no other machine can join. Give them all one address.", LOOPBACK)
        timeout = timedelta(seconds=4 * _LOST_AFTER)
        self._is_host = addresses.is_own_address(address)
        try:
            self._store = rendezvous.open_store(address, self._port, self._is_host, False, timeout)
        except LaunchError:
            if not (self._is_host and rendezvous.connection_problem(address, self._port) is None):
                raise
            self._is_host = False  # another command on this machine came first
            self._store = rendezvous.open_store(address, self._port, False, False, timeout)

        ours = options.common_flags()
        theirs = self._store.compare_set("options", "", ours).decode()
        if theirs != ours:
            raise ConfigError(f"This machine runs with {ours}, but the job with {theirs}. Make them equal.")
        self.identity = self._store.compare_set("identity", "", job_identity.new()).decode()
        self._ticket = 0 if self._is_host else self._store.add("tickets", 1)
        self._number = 0
        self._members: list[int] = []
        """The tickets in this machine's last round, whose number is `_number`."""
        self._last_seen: dict[int, tuple[int, float]] = {}
        """On the host, by ticket: the machine's last count, and when that was first seen."""
        self._last_answer = time.monotonic()

    def next_round(self, restarts: int, received: list[int]) -> Round | Failure | None:
        """A call into a network that has gone may never return, so a thread makes them."""
        self._last_answer = time.monotonic()
        joined = _in_thread(lambda: self._join(restarts, received))
        while not wait([joined], timeout=TICK).done:
            if received:
                return Failure.of_signal(received[0])
            if time.monotonic() - self._last_answer > _LOST_AFTER:
                return _HOST_LOST
        try:
            return joined.result()
        except RuntimeError:
            return _HOST_LOST

    def close(self, failure: Failure | None) -> None:
        """The host tells the machines that wait for a round that there will be none."""
        if self._is_host:
            self._store.set("closed", to_json(failure))
            time.sleep(_LINGER)

    def _join(self, restarts: int, received: list[int]) -> Round | Failure | None:
        if self._is_host and (failure := self._open_round(restarts)):
            return failure
        while not self._store.check(["closed"]):
            number, restarts, members = json.loads(self._store.compare_set("latest", "", "[0, 0, []]"))
            if number > self._number and self._ticket in members:
                self._number, self._members = number, members
                node, size = members.index(self._ticket), len(members)
                logger.info("this is machine %d of %d", node, size)
                clusters = self._options.clusters(node, size, self._options.address, self._port, restarts, str(number))
                return _ElasticRound(clusters, received, self._store, number, self._is_machine_joining)
            self._store.add(f"waiting/{self._ticket}", 1)
            self._last_answer = time.monotonic()
            time.sleep(TICK)
        logger.info("the job has ended without this machine")
        return from_json(self._store.get("closed"))

    def _open_round(self, restarts: int) -> Failure | None:
        """On the host: wait for enough machines, and announce them as the next round."""
        started, last_call = time.monotonic(), math.inf
        while True:
            # The machines of the last round keep their places.
            here = sorted([0, *self._waiting()], key=lambda ticket: ticket not in self._members)[: self._sizes[-1]]
            now = self._last_answer = time.monotonic()
            last_call = min(last_call, now + _LAST_CALL) if len(here) in self._sizes else math.inf
            is_complete = set(self._members) <= set(here) if self._members else len(here) == self._sizes[-1]
            if is_complete or now > last_call:
                self._store.set("latest", json.dumps([self._number + 1, restarts, here]))
                return None
            if len(here) not in self._sizes and now - started > rendezvous.join_timeout():
                return Failure(
                    f"waited {rendezvous.join_timeout():g} s in vain for a round of at least {self._sizes[0]} "
                    "machines. Start `fabric run` on more. FABRIC_JOIN_TIMEOUT sets the time."
                )
            time.sleep(TICK)

    def _waiting(self) -> list[int]:
        """On the host: the tickets of the machines that are waiting for a round."""
        now = time.monotonic()
        for ticket in range(1, self._store.add("tickets", 0) + 1):
            count = self._store.add(f"waiting/{ticket}", 0)
            if count > self._last_seen.get(ticket, (0, now))[0]:
                self._last_seen[ticket] = (count, now)
        return [ticket for ticket, (_, since) in sorted(self._last_seen.items()) if now - since < _GONE_AFTER]

    def _is_machine_joining(self) -> bool:
        """On the host, during a round: whether a machine is waiting for which the job has room."""
        newcomers = set(self._waiting()) - set(self._members)
        for ticket in set(self._members) & self._last_seen.keys():  # these have stopped waiting
            self._last_seen[ticket] = (self._last_seen[ticket][0], -math.inf)
        return bool(newcomers) and len(self._members) < self._sizes[-1]


class _ElasticRound(LinkedRound):
    """A round that two more keys can end without a failure:

    change   that a machine is joining or leaving
    ending   that the host has had a signal, which ends the job
    """

    lost_after = _LOST_AFTER

    def __init__(
        self, clusters: list[Cluster], received: list[int], store: "Store", number: int, is_joining: Callable[[], bool]
    ) -> None:
        self._is_machine_joining = is_joining
        self._asked_to_stop: list[int] = []
        super().__init__(clusters, received, store, number)

    @override
    def signals(self) -> list[int]:
        """Those that the command has had, after SIGTERM for a change."""
        if (self.change or self.is_last) and not self._received:
            self._asked_to_stop = [signal.SIGTERM]
        return self._asked_to_stop + self._received

    @override
    def conclude(self, own_failure: Failure | None) -> Failure | None:
        failure = super().conclude(own_failure)
        self.is_last = self.is_last or failure is _HOST_LOST
        is_leaving = self._received and self._node > 0 and failure is not _HOST_LOST
        return own_failure if is_leaving else failure

    @override
    def _write_requests(self) -> None:
        if self._received:
            self._store.set("change" if self._node else "ending", f"machine {self._node} is leaving")
        elif self._node == 0 and self._is_machine_joining() and not self.change:
            self._store.set("change", "a machine is joining")

    @override
    def _read_news(self) -> None:
        self.is_last = self._store.check(["ending"])
        if self._store.check(["change"]):
            self.change = self._store.get("change").decode()
        super()._read_news()

    @override
    def _loss_of(self, node: int) -> Failure:
        return Failure(f"machine {node} was lost: it has stopped answering", when=0) if node else _HOST_LOST


def _in_thread(function: Callable[[], T]) -> "Future[T]":
    """Like an executor's `submit`, with a thread that nothing waits for at exit."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
