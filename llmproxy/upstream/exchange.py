"""One request and its reply. Subclasses take the reply as it is parsed, with no task switch or queue.

The `on_*` methods with httptools' names are called by its parser.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from time import monotonic

from httptools import HttpParserCallbackError, HttpParserError, HttpParserUpgrade, HttpResponseParser

from llmproxy.fleet.spec import EndpointSpec
from llmproxy.upstream.connection import Connection
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.failure import ConnectError, Failure

log = logging.getLogger(__name__)

_MAX_HEAD = 256 * 1024
# A close that crossed our request arrives within a round trip. A later one happened during the work.
_STALE_WITHIN = 1.0


class Exchange(ABC):
    __slots__ = (
        "_ended", "_keep_alive", "_parser", "_received", "_reusable", "connection", "detail", "ended",
        "failure", "headers", "length", "sent_at", "status", "until_close",
    )  # fmt: skip

    connection: Connection
    _parser: HttpResponseParser
    _ended: "asyncio.Future[None]"

    def __init__(self) -> None:
        self.status = 0  # 0 until the final head is whole
        self.headers: list[tuple[bytes, bytes]] = []  # names in lower case
        self.length: int | None = None
        self.until_close = False  # nothing but the connection's end marks the body's
        self.ended = False
        self.failure: Failure | None = None
        self.detail = ""
        self.sent_at = 0.0
        self._received = 0
        self._keep_alive = self._reusable = False

    def on_sent(self) -> None:  # noqa: B027 - optional
        """The request is on its way."""

    @abstractmethod
    def on_head(self) -> None:
        """`status` and `headers` are set."""

    @abstractmethod
    def on_body(self, piece: bytes) -> None:
        """May still be called after `end`, with the rest of the same read."""

    def on_end(self) -> None:  # noqa: B027 - optional
        """Called once, with `failure` set or None."""

    async def run(self, connector: Connector, spec: EndpointSpec, url: str, message: list[bytes]) -> None:
        """Returns when the exchange has ended. Empties `message`, so that a long reply pins no request."""
        try:
            connection = self.connection = connector.reuse(url) or await connector.open(spec)
        except ConnectError as error:
            self.end(error.failure, str(error))
            return
        if connection.transport.is_closing():  # which it is a turn of the loop before we are told
            self.end(Failure.RESET, "the connection was closed at once")
            return
        self._ended = connection.loop.create_future()
        connection.on_data, connection.on_close = self._feed_head, self._closed
        try:
            self.sent_at = monotonic()
            # So requests that arrived together are all routed before any is sent. The network stack then
            # does not push our code out of the CPU's caches between them, which saves a twentieth.
            connection.loop.call_soon(self._send, message)
            self.on_sent()
            await self._ended
        finally:
            if hasattr(self, "_parser"):
                del self._parser  # it refers back to us, and a cycle would wait for the collector
            connection.on_data = connection.on_close = None
            # A back end may answer before it has read the whole request; the rest would poison the next.
            transport = connection.transport
            if self._reusable and not transport.is_closing() and not transport.get_write_buffer_size():
                connector.keep(url, connection)
            else:
                connection.close()
                if self.failure is Failure.STALE:
                    connector.drop_idle(url)  # the others are older still

    def _send(self, message: list[bytes]) -> None:
        transport = self.connection.transport
        if not (self.ended or transport.is_closing()):
            transport.writelines(message)
        message.clear()

    def end(self, failure: Failure | None, detail: str = "") -> None:
        if self.ended:
            return
        self.ended, self.failure, self.detail = True, failure, detail
        if self.sent_at and not self._ended.done():
            self._ended.set_result(None)
        self.on_end()

    def _feed_head(self, data: bytes) -> None:
        if not self._received:
            self._parser = HttpResponseParser(self)  # only now, so that it is used while in the CPU's cache
        self._received += len(data)
        self._parser.feed_data(data)
        if not self.status and self._received > _MAX_HEAD:
            self.end(Failure.MALFORMED, "the reply's headers do not end")

    def on_message_begin(self) -> None:
        if self.ended:
            self._reusable = False  # a second reply to one request

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # otherwise it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self.ended:
            return
        if status < 200:
            self.headers.clear()
            return
        self.status, self._keep_alive = status, self._parser.should_keep_alive()
        self.until_close = status not in (204, 304)
        for name, value in self.headers:
            if name == b"content-length":
                self.length, self.until_close = int(value), False
            elif name == b"transfer-encoding" and value.strip().lower().endswith(b"chunked"):
                self.until_close = False
        self.connection.on_data = self._parser.feed_data
        self.on_head()

    def on_message_complete(self) -> None:
        if self.status and not self.ended:
            self._reusable = self._keep_alive
            self.end(None)

    def _closed(self, error: BaseException | None) -> None:
        if isinstance(error, HttpParserCallbackError):
            log.error("Reading a reply failed", exc_info=error)
        if isinstance(error, HttpParserError | HttpParserUpgrade):
            self.end(Failure.MALFORMED, "the reply is not valid HTTP/1.1")
        elif self.until_close and error is None:
            self.end(None)
        elif self.connection.idle_since and not self._received and monotonic() - self.sent_at < _STALE_WITHIN:
            self.end(Failure.STALE, "a kept connection was closed")
        else:
            self.end(Failure.RESET, "the connection was closed before the reply was whole")
