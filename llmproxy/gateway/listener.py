"""The client-facing connections. aiohttp parses and queues their requests, through its public interface."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from llmproxy.gateway.framing import Framing
from llmproxy.protocol.errors import Refused, error_body

log = logging.getLogger(__name__)

MAX_HEADER_LINE = 16 * 1024
MAX_HEADERS = 128
# This is longer than load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE = 650


class Source(Protocol):
    """What feeds a reply. It must stop while the client is not reading."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def client_left(self) -> None: ...


class ClientConnection(web.RequestHandler):
    """Adds what aiohttp does not tell a handler: backpressure, a disconnect, and a broken body."""

    def __init__(self, listener: "Listener", loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(
            listener,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]  # None is how aiohttp documents turning it off.
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE,
            max_line_size=MAX_HEADER_LINE,
            max_field_size=MAX_HEADER_LINE,
            max_headers=MAX_HEADERS,
        )
        self.opened_in_time = listener.accepting  # False for one that was opened late in a drain.
        self.client_address = "unknown"
        self.source: Source | None = None
        self.on_broken_body: Callable[[], None] | None = None
        self.framing = Framing()
        self.writable = asyncio.Event()
        self.writable.set()
        self.requests_served = 0
        self.first_request_timer = loop.call_later(listener.request_timeout, self.force_close)

    @property
    def has_broken_body(self) -> bool:
        """Whether the bytes stopped being HTTP within the request that is being served."""
        return self.framing.is_broken and self.framing.requests <= self.requests_served

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if peer := transport.get_extra_info("peername"):
            self.client_address = peer[0]
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.framing.feed(data)
        super().data_received(data)
        if self.on_broken_body and self.has_broken_body:
            self.on_broken_body()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.writable.clear()
        if self.source:
            self.source.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.writable.set()
        if self.source:
            self.source.resume()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.first_request_timer.cancel()
        self.framing.close()
        if self.source:
            self.source.client_left()
        super().connection_lost(exc)

    async def prepare_for_next_request(self) -> None:
        self.requests_served += 1
        if not self.writable.is_set():
            await self._wait_until_read()
        if self.framing.requests > self.requests_served:
            # After a body that came apart from its head, aiohttp's parser can hold pipelined requests
            # back until it is fed again.
            super().data_received(b"")
        self.framing.resynchronize(self.requests_served)

    async def _wait_until_read(self) -> None:
        """A client that pipelines requests and reads no reply must not fill our memory."""
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE):
                await self.writable.wait()
                return
        if self.transport:
            self.transport.abort()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own would quote the bad line, which may hold a key, to the client and in the log."""
        if status >= 500:
            log.error("A request failed", exc_info=exc)
            raise ConnectionError("a part of the reply may have been sent")  # aiohttp then hangs up.
        if isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            limits = f"at most {MAX_HEADERS} headers, and {MAX_HEADER_LINE} bytes for each and for the URL"
            error = Refused(431, "headers_too_large", f"A request may have {limits}.")
        else:
            error = Refused(400, "invalid_http", "The request is not valid HTTP/1.1.")
        response = web.Response(status=error.status, body=error_body(error), content_type="application/json")
        response.force_close()
        return response


class Listener(web.Server):
    """The protocol factory of the listening socket."""

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.request_timeout = float(KEEP_ALIVE)
        self.accepting = True

    def __call__(self) -> ClientConnection:
        return ClientConnection(self, asyncio.get_running_loop())

    def has_unsent_bytes(self) -> bool:
        transports = (connection.transport for connection in self.connections)
        return any(transport and transport.get_write_buffer_size() for transport in transports)
