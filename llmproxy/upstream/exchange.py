"""One request and its reply. Subclasses take the reply as it is parsed, with no task switch or queue.

The `on_*` methods with httptools' names are called by its parser.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from time import monotonic

from httptools import HttpParserCallbackError, HttpParserError, HttpParserUpgrade, HttpResponseParser

from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import ConnectError, Failure
from llmproxy.upstream.connection import Connection
from llmproxy.upstream.connector import Connector

log = logging.getLogger(__name__)

_MAX_HEAD = 256 * 1024
# A close that crossed our request arrives within a round trip. A later one happened during the work.
_STALE_WITHIN = 1.0
_CUT = "the connection was closed before the reply was whole"


class Exchange(ABC):
    __deletable__ = ("parser",)  # Compiled code may delete no other attribute.
    connection: Connection
    parser: HttpResponseParser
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
        self.keep_alive = self._reusable = False

    def on_sent(self) -> None:  # noqa: B027 - optional
        """The request is on its way."""

    @abstractmethod
    def on_head(self) -> None:
        """`status` and `headers` are set."""

    @abstractmethod
    def on_body(self, piece: bytes) -> None:
        """May still be called after `end`, with the rest of the same read."""

    def on_message_end(self) -> Failure | None:
        """The body has ended as HTTP frames it. Gives a failure if its content shows that it was cut."""
        return None

    def on_end(self) -> None:  # noqa: B027 - optional
        """Called once, with `failure` set or None."""

    async def exchange(self, connector: Connector, spec: EndpointSpec, message: list[bytes]) -> None:
        """Returns when the exchange has ended. Empties `message`, so that a long reply pins no request."""
        url = spec.url
        try:
            connection = self.connection = connector.reuse(url) or await connector.open(spec)
        except ConnectError as error:
            self.end(error.failure, str(error))
            return
        if connection.transport.is_closing():  # which it is a turn of the loop before we are told
            self.end(Failure.RESET, "the connection was closed at once")
            return
        self._ended = connection.loop.create_future()
        self.parser = HttpResponseParser(self)
        connection.on_data = self._feed_head
        connection.on_close = self._closed
        try:
            self.sent_at = monotonic()
            # Requests that arrived together are all routed before any is sent. The network stack then does
            # not push our code out of the CPU's caches between them, which saves a twentieth.
            connection.loop.call_soon(self._send, message)
            self.on_sent()
            await self._ended
        finally:
            del self.parser  # It refers back to us, and a cycle would wait for the collector.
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
        if not (self.ended or self.connection.transport.is_closing()):
            self.connection.transport.writelines(message)
        message.clear()

    def end(self, failure: Failure | None, detail: str = "") -> None:
        if self.ended:
            return
        self.ended = True
        self.failure = failure
        self.detail = detail
        if self.sent_at and not self._ended.done():
            self._ended.set_result(None)
        self.on_end()

    def _feed_head(self, data: bytes) -> None:
        self._received += len(data)
        self.parser.feed_data(data)
        if not self.status and self._received > _MAX_HEAD:
            self.end(Failure.MALFORMED, "the reply's headers do not end")

    def on_message_begin(self) -> None:
        if self.ended:
            self._reusable = False  # a second reply to one request

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # otherwise it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if self.ended:
            return
        if status < 200:
            self.headers.clear()
            return
        self.status = status
        self.keep_alive = self.parser.should_keep_alive()
        self.until_close = status not in (204, 304)
        for name, value in self.headers:
            if name == b"content-length":
                self.length = int(value)
                self.until_close = False
            elif name == b"transfer-encoding" and value.strip().lower().endswith(b"chunked"):
                self.until_close = False
        self.connection.on_data = self.parser.feed_data
        self.on_head()

    def on_message_complete(self) -> None:
        if self.status and not self.ended:
            self._end_of_body()
            self._reusable = self.keep_alive

    def _end_of_body(self) -> None:
        failure = self.on_message_end()
        self.end(failure, _CUT if failure else "")

    def _closed(self, error: BaseException | None) -> None:
        if isinstance(error, HttpParserCallbackError):
            log.error("Reading a reply failed", exc_info=error)
        if isinstance(error, HttpParserError | HttpParserUpgrade):
            self.end(Failure.MALFORMED, "the reply is not valid HTTP/1.1")
        elif self.until_close and error is None and not self.ended:
            self._end_of_body()
        elif self.connection.idle_since and not self._received and monotonic() - self.sent_at < _STALE_WITHIN:
            self.end(Failure.STALE, "a kept connection was closed")
        else:
            self.end(Failure.RESET, _CUT)
