"""Accepts the gateway's connections, and hands them to the workers in turn.

Left to the kernel, a burst of connections would go to whichever worker woke first, or by a hash that also
counts a worker that is dead. The acceptor only passes on the socket, and sees none of its bytes.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from llmproxy.app.workers.process import WorkerProcess

_ACCEPTS_PER_TURN = 64
_RETRY_DELAY = 0.01


class Acceptor:
    def __init__(self, takers: Callable[[], Sequence[WorkerProcess]]) -> None:
        """`takers` gives the workers that may have a new connection now."""
        self.listeners: list[socket.socket] = []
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
        for listener in self.listeners:
            self._accept(listener)  # Closing resets the connections in its backlog.
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self.listeners = []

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
            for listener in self.listeners:
                self._loop.remove_reader(listener.fileno())

    def _resume(self) -> None:
        self._retry = None
        self.place(())
        for listener in () if self._unplaced else self.listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)
