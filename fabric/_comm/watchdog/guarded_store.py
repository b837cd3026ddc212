"""Using the job's store when the rank that serves it may have gone."""

import select
import socket
from collections.abc import Callable
from typing import TypeVar

from torch.distributed import PrefixStore, Store, TCPStore

T = TypeVar("T")
_CONNECT_WITHIN = 2  # seconds


def tcp_store_under(store: Store) -> TCPStore | None:
    """The store that a store with prefixes is a part of, unless that is a file or is in memory."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


class GuardedStore:
    """A store that is left alone once it has gone, since torch prints a long C++ stack for each call that fails.

    A second connection, on which nothing is sent, becomes readable when the server ends.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.has_gone = False
        self._server = tcp_store_under(store)
        self._connection: socket.socket | None = None

    def use(self, work: Callable[[Store], T]) -> T | None:
        """The result of `work(store)`, or None if the store has gone."""
        self.has_gone = self.has_gone or self._server_has_ended()
        try:
            return None if self.has_gone else work(self.store)
        except RuntimeError:
            self.has_gone = True
            return None

    def _server_has_ended(self) -> bool:
        if self._server is None:
            return False
        try:
            address = self._server.host, self._server.port
            self._connection = connection = self._connection or socket.create_connection(address, _CONNECT_WITHIN)
        except OSError as error:
            return isinstance(error, ConnectionError)
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Close the second connection."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
