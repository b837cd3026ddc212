"""The rendezvous: the store at which ranks find each other, and the ports and interfaces that they listen on."""

import errno
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from fabric._core.process.log import logger
from fabric._launch.detect import current_rank
from fabric._launch.detect.cluster import LOOPBACK, Cluster
from fabric._launch.detect.variables import number_in
from fabric.errors import LaunchError, UsageError

if TYPE_CHECKING:
    from torch.distributed import Store

_ANNOUNCE_WAIT_AFTER = 30  # seconds


def join_timeout() -> float:
    """How many seconds the machines of a job wait for each other to start."""
    return number_in(os.environ, "FABRIC_JOIN_TIMEOUT", 300)


def wait_for(ready: Callable[[], bool], what: Callable[[], str], advice: str, limit: float) -> None:
    """Wait for other processes to start, and say so if it takes long. Ctrl-C gets through, unlike in torch's waits."""
    start = time.monotonic()
    announced = False
    while not ready():
        waited = time.monotonic() - start
        if waited > limit:
            raise LaunchError(f"Waited {limit:g} s in vain for {what()}. {advice} FABRIC_JOIN_TIMEOUT sets the time.")
        if waited > _ANNOUNCE_WAIT_AFTER and not announced:
            logger.info("waiting up to %g s for %s", limit, what())
            announced = True
        time.sleep(min(0.25, 0.002 + waited / 100))


def reserve_port(port: int | None = None, address: str = LOOPBACK, listen: bool = False) -> socket.socket:
    """Bind a port, by default a free one.

    While the socket is open the system hands the port to nobody else. Unless it listens, rank 0 can still do so.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    if address == "::":
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "darwin":
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        holder.bind((address, port or 0))
        if listen:
            holder.listen(socket.SOMAXCONN)
    except OSError as error:
        holder.close()
        if error.errno == errno.EADDRNOTAVAIL:
            raise LaunchError(
                f"This machine is the job's first, but does not have the main address {address}. Give it one of its "
                "own. If the others reach it through a forwarded port, as in a container, give it 0.0.0.0."
            ) from None
        raise LaunchError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with --main-port or MASTER_PORT; "
            "a job on one machine needs neither."
        ) from None
    return holder


def open_store(address: str, port: int, serve: bool, one_machine: bool, timeout: timedelta) -> "Store":
    """Serve torch's TCP store on that address, or connect to it. On one machine it listens on loopback."""
    from torch.distributed import TCPStore

    if current_rank.works_for_its_rank():
        raise UsageError(
            "A process that a rank has spawned, such as a loader worker, has come to code that needs the other ranks. "
            'It imports the script again, so put the training code under `if __name__ == "__main__":`.'
        )
    if serve:
        if one_machine:
            address = LOOPBACK
        else:
            from fabric._launch.detect.addresses import listening_address

            address = listening_address(address)
        listener = reserve_port(port, address, listen=True)
        # With multi_tenant, the script's own init_process_group() shares this server, and does not ask for its port.
        return TCPStore(
            address, port, None, True, timeout, False, multi_tenant=True, master_listen_fd=listener.detach()
        )
    address = address.strip("[]")
    problem = None

    def is_listening() -> bool:
        nonlocal problem
        problem = connection_problem(address, port)
        return problem is None

    # On one machine the launcher sees a rank die, so a rank 0 that is merely slow may take its time.
    limit = max(join_timeout(), timeout.total_seconds()) if one_machine else join_timeout()
    advice = "Check that the first machine's job is running, and that it was given this main address and port too."
    wait_for(is_listening, lambda: f"an answer at {address}:{port} ({problem})", advice, limit)
    return TCPStore(address, port, None, False, timeout)


def connection_problem(address: str, port: int) -> str | None:
    """Why nothing answers there, or None if something does."""
    try:
        socket.create_connection((address.strip("[]"), port), timeout=2).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def rendezvous(store: "Store", cluster: Cluster, timeout: timedelta) -> "Store":
    """Wait for all ranks, and return a part of the store that no earlier start of the job has written to.

    A launcher's store outlives a restart, and torchrun's machines do not agree on how many restarts there have been.
    So rank 0 numbers each start. The other ranks sign in under the latest number that has not begun yet, and rank 0
    marks it as begun once all of them have.
    """
    from torch.distributed import PrefixStore

    store = PrefixStore(f"job/{cluster.job}", store)
    ranks = cluster.ranks
    start = store.add("starts", 1) if ranks.global_rank == 0 else 0

    def all_here() -> bool:
        nonlocal start
        if ranks.global_rank == 0:
            return store.add(f"here/{start}", 0) >= ranks.world_size - 1
        latest = store.add("starts", 0)
        if latest > start and not store.check([f"begun/{latest}"]):
            start = latest
            store.add(f"here/{start}", 1)
        return store.check([f"begun/{start}"])

    limit = max(join_timeout(), timeout.total_seconds())
    advice = "Every rank must construct the Fabric and launch it."
    wait_for(all_here, lambda: f"all {ranks.world_size} ranks to join", advice, limit)
    if ranks.global_rank == 0:
        store.set(f"begun/{start}", "")
    return PrefixStore(f"start/{start}", store)


def choose_interface(cluster: Cluster, store: "Store") -> None:
    """Tell gloo and NCCL which interface to use, unless the user has.

    By default gloo listens on the address that the host's name resolves to. That may be a public address, for a job
    that should stay private, or 127.0.0.1, with which a job on several machines hangs.
    """
    if cluster.ranks.num_nodes == 1:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        return
    from fabric._launch.detect import addresses

    def wait(ready: Callable[[], bool]) -> None:
        wait_for(ready, lambda: "the other ranks to resolve the main address", "See their output.", join_timeout())

    addresses.choose_interface(cluster, store, wait)
