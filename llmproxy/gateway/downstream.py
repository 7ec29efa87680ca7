"""The client's connection. All that reaches past aiohttp's public interface is in this module.

aiohttp keeps the connection and parses requests, but replies are written straight to its transport: its
own writer costs a task switch for every event, and ends even a cut reply with a clean last chunk.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from email.utils import formatdate
from http import HTTPStatus
from types import MappingProxyType
from typing import Any, Protocol

from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, web
from aiohttp.http import RawRequestMessage, StreamWriter
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.web_protocol import RequestHandler

from llmproxy.protocol.errors import Refused, error_body

MAX_HEADER_LINE = 16 * 1024
MAX_HEADERS = 128
# Longer than load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE = 650
# Closing on a client that is still sending resets the connection, and it may lose our answer.
_LINGER = 10
_STATUS_LINES = MappingProxyType({int(s): f"HTTP/1.1 {int(s)} {s.phrase}\r\n".encode() for s in HTTPStatus})
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Source(Protocol):
    """What feeds a reply. It must stop while the client is not reading."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def client_left(self) -> None: ...


class _ClientProtocol(RequestHandler):
    __slots__ = (
        "body_is_broken", "first_request_timer", "handler", "reading_ever_paused", "source", "unread_body",
    )  # fmt: skip

    def __init__(self, server: "HttpServer", **options: Any) -> None:
        super().__init__(server, **options)
        self.handler = server.handler
        self.source: Source | None = None
        self.unread_body: StreamReader | None = None
        self.body_is_broken = self.reading_ever_paused = False
        self._keepalive = True  # or an idle connection is never closed
        timer = self._loop.call_later(server.request_timeout, self.force_close)
        self.first_request_timer: asyncio.TimerHandle | None = timer

    def heard_request(self) -> None:
        if self.first_request_timer:
            self.first_request_timer.cancel()
            self.first_request_timer = None

    def data_received(self, data: bytes) -> None:
        RequestHandler.data_received(self, data)
        if self.unread_body is not None:
            self.end_broken_body(self.unread_body)

    def end_broken_body(self, body: StreamReader) -> None:
        """aiohttp queues a bad chunk's error as the next request, and leaves the body's reader waiting."""
        if self._messages and not body.is_eof():
            self.body_is_broken = True
            body.feed_eof()

    async def start(self) -> None:
        """Serves requests that come one at a time, without the task that aiohttp's loop makes for each.

        That loop takes over for good at the first request that is malformed or sent ahead. Holding back a
        queue of requests needs fields that change even between aiohttp's patch releases.
        """
        messages, clean = self._messages, copy_context()
        try:
            while (parser := self._parser) and not (self._force_close or self._close):
                if not messages:
                    self._waiter = self._loop.create_future()
                    await self._waiter
                    self._waiter = None
                if len(messages) > 1 or not isinstance(messages[0][0], RawRequestMessage):
                    await super().start()
                    break
                parser.message_consumed()
                request = Downstream(*messages.pop(), self)  # type: ignore[arg-type]
                await self.handler(request)
                if self._paused:
                    await self._wait_until_read()
                if not request.content.is_eof():
                    await _discard(request.content)
                    break
                if self._upgraded or not request.keep_alive:
                    break
                del request  # while it is in the CPU's cache, and so that an idle connection holds nothing
                self._next_keepalive_close_time = idle_until = self._loop.time() + KEEP_ALIVE
                if self._keepalive_handle is None:
                    self._keepalive_handle = self._loop.call_at(idle_until, self._process_keepalive)
                if copy_context() != clean:  # a plugin set a variable, which the next request must not see
                    self._task_handler = self._loop.create_task(self.start(), context=clean)
                    return
        except asyncio.CancelledError:
            self.force_close()
            raise
        except Exception:
            self.log_exception("Unhandled exception")
        if self.transport:
            self.transport.close()

    async def _handle_request(self, request: Any, start_time: float | None, request_handler: Any) -> Any:
        """For aiohttp's loop, which needs back only an object with `keep_alive`."""
        await request_handler(request)
        if self._paused:
            await self._wait_until_read()
        if self._upgraded:  # what follows a declined upgrade has not been parsed
            request.keep_alive = False
        elif not self._messages:
            # After a body that came apart from its head, the parser miscounts, and holds requests back
            # without aiohttp knowing.
            self.data_received(b"")
        return request, False

    async def _wait_until_read(self) -> None:
        """A client that sends requests ahead and reads no reply must not fill our buffer."""
        try:
            await asyncio.wait_for(StreamWriter(self, self._loop).drain(), KEEP_ALIVE)
        except TimeoutError:
            if self.transport:
                self.transport.abort()

    def pause_reading(self) -> None:
        self.reading_ever_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this for every body, though only a large one pauses anything."""
        if self.reading_ever_paused:
            super().resume_reading(resume_parser)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.source:
            self.source.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.source:
            self.source.resume()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.heard_request()
        if self.source:
            self.source.client_left()
        super().connection_lost(exc)

    def _make_error_handler(self, err_info: Any) -> Any:
        """aiohttp's own would quote the bad line, which may hold a key, to the client and in the log."""
        if isinstance(err_info.exc, LineTooLong) or "Too many headers" in (err_info.message or ""):
            limits = f"at most {MAX_HEADERS} headers, and {MAX_HEADER_LINE} bytes for each and for the URL"
            error = Refused(431, "headers_too_large", f"A request may have {limits}.")
        else:
            error = Refused(400, "invalid_http", "The request is not valid HTTP/1.1.")

        async def refuse(client: Downstream) -> None:
            client.keep_alive = False
            client.refuse(error)

        return refuse


async def _discard(body: StreamReader) -> None:
    with suppress(TimeoutError, Refused, HttpProcessingError, web.RequestPayloadError):
        async with asyncio.timeout(_LINGER):
            while await body.readany():
                pass


class HttpServer(web.Server):
    def __init__(self, handler: Callable[["Downstream"], Awaitable[None]]) -> None:
        super().__init__(handler, request_factory=Downstream, handler_cancellation=True)  # type: ignore[arg-type]
        self.handler, self.request_timeout = handler, float(KEEP_ALIVE)

    def __call__(self) -> RequestHandler:
        return _ClientProtocol(
            self,
            loop=self._loop,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE,
            max_line_size=MAX_HEADER_LINE,
            max_field_size=MAX_HEADER_LINE,
            max_headers=MAX_HEADERS,
        )

    def has_unsent_bytes(self) -> bool:
        return any(
            client.transport and client.transport.get_write_buffer_size() for client in self.connections
        )


class Downstream:
    """One request and its reply. It stands in for aiohttp's two objects, which take far longer to make."""

    def __init__(
        self, message: RawRequestMessage, content: StreamReader, client: _ClientProtocol, *_: object
    ) -> None:
        if client.first_request_timer:
            client.heard_request()
        self.method, self.headers, self.raw_headers = message.method, message.headers, message.raw_headers
        target = message.path if message.path[:1] == "/" else message.url.raw_path_qs
        self.path, mark, query = target.partition("?")  # with no escape decoded
        self.query = mark + query
        self.content = content
        self.keep_alive = not (message.should_close or client._upgraded)
        self.own_headers = ""  # lines that every reply to this request carries
        self.sent_status = 0
        self._client = client
        self._transport: asyncio.Transport = client.transport  # type: ignore[assignment]  # see `connected`
        self._modern, self._chunked = message.version >= HttpVersion11, False

    @property
    def task(self) -> "asyncio.Task[None] | None":
        """Cancelling it cancels the handler. None once the loss of the connection has done so."""
        return self._client._task_handler

    @property
    def connected(self) -> bool:
        return self._client.transport is not None and not self._transport.is_closing()

    def feed_from(self, source: Source | None) -> None:
        self._client.source = source

    def take_whole_body(self) -> bytes | None:
        """None while some of it is still to come."""
        content = self.content
        if not content.is_eof():
            return None
        if self._client.reading_ever_paused or content is EMPTY_PAYLOAD:
            return content.read_nowait()
        # With nothing to resume, reading comes down to this. The reader is freed while in the CPU's cache.
        body, self.content = b"".join(content._buffer), EMPTY_PAYLOAD
        content._buffer.clear()
        return body

    async def read_piece(self) -> bytes:
        """Of a body that came in parts; empty at its end."""
        self._client.unread_body = self.content
        self._client.end_broken_body(self.content)
        try:
            return await self.content.readany()
        finally:
            self._client.unread_body = None

    @property
    def body_is_broken(self) -> bool:
        """The request's body seems to have ended, but only because its framing went wrong."""
        return self._client.body_is_broken

    def invite_body(self) -> None:
        if self.headers.get("Expect", "").lower() == "100-continue" and self.connected and self._modern:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def begin(self, status: int, header_lines: bytes, length: int | None, first: bytes) -> None:
        """Sends the head together with the body's first piece, which may be empty."""
        modern = self._modern
        if status in (204, 304):
            framing = b""
        elif length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif modern:
            framing, self._chunked = b"Transfer-Encoding: chunked\r\n", True
            first = first and b"%x\r\n%b\r\n" % (len(first), first)
        else:
            framing, self.keep_alive = b"", False
        if not self.keep_alive:
            framing += b"Connection: close\r\n"
        elif not modern:
            framing += b"Connection: keep-alive\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self.sent_status = status
        if self.connected:
            own = self.own_headers.encode("utf-8", "surrogateescape")
            self._transport.write(b"".join((line, header_lines, own, framing, b"\r\n", first)))

    def send_piece(self, piece: bytes) -> None:
        """The piece is not empty, and the source has not been told that the client left."""
        self._transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if self._chunked else piece)

    @property
    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """As `send_piece`, for pieces that are framed as chunks already. None if the reply has no chunks."""
        return self._transport.write if self._chunked else None

    def finish(self) -> None:
        if self._chunked and self.connected:
            self._transport.write(b"0\r\n\r\n")

    def cut(self, last_words: bytes) -> None:
        """Ends the connection so that the reply cannot be taken for whole."""
        self.keep_alive = False
        if not self.connected:
            return
        if last_words:
            self.send_piece(last_words)
        if not self._modern:
            # To an HTTP/1.0 client an orderly close is the end of the body. Only a reset is not.
            raw = self._transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if self._client.writing_paused:
            self._transport.abort()  # an orderly close would wait for a reader that is not reading
        else:
            self._transport.close()

    def send(self, status: int, content_type: str, body: bytes, header_lines: bytes = b"") -> None:
        """A whole reply of our own."""
        if not self.content.is_eof() or self.body_is_broken:
            self.keep_alive = False  # the unread body stands where the next request would
        lines = f"Content-Type: {content_type}\r\nDate: {formatdate(usegmt=True)}\r\n".encode() + header_lines
        self.begin(status, lines, len(body), b"" if self.method == "HEAD" else body)

    def refuse(self, error: Refused, header_lines: bytes = b"") -> None:
        if error.retry_after is not None:
            header_lines += b"Retry-After: %d\r\n" % error.retry_after
        if error.status == HTTPStatus.UNAUTHORIZED:
            header_lines += b"WWW-Authenticate: Bearer\r\n"
        anthropic = self.path.startswith("/v1/messages")
        self.send(error.status, "application/json", error_body(error, anthropic), header_lines)
