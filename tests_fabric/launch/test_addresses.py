"""A job's store listens on the address that it was given."""

import socket
from datetime import timedelta

import pytest

from fabric._launch.detect import addresses, rendezvous
from fabric.errors import LaunchError
from tests_fabric.helpers.processes import closed_port


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost"])
def test_the_store_listens_on_no_other_address(address, monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    port, holder = closed_port()
    with holder:
        store = rendezvous.open_store(address, port, serve=True, one_machine=False, timeout=timedelta(seconds=30))
    assert store.add("key", 1) == 1
    listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert [one.ip for one in listening if one.port == port] == ["127.0.0.1"]


def test_an_address_of_another_machine_is_refused():
    with pytest.raises(LaunchError, match="does not have the main address 192.0.2.77.*0.0.0.0"):
        rendezvous.reserve_port(0, "192.0.2.77")


def test_only_a_machine_that_knows_its_own_name_as_loopback_listens_everywhere(monkeypatch, caplog):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu03")
    known = {"gpu03.lab": "127.0.1.1", "gpu03": "192.0.2.3", "127.0.1.1": "127.0.1.1"}
    monkeypatch.setattr(addresses, "resolve", known.get)
    assert [addresses.listening_address(host) for host in ("gpu03", "127.0.1.1")] == ["192.0.2.3", "127.0.1.1"]
    assert addresses.listening_address("gpu03.lab") in ("::", "0.0.0.0")
    assert caplog.text.count("on all interfaces") == 1
