"""Accepts the gateway's connections, and hands them to the workers in turn.

Left to the kernel, a burst of connections would go to whichever worker woke first, or by a hash that also
counts a worker that is dead. The supervisor only passes on the socket, and sees none of its bytes.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from llmproxy.app.port import BACKLOG
from llmproxy.app.workers.child import Child
from llmproxy.config.values import Address
from llmproxy.errors import cannot_listen

_ACCEPTS_PER_TURN = 64
_RETRY_DELAY = 0.01


def bind(address: Address, flags: str, reuse_port: bool = False) -> list[socket.socket]:
    """Listens on every address of the host's name, on one port. `flags` are what an error names."""
    sockets: list[socket.socket] = []
    port = address.port
    try:
        found = socket.getaddrinfo(address.host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, *_, (host, _, *scope) in dict.fromkeys(found):
            place = (host, port, *scope)
            sockets.append(socket.create_server(place, family=family, backlog=BACKLOG, reuse_port=reuse_port))
            sockets[-1].setblocking(False)
            port = sockets[0].getsockname()[1]
    except OSError as error:
        raise cannot_listen(address, error, flags) from None
    return sockets


def bind_one(address: Address, flags: str) -> socket.socket:
    """Of a name with several addresses, such as localhost, it takes one of IPv4."""
    first, *others = sorted(bind(address, flags), key=lambda each: each.family != socket.AF_INET)
    for other in others:
        other.close()
    return first


class Dispatcher:
    def __init__(self, listeners: list[socket.socket], takers: Callable[[], Sequence[Child]]) -> None:
        """`takers` gives the workers that may have a new connection now."""
        self._listeners = listeners
        self._takers = takers
        self._loop = asyncio.get_running_loop()
        self._turn = 0
        # While any connection is here, further ones wait in the kernel's backlog.
        self._unplaced: deque[socket.socket] = deque()
        self._retry: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._resume()

    def place(self, connections: Iterable[socket.socket]) -> None:
        self._unplaced.extend(connections)
        while self._unplaced and self._hand_over(self._unplaced[0]):
            self._unplaced.popleft().close()
        if self._unplaced:
            self._pause()

    def stop_listening(self) -> None:
        for listener in self._listeners:
            self._accept(listener)  # Closing resets the connections in its backlog.
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self._listeners = []

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # We are out of descriptors or memory.
                self._pause()
                return
            self.place([connection])
            if self._unplaced:
                return

    def _hand_over(self, connection: socket.socket) -> bool:
        takers = self._takers()
        for _ in takers:
            self._turn += 1
            if takers[self._turn % len(takers)].hand_over(connection):
                return True
        return False

    def _pause(self) -> None:
        if self._retry is None:
            self._retry = self._loop.call_later(_RETRY_DELAY, self._resume)
            for listener in self._listeners:
                self._loop.remove_reader(listener.fileno())

    def _resume(self) -> None:
        self._retry = None
        self.place(())
        for listener in () if self._unplaced else self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)
