"""A worker's end of its link to the supervisor: connections come in, and reports of its state go out."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress

from llmproxy.app.port import ProtocolFactory
from llmproxy.app.workers.launch import Report
from llmproxy.config.schema import Config
from llmproxy.config.values import Address
from llmproxy.tasks import Tasks

_BEAT_INTERVAL = 0.5


def waiting_connections(channel: socket.socket) -> Iterator[socket.socket]:
    with suppress(OSError):
        while True:
            data, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not data:
                return
            # The kernel closes a connection for which this process has no descriptor left.
            for descriptor in descriptors:
                yield socket.socket(fileno=descriptor)


class Channel:
    """It is the worker's `Port`."""

    _factory: ProtocolFactory
    _tls: ssl.SSLContext | None

    def __init__(self, descriptor: int, address: Address) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._tasks.keep_running(self._beat_forever)

    def report(self, report: Report) -> None:
        with suppress(OSError):  # The supervisor has died, or is stopped and has a backlog of our beats.
            self._socket.send(report.value)

    async def open(self, config: Config, factory: ProtocolFactory, tls: ssl.SSLContext | None) -> Address:
        self._factory = factory
        self._tls = tls
        return self._address

    async def start_serving(self, url: str) -> None:
        self._loop.add_reader(self._socket.fileno(), self._take_connections)
        self.report(Report.STARTED)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self.report(Report.CLOSED)

    def _take_connections(self) -> None:
        for connection in waiting_connections(self._socket):
            self._tasks.start(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._factory, connection, ssl=self._tls)
        except OSError:  # The client has left, or its TLS handshake has failed.
            connection.close()

    async def _beat_forever(self) -> None:
        while True:
            self.report(Report.ALIVE)
            await asyncio.sleep(_BEAT_INTERVAL)
