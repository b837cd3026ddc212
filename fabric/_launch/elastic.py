"""A job whose number of machines may change, as with `fabric run --num-nodes 2:4`.

torchelastic's rendezvous decides which machines take part in each *round*, and numbers them. Within a round they run as
a job of fixed size does (`nodes.py`). A failure or a lost machine ends the round, and costs a restart. A machine that
joins, or that is told to leave, ends it too, but at no cost: the ranks get SIGTERM, so that they can save first.

The machine that has the main address is the *host*. It serves the one store that the rendezvous, the machines and the
ranks all use, so the job cannot outlive it. A call into a network that has gone may never return, so the main thread
leaves the store to others.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

from torch.distributed import DistError, Store
from torch.distributed.elastic import rendezvous as torchelastic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout
from typing_extensions import override

from fabric._core.log import logger
from fabric._core.ranks import Ranks
from fabric._launch import identity, network, signals
from fabric._launch.cluster import FABRIC_RUN, LOOPBACK, Cluster
from fabric._launch.failure import Failure
from fabric._launch.nodes import Nodes
from fabric._launch.run import DEFAULT_PORT, Options, run_attempt
from fabric._launch.warm import WarmStarter
from fabric.errors import ConfigError, LaunchError

T = TypeVar("T")

# In seconds.
_HEARTBEAT = 3
_LOST_AFTER = 15
_LAST_CALL = 5  # how long a round that has enough machines waits for more
_LINGER = 2  # how long the host stays, so that waiting machines learn that the job has ended

_HOST_LOST = Failure(
    "the machine with the main address was lost: it has stopped answering, and the job cannot go on without it",
    no_restart=True,
    when=0,
)


def run(starter: WarmStarter, options: Options, min_nodes: int) -> Failure | None:
    """Take part in rounds until the job ends or this machine leaves it, and return the failure that ended it."""
    if options.address == LOOPBACK and options.num_nodes > 1:
        logger.info("--main-address is %s, so no other machine can join. Give them all one address.", LOOPBACK)
    rendezvous = _Rendezvous(options, min_nodes)
    starter.set_identity(rendezvous.job_identity)
    with signals.record_signals() as received:
        while True:
            joined = rendezvous.next_round(received)
            if not isinstance(joined, _Round):
                return joined
            with closing(joined) as this_round:
                own_failure = run_attempt(starter, this_round.clusters, options, this_round, this_round.signals)
                failure = this_round.conclude(own_failure, received)
            if failure is _HOST_LOST:
                return failure
            if received and not rendezvous.is_host:
                return own_failure
            is_ending = bool(received) or this_round.is_ending
            if this_round.change and not is_ending:
                if failure and failure.summary != Failure.of_signal(signal.SIGTERM).summary:
                    failure.show()  # such as an error in the save that SIGTERM asked for
                logger.warning("%s, so the ranks start again", this_round.change)
                continue
            if failure is None or failure.no_restart or is_ending or rendezvous.restarts == options.max_restarts:
                rendezvous.close()
                return failure
            rendezvous.restarts += 1
            failure.show()
            logger.warning("restart %d of %d", rendezvous.restarts, options.max_restarts)


class _Rendezvous:
    """This machine's part in torchelastic's rendezvous."""

    def __init__(self, options: Options, min_nodes: int) -> None:
        self.options, self._min_nodes = options, min_nodes
        self.address, self.port = options.address, options.port or DEFAULT_PORT
        self.restarts = 0
        timeout = timedelta(seconds=4 * _LOST_AFTER)
        self.is_host = network.is_own_address(self.address)
        try:
            self._store = network.open_store(self.address, self.port, self.is_host, False, timeout)
        except LaunchError:
            if not (self.is_host and network.connection_problem(self.address, self.port) is None):
                raise
            self.is_host = False  # another command on this machine came first
            self._store = network.open_store(self.address, self.port, False, False, timeout)

        ours = f"--num-nodes {min_nodes}:{options.num_nodes} {options.common_flags()}"
        theirs = self._store.compare_set("options", "", ours).decode()
        if theirs != ours:
            raise ConfigError(f"This machine runs with {ours}, but the job with {theirs}. Make them equal.")
        self.job_identity = self._store.compare_set("identity", "", identity.new()).decode()
        # Otherwise torchelastic serves a second store, whose address it never tells a machine that joins late.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self.handler = DynamicRendezvousHandler.from_backend(
            "fabric",
            self._store,
            C10dRendezvousBackend(self._store, "fabric"),
            min_nodes,
            options.num_nodes,
            # Machines are numbered in the order of these names. The host comes first, and so runs rank 0.
            local_addr=f"{int(not self.is_host)}-{socket.gethostname()}-{os.urandom(4).hex()}",
            timeout=RendezvousTimeout(timedelta(seconds=max(network.join_timeout(), 1)), timedelta(seconds=_LAST_CALL)),
            keep_alive_interval=_HEARTBEAT,
            keep_alive_max_attempt=_LOST_AFTER // _HEARTBEAT,
        )

    def next_round(self, received: list[int]) -> "_Round | Failure | None":
        """Wait until this machine is in a round. If it never will be, return why: None if the job has ended."""
        joined = _in_thread(partial(self._join, received))
        last_answer = time.monotonic()
        while not wait([joined], timeout=1).done:
            if received:
                return Failure.of_signal(received[0])
            if self.is_host or network.connection_problem(self.address, self.port) is None:
                last_answer = time.monotonic()
            elif time.monotonic() - last_answer > _LOST_AFTER:
                return _HOST_LOST
        try:
            return joined.result()
        except (torchelastic.RendezvousClosedError, torchelastic.RendezvousGracefulExitError):
            logger.info("the job has ended without this machine")
            return None
        except torchelastic.RendezvousTimeoutError:
            return Failure(
                f"waited {network.join_timeout():g} s in vain for a round of at least {self._min_nodes} machines. "
                "Start `fabric run` on more. FABRIC_JOIN_TIMEOUT sets the time."
            )
        except (torchelastic.RendezvousConnectionError, DistError):
            return _HOST_LOST

    def _join(self, received: list[int]) -> "_Round":
        if self.restarts:
            self._store.set("restarts", str(self.restarts))
        info = self._next_rendezvous()
        self.restarts = self._store.add("restarts", 0)  # a new machine learns it from the others
        logger.info("this is machine %d of %d", info.rank, info.world_size)
        return _Round(self, info.store, info.rank, info.world_size, received)

    def _next_rendezvous(self) -> torchelastic.RendezvousInfo:
        """torchelastic counts a spare machine's whole wait against the timeout, and fails it when its turn comes."""
        while True:
            try:
                return self.handler.next_rendezvous()
            except torchelastic.RendezvousTimeoutError:
                idle_seconds = time.time() - float(self._store.compare_set("last running", "", "0"))
                if idle_seconds > network.join_timeout() / 2:
                    raise

    def mark_running(self) -> None:
        """Note that a round is under way, so that the machines outside it keep waiting."""
        self._store.set("last running", str(time.time()))

    def close(self) -> None:
        """Tell the machines that wait for a round that there will be none."""
        wait([_in_thread(self.handler.shutdown)], timeout=_LOST_AFTER)
        if self.is_host:
            time.sleep(_LINGER)


class _Round(Nodes):
    """The machines of one round. Two more keys end it without a failure:

    change   that a machine is joining or leaving
    ending   that the host has had a signal, which ends the job
    """

    lost_after = _LOST_AFTER

    def __init__(self, rendezvous: _Rendezvous, store: Store, rank: int, size: int, received: list[int]) -> None:
        self._rendezvous, self._received = rendezvous, received
        self.change: str | None = None
        self.is_ending = False
        job = store.compare_set("job", "", os.urandom(8).hex()).decode()
        local_size = rendezvous.options.local_size
        cluster = partial(Cluster, FABRIC_RUN, address=rendezvous.address, port=rendezvous.port, job=job)
        self.clusters = [
            cluster(Ranks.on_node(local_rank, local_size, rank, size), agent_store=True, attempt=rendezvous.restarts)
            for local_rank in range(local_size)
        ]
        self._asked_to_stop: list[int] = []
        super().__init__(store, rank, size)

    def signals(self) -> list[int]:
        """The signals for this machine's ranks: those that the command has had, after SIGTERM for a change."""
        if (self.change or self.is_ending) and not self._received:
            self._asked_to_stop = [signal.SIGTERM]
        return self._asked_to_stop + self._received

    @override
    def _write_requests(self) -> None:
        if self._rank == 0:
            self._rendezvous.mark_running()
        if self._received:
            self._store.set("ending" if self._rendezvous.is_host else "change", f"machine {self._rank} is leaving")
            return
        has_room = self._size < self._rendezvous.options.num_nodes
        if self._rank == 0 and has_room and not self.change:
            with suppress(torchelastic.RendezvousConnectionError):  # the next use of the store finds that too
                if self._rendezvous.handler.num_nodes_waiting():
                    self._store.set("change", "a machine is joining")

    @override
    def _read_requests(self) -> None:
        self.is_ending = self._store.check(["ending"])
        if self._store.check(["change"]):
            self.change = self._store.get("change").decode()

    @override
    def _loss_of(self, node: int | None) -> Failure:
        if node is None:
            return _HOST_LOST
        return Failure(f"machine {node} was lost: it has stopped answering", when=0)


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
