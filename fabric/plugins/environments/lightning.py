"""Lightning's helper for choosing a port."""

import socket


def find_free_network_port() -> int:
    """A port that is free on this machine now."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
