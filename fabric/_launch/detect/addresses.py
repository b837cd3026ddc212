"""For a job on several machines: where its store listens, and which interface leads to the others."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fabric._core.process.log import logger
from fabric._launch.detect.cluster import Cluster
from fabric.errors import LaunchError

if TYPE_CHECKING:
    from torch.distributed import Store

_SIOCGIFADDR = 0x8915  # Linux's ioctl for an interface's IPv4 address


def resolve(host: str) -> str:
    """A host's IPv4 address, or its IPv6 address if it has no other."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise LaunchError(f"The main address {host!r} cannot be resolved: {error.strerror}. Check it.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_local(address: str) -> bool:
    """Whether an address means "this machine" wherever it is used, as 127.0.0.1 and 0.0.0.0 do."""
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def is_own_address(host: str) -> bool:
    """Whether a name or address is one of this machine's."""
    try:
        address = resolve(host)
        return is_local(address) or _own_address_towards(address) == address
    except (LaunchError, OSError):
        return False  # perhaps another machine, which is not up yet


def listening_address(host: str) -> str:
    """The address on which this machine serves the store of a job whose main address is `host`."""
    address = resolve(host)
    # Debian maps a machine's own name to 127.0.1.1, and Kubeflow may call its first pod "localhost".
    is_own_name = host.partition(".")[0] == socket.gethostname().partition(".")[0] != "localhost"
    if is_local(address) and (is_own_name or (host == "localhost" and "KUBERNETES_SERVICE_HOST" in os.environ)):
        logger.info(
            "this machine knows the main address %r only as %s, which no other can reach, so the job's store listens "
            "on all interfaces. To keep it to one, give its IP address.",
            host,
            address,
        )
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return address


def choose_interface(cluster: Cluster, store: "Store", wait: Callable[[Callable[[], bool]], None]) -> None:
    """Tell gloo to use the interface that leads to the main address. All ranks call this, and `wait` for each other."""
    main_address = None if cluster.address is None else resolve(cluster.address)
    if main_address is not None:  # the first machine may know it only as loopback, and then asks the others
        if not is_local(main_address):
            store.set("address", main_address)
        store.add("resolved", 1)
        wait(lambda: store.check(["address"]) or store.add("resolved", 0) >= cluster.ranks.world_size)
        if is_local(main_address) and store.check(["address"]):
            main_address = store.get("address").decode()
    if sys.platform == "linux" and (interface := interface_towards(main_address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        logger.debug("gloo uses the interface %s to reach the other machines", os.environ["GLOO_SOCKET_IFNAME"])


def interface_towards(main_address: str | None) -> str | None:
    """Linux's name for the interface that leads to an address, or None if gloo's own choice will do."""
    interfaces = _interfaces()
    if main_address is not None:
        return interfaces.get(_own_address_towards(main_address))
    if _knows_itself_as_loopback():  # the script's group met through a file
        return next((name for address, name in interfaces.items() if not is_local(address)), None)
    return None


def _knows_itself_as_loopback() -> bool:
    try:
        return is_local(resolve(socket.gethostname()))
    except LaunchError:
        return True  # gloo then takes loopback too


def _own_address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # picks a route and sends nothing
        return probe.getsockname()[0].partition("%")[0]


def _interfaces() -> dict[str, str]:
    """The names of Linux's network interfaces, by their addresses."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue  # an interface with no IPv4 address
            found[socket.inet_ntoa(answer[20:24])] = name  # where `struct ifreq` has the address
    ipv6_table = Path("/proc/net/if_inet6")
    if ipv6_table.exists():
        for address, *_, name in map(str.split, ipv6_table.read_text().splitlines()):
            found[str(ipaddress.IPv6Address(int(address, 16)))] = name
    return found
