"""An HTTP client that costs far less than the proxy does, so that one core can load it fully."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from typing import cast
from urllib.parse import urlsplit

import httptools

from benchmarks.chats import build_chat
from benchmarks.growth.rig import KEY
from benchmarks.processes import HOST, BenchmarkError

_SENTENCE = "A router reads this prompt to choose a server, and then passes it on.\n"
_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %b\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n%b\r\n"
)
_MARK = "@" * 12


def request_head(length: int, more_lines: bytes = b"", key: str = KEY) -> bytes:
    return _HEAD % (key.encode(), length, more_lines)


def chat_bodies(prompt_bytes: int, stream: bool = False) -> Iterator[bytes]:
    """Half of each prompt is the same system prompt and half is new, so an index both hits and grows."""
    half = (_SENTENCE * (prompt_bytes // len(_SENTENCE) + 1))[: prompt_bytes // 2]
    chat = build_chat([("system", half), ("user", _MARK + half)], 1000, stream=stream)
    before, after = chat.body.split(_MARK.encode())
    return (b"%b%012d%b" % (before, number, after) for number in count())


class Connection(asyncio.Protocol):
    _reply: asyncio.Future[None]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self.begun = asyncio.Event()
        # This counts the lines in the bodies of all its replies.
        self.lines = 0
        # These are the last bytes of the latest body.
        self.ending = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def post(self, body: bytes) -> asyncio.Future[None]:
        """The result comes with the end of the reply. Anything but a whole 200 is an error."""
        self._reply = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self._fail("found its connection closed")
        else:
            self.transport.writelines([request_head(len(body)), body])
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.begun.set()
        self.lines += body.count(b"\n")
        self.ending = (self.ending + body)[-200:]

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self._fail(f"got status {status}: {self.ending!r}")
        elif not self._reply.done():
            self._reply.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if hasattr(self, "_reply"):
            self._fail("lost its connection")

    def _fail(self, what: str) -> None:
        self.begun.set()
        if not self._reply.done():
            self._reply.set_exception(BenchmarkError(f"a request {what}"))

    def close(self) -> None:
        if hasattr(self, "_reply"):
            self._reply.cancel()
        self.transport.abort()


async def connect(owner: ExitStack, url: str) -> Connection:
    port = urlsplit(url).port or 80
    _, connection = await asyncio.get_running_loop().create_connection(Connection, HOST, port)
    owner.callback(connection.close)
    return connection
