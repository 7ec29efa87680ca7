"""The client-facing connections. aiohttp parses and queues their requests, through its public interface."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from llmproxy.protocol.errors import Refused, error_body
from llmproxy.relay.framing import MAX_HEAD, Framing
from llmproxy.relay.stalls import Stalls
from llmproxy.upstream import descriptors

log = logging.getLogger(__name__)

MAX_HEADER_LINE = 16 * 1024
MAX_HEADERS = 128
# This is longer than load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE = 650
HEAD_TIMEOUT = 10.0
# The next two are sums over all connections. Anyone can cause them, since neither takes a key.
MAX_UNFINISHED_HEADS = 32 * 2**20
MAX_UNREAD_PAGES = 64 * 2**20
_MAX_READ_AHEAD = 64 * 1024
# aiohttp takes this for a malformed request, and has `handle_error` answer it after the earlier ones.
_NOT_HTTP = b"\0"


class Source(Protocol):
    """What feeds a reply. It must stop while the client is not reading."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def client_left(self) -> None: ...


class AlreadySent(web.StreamResponse):
    """Tells aiohttp that the reply has gone out, and whether the connection may be kept."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._may_be_kept = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._may_be_kept

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


class ClientConnection(web.RequestHandler):
    """Adds what aiohttp does not tell a handler: backpressure, a disconnect, and a broken body.

    It also bounds the memory and the time that a client can take outside of a request's handler.
    """

    _socket: asyncio.Transport  # Unlike `transport`, it stays while the connection is closing.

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
        self.opened_in_time = listener.accepting  # It is False for one that was opened late in a drain.
        self.client_address = "unknown"
        self.source: Source | None = None
        self.is_relaying = False  # The current reply is a back end's, and not a page of our own.
        self.on_broken_body: Callable[[], None] | None = None
        self.writable = asyncio.Event()
        self.writable.set()
        self._listener = listener
        self._framing = Framing()
        self._requests_served = 0
        self._read_ahead = 0  # The bytes that came while an earlier request was waiting for its reply.
        self._has_paused_reading = False
        self._unfinished = 0  # The bytes of a head or of trailers whose end has not come.
        self._is_timing_head = False
        self._timer: asyncio.TimerHandle | None = None  # It closes the connection.

    @property
    def has_broken_body(self) -> bool:
        """Whether the bytes stopped being HTTP within the request that is being served."""
        return self._framing.is_broken and self._framing.requests <= self._requests_served

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        if peer := transport.get_extra_info("peername"):
            self.client_address = peer[0]
        super().connection_made(transport)
        self._abort_after(self._listener.request_timeout)
        if not (self._listener.may_use_reserve or _leaves_the_reserve(transport)):
            descriptors.report_shortage("some new connections of clients are closed")
            self._socket.abort()

    def data_received(self, data: bytes) -> None:
        if self._framing.is_too_large:
            return
        framing = self._framing
        is_pipelined = framing.requests > self._requests_served
        size = len(data)
        super().data_received(framing.feed(data))
        del data  # The traceback of a parser's error would keep this frame, and so the whole read.
        if framing.is_too_large:
            super().data_received(_NOT_HTTP)
        if is_pipelined:
            self._limit_read_ahead(size)
        if framing.is_in_head or framing.head_size or self._unfinished:
            self._count_unfinished(size)
            self._time_head()
        if self.on_broken_body and self.has_broken_body:
            self.on_broken_body()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.writable.clear()
        if self.source:
            self.source.pause()
        elif not self.is_relaying:
            self._listener.unread_pages.set(self, self._socket.get_write_buffer_size())
            self._abort_after(KEEP_ALIVE)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.writable.set()
        self._listener.unread_pages.discard(self)
        if self.source:
            self.source.resume()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._framing.close()
        self._listener.unfinished_heads.discard(self)
        self._listener.unread_pages.discard(self)
        if source := self.source:
            self.source = None  # After `drop`, this runs a second time.
            source.client_left()
        super().connection_lost(exc)
        self._cancel_timer()

    def drop(self) -> None:
        """The transport reports the loss only in the loop's next turn, after thousands more may be read."""
        self._socket.abort()
        self.connection_lost(None)

    def force_close(self) -> None:
        """An orderly close waits until the client has read what is left, which it may never do."""
        if self.transport and self.transport.get_write_buffer_size():
            self._abort_after(KEEP_ALIVE)
        super().force_close()

    def begin_request(self) -> None:
        self.is_relaying = False
        self._cancel_timer()

    async def end_request(self, keep_alive: bool) -> None:
        """Returns when the next request may be served."""
        if not self.writable.is_set():
            # A client that pipelines requests and reads no reply must not fill our memory.
            self._abort_after(KEEP_ALIVE)
            await self.writable.wait()
        self._cancel_timer()
        self._requests_served += 1
        if not (keep_alive and self.transport):
            self._abort_after(KEEP_ALIVE)
        elif self._framing.requests > self._requests_served:
            # After a body that came apart from its head, aiohttp's parser can hold pipelined requests
            # back until it is fed again.
            super().data_received(b"")
        elif self._read_ahead or self._unfinished:
            self._catch_up()

    def _limit_read_ahead(self, size: int) -> None:
        """aiohttp alone would take in 32 pipelined requests, each with half a megabyte of its body."""
        self._read_ahead += size
        if self._read_ahead > _MAX_READ_AHEAD and not self._socket.is_closing() and self._socket.is_reading():
            self._has_paused_reading = True
            self._socket.pause_reading()

    def _catch_up(self) -> None:
        """All whole requests are answered, so it is the client's turn again."""
        self._read_ahead = 0
        if self._has_paused_reading and not self._socket.is_closing():
            self._has_paused_reading = False
            self._socket.resume_reading()
        self._time_head()

    def _count_unfinished(self, received: int) -> None:
        framing = self._framing
        if framing.head_size:
            self._unfinished += received
        else:
            # A head that follows a body in the same read may be nearly all of that read.
            self._unfinished = received if framing.is_in_head else 0
        if self._unfinished:
            self._listener.unfinished_heads.set(self, min(self._unfinished, 2 * MAX_HEAD))
        else:
            self._listener.unfinished_heads.discard(self)

    def _time_head(self) -> None:
        framing = self._framing
        # A pipelined head may be waiting for us, so its time starts after the reply before it.
        if framing.is_in_head and framing.requests <= self._requests_served and not self._is_timing_head:
            self._abort_after(min(HEAD_TIMEOUT, self._listener.request_timeout))
            self._is_timing_head = True

    def _abort_after(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self._listener.loop.call_later(seconds, self._socket.abort)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._is_timing_head = False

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
        if exc:
            exc.__traceback__ = None  # It forms a cycle that keeps the bad bytes until the collector runs.
        if (
            self._framing.is_too_large
            or isinstance(exc, LineTooLong)
            or "Too many headers" in (message or "")
        ):
            limits = f"{MAX_HEADER_LINE} bytes for each and for the URL, and {MAX_HEAD} bytes in all"
            error = Refused(431, "headers_too_large", f"A request may have {MAX_HEADERS} headers, {limits}.")
        else:
            error = Refused(400, "invalid_http", "The request is not valid HTTP/1.1.")
        response = web.Response(status=error.status, body=error_body(error), content_type="application/json")
        response.force_close()
        return response


def _leaves_the_reserve(transport: asyncio.BaseTransport) -> bool:
    raw = transport.get_extra_info("socket")  # It is None if the client has left already.
    return raw is None or descriptors.allows(descriptors.Use.REQUEST, raw.fileno())


class Listener(web.Server):
    """The protocol factory of a listening socket. Its handler calls `begin_request` and `end_request`."""

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.request_timeout = float(KEEP_ALIVE)
        self.accepting = True
        self.may_use_reserve = False  # Its connections may take the last descriptors.
        self.loop = asyncio.get_running_loop()
        self.unfinished_heads = Stalls(MAX_UNFINISHED_HEADS)
        self.unread_pages = Stalls(MAX_UNREAD_PAGES)

    def __call__(self) -> ClientConnection:
        return ClientConnection(self, self.loop)

    def has_unsent_bytes(self) -> bool:
        transports = (connection.transport for connection in self.connections)
        return any(transport and transport.get_write_buffer_size() for transport in transports)
