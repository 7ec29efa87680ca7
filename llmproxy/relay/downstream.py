"""One request, and the wire format of its reply.

Replies are written straight to the transport. aiohttp's writer would cost a task switch for every event,
and it ends even a cut reply with a clean last chunk.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from http import HTTPStatus
from types import MappingProxyType
from typing import cast

from aiohttp import HttpVersion11, web

from llmproxy.protocol.errors import Refused, error_body
from llmproxy.relay.headers import date_line
from llmproxy.relay.listener import ClientConnection

_STATUS_LINES = MappingProxyType({int(s): f"HTTP/1.1 {int(s)} {s.phrase}\r\n".encode() for s in HTTPStatus})
# Anthropic's SDK sleeps for any `Retry-After`, even for hours. OpenAI's ignores a longer one than this, and
# retries in vain.
_LONGEST_RETRY = 60
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Downstream:
    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.connection = cast(ClientConnection, request.protocol)
        self.method = request.method
        self.headers = request.headers
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        self.path, mark, query = target.partition("?")  # No escape is decoded.
        self.query = mark + query
        self.is_http11 = request.version >= HttpVersion11
        # What follows an offer of a WebSocket is not HTTP.
        offers_websocket = self.headers.get("Upgrade", "").lower() == "websocket"
        self.is_websocket_handshake = offers_websocket and self.method == "GET"
        self.keep_alive = request.keep_alive and not offers_websocket
        self.own_headers = ""  # The header lines that any reply to this request carries.
        self.sent_status = 0
        self.hang_up_after_reply = False  # Otherwise aiohttp first reads what is left of the body.
        self._transport = cast(asyncio.Transport, request.transport)  # It is used only while `connected`.
        self._chunked = False

    @property
    def connected(self) -> bool:
        return self.connection.transport is not None and not self._transport.is_closing()

    def invite_body(self) -> None:
        if self.headers.get("Expect", "").lower() == "100-continue" and self.connected and self.is_http11:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def begin(self, status: int, header_lines: bytes, length: int | None, first: bytes) -> None:
        """Sends the head together with the body's first piece, which may be empty."""
        if status in (204, 304):
            framing = b""
        elif length is not None:
            framing = b"Content-Length: %d\r\n" % length
        elif self.is_http11:
            framing = b"Transfer-Encoding: chunked\r\n"
            self._chunked = True
            first = first and _chunk(first)
        else:
            framing = b""
            self.keep_alive = False
        if not self.keep_alive:
            framing += b"Connection: close\r\n"
        elif not self.is_http11:
            framing += b"Connection: keep-alive\r\n"
        self.sent_status = status
        if self.connected:
            line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
            own = self.own_headers.encode("utf-8", "surrogateescape")
            self._transport.write(b"".join((line, header_lines, own, framing, b"\r\n", first)))

    def send_piece(self, piece: bytes) -> None:
        if piece and self.connected:
            self._transport.write(_chunk(piece) if self._chunked else piece)

    @property
    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """Sends pieces that are framed as chunks already. None if the reply has no chunks."""
        return self._transport.write if self._chunked else None

    def finish(self) -> None:
        if self._chunked and self.connected:
            self._transport.write(b"0\r\n\r\n")

    def cut(self) -> None:
        """Ends the connection so that the reply cannot be taken for whole."""
        self.keep_alive = False
        if not self.connected:
            return
        if not self.is_http11:
            # To an HTTP/1.0 client an orderly close is the end of the body. Only a reset is not.
            raw = self._transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if self.connection.writable.is_set():
            self._transport.close()
        else:
            self._transport.abort()  # An orderly close would wait for a client that is not reading.

    def send(self, status: int, content_type: str, body: bytes, header_lines: bytes = b"") -> None:
        """Sends a whole reply of our own."""
        if not self.request.content.is_eof():
            self.keep_alive = False  # The unread body stands where the next request would.
        lines = f"Content-Type: {content_type}\r\n".encode() + date_line() + header_lines
        self.begin(status, lines, len(body), b"" if self.method == "HEAD" else body)

    def refuse(self, error: Refused, header_lines: bytes = b"") -> None:
        if error.retry_after is not None:
            header_lines += b"Retry-After: %d\r\n" % error.retry_after
            if error.retry_after > _LONGEST_RETRY:
                header_lines += b"x-should-retry: false\r\n"
        if error.status == HTTPStatus.UNAUTHORIZED:
            header_lines += b"WWW-Authenticate: Bearer\r\n"
        self.send(error.status, "application/json", error_body(error, self.speaks_anthropic), header_lines)

    @property
    def speaks_anthropic(self) -> bool:
        return self.path.startswith("/v1/messages")


def _chunk(piece: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(piece), piece)
