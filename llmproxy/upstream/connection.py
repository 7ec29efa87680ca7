"""One socket to a back end, which carries one exchange at a time."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade

# A host that vanishes sends no reset. Probing an idle socket finds that out in about a minute.
_KEEPALIVE = (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))


class Connection(asyncio.Protocol):
    __slots__ = ("closed", "descriptor", "idle_since", "loop", "may_idle", "on_close", "on_data", "transport")

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()  # It is kept, since asking for it makes a system call.
        self.closed = False
        self.descriptor = -1
        self.idle_since = 0.0  # It is 0 until the connection has carried an exchange.
        self.may_idle = True  # It is False if descriptors were short when it was opened.
        self.on_data: Callable[[bytes], None] | None = None
        self.on_close: Callable[[BaseException | None], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        raw = transport.get_extra_info("socket")
        self.descriptor = raw.fileno()
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE:
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        if self.on_data is None:
            self.close()  # Nothing was asked, and these bytes must not become the next client's reply.
            return
        try:
            self.on_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.connection_lost(error)
            self.transport.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        on_close, self.on_data, self.on_close, self.closed = self.on_close, None, None, True
        if on_close:
            on_close(exc)

    def set_reading(self, enabled: bool) -> None:
        if self.transport.is_closing():
            return
        if enabled:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def close(self) -> None:
        """Closing is what makes an engine drop a request, so unsent bytes are not waited for."""
        self.on_data = self.on_close = None
        if not self.closed:
            self.closed = True
            self.transport.abort()
