"""Ports and interfaces: where ranks meet, and what they listen on."""

import fcntl
import os
import socket
import struct
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from fabric._launch.cluster import LOOPBACK, Cluster
from fabric.errors import ConfigError, LaunchError

if TYPE_CHECKING:
    from torch.distributed import Store

_SIOCGIFADDR = 0x8915


def join_timeout() -> float:
    """How many seconds the machines of a job wait for each other to start."""
    value = os.environ.get("FABRIC_JOIN_TIMEOUT", "300")
    if not value.isdecimal():
        raise ConfigError(f"FABRIC_JOIN_TIMEOUT={value!r} is not valid. Give a whole number of seconds.")
    return float(value)


def reserve_port(port: int | None = None, host: str = LOOPBACK) -> socket.socket:
    """Bind a port (by default a free one) without listening.

    While the socket is open the system hands the port to nobody else, yet rank 0 can listen on it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "darwin":
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        holder.bind((host, port or 0))
    except OSError as error:
        holder.close()
        raise LaunchError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with --main-port or MASTER_PORT; "
            "a job on one machine needs neither."
        ) from None
    return holder


def open_store(address: str, port: int, serve: bool, one_machine: bool, timeout: timedelta) -> "Store":
    """Serve torch's TCP store, or connect to it. On one machine it listens on loopback alone."""
    from torch.distributed import TCPStore

    if serve:
        listener = reserve_port(port, LOOPBACK if one_machine else "")
        listener.listen(socket.SOMAXCONN)
        return TCPStore(LOOPBACK, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
    # On one machine the launcher sees a rank die, so a rank 0 that is merely slow may take its time.
    _await_listener(address, port, timeout.total_seconds() if one_machine else join_timeout())
    return TCPStore(address, port, None, False, timeout)


def _await_listener(address: str, port: int, patience: float) -> None:
    start, told = time.monotonic(), False
    while True:
        try:
            socket.create_connection((address, port), timeout=min(patience, 5) or 1).close()
            return
        except OSError as error:
            waited = time.monotonic() - start
            if waited > patience:
                raise LaunchError(
                    f"Nothing answered at {address}:{port} within {patience:g} s ({error}). Check that the first "
                    "machine's job is running, and that the main address and port name it. "
                    "FABRIC_JOIN_TIMEOUT sets the time."
                ) from None
            if waited > 15 and not told:
                print(f"fabric: waiting up to {patience:g} s for {address}:{port}", file=sys.stderr, flush=True)
                told = True
            time.sleep(0.02 if waited < 5 else 0.25)


def choose_interface(cluster: Cluster) -> None:
    """Tell gloo and NCCL which interface to use, unless the user has.

    Left alone, gloo takes the address of the host's name: a public one for a job that should be private, or
    127.0.0.1 for a job that then hangs.
    """
    if cluster.ranks.num_nodes == 1:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    elif sys.platform == "linux" and cluster.address and "GLOO_SOCKET_IFNAME" not in os.environ:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((cluster.address, 9))  # picks a route and sends nothing
            except OSError:
                return  # no IPv4 route: gloo's own choice stands
            for _, name in socket.if_nameindex():
                try:
                    own = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                except OSError:
                    continue  # an interface with no address
                if socket.inet_ntoa(own) == probe.getsockname()[0]:
                    os.environ["GLOO_SOCKET_IFNAME"] = name
