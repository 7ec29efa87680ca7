"""A back end that a test scripts down to the byte."""

import asyncio
import json
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field

import httptools
import pytest
from multidict import CIMultiDict

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(text="word", finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return b"data: %b\n\n" % json.dumps(chunk).encode()


def vllm_metrics(waiting=0, running=0, kv=0.0, extra=""):
    gauges = {"num_requests_waiting": waiting, "num_requests_running": running, "kv_cache_usage_perc": kv}
    return "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in gauges.items()) + extra


@dataclass
class Received:
    """One request, and the means to answer it."""

    writer: asyncio.StreamWriter
    earlier_on_connection: int
    closed: asyncio.Event  # set when the proxy closes the connection
    method: str = ""
    target: str = ""
    headers: CIMultiDict = field(default_factory=CIMultiDict)
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    async def write(self, data):
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        await self.writer.drain()

    async def reply(self, body=b"", status=200, headers=None):
        body = body.encode() if isinstance(body, str) else body
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"content-type": "application/json", "content-length": len(body), **(headers or {})}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        await self.write(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body)

    async def start_stream(self):
        await self.write(STREAM_HEAD)

    async def send(self, *pieces):
        await self.write(b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces))

    async def end_stream(self):
        await self.write(b"0\r\n\r\n")

    async def stream(self, *pieces):
        await self.start_stream()
        await self.send(*pieces)
        await self.end_stream()

    def close(self):
        self.writer.close()

    def reset(self):
        raw = self.writer.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()

    async def hang(self):
        await self.closed.wait()


async def answer(received):
    """The default script: a short chat completion, streamed if that was asked."""
    if b'"stream": true' in received.body or b'"stream":true' in received.body:
        await received.stream(event("Hello"), event("!", "stop"), DONE)
    else:
        choice = {"index": 0, "message": {"role": "assistant", "content": "Hello!"}, "finish_reason": "stop"}
        await received.reply({"id": "c", "object": "chat.completion", "model": "m", "choices": [choice]})


class _Parser:
    def __init__(self, new_request, complete):
        self._new_request, self._complete = new_request, complete
        self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self):
        self._request, self._body = self._new_request(), []

    def on_url(self, url):
        self._request.target += url.decode("latin-1")

    def on_header(self, name, value):
        self._request.headers.add(name.decode(), value.decode("utf-8", "surrogateescape"))

    def on_body(self, data):
        self._body.append(data)

    def on_message_complete(self):
        self._request.method, self._request.body = self.parser.get_method().decode(), b"".join(self._body)
        self._complete(self._request)


class Backend:
    """`script(received)` answers inference; `models`, `metrics` and `health` fill the polled pages.

    Each of those three may also be a status code, or a script of its own.
    """

    def __init__(self, name, script=answer, models=("m",), metrics=None, health=200, api_key=None):
        self.name, self.script, self.models, self.health, self.api_key = name, script, models, health, api_key
        self.metrics = vllm_metrics() if metrics is None else metrics
        self.pages = {"/kv_event_sources": 404, "/version": 404}  # These are polled too.
        self.requests, self.polls = [], []
        self.port, self._server, self._writers, self._tasks = 0, None, set(), set()

    async def start(self, host="127.0.0.1", tls=None):
        """After `stop`, it comes back on the same port."""
        self._server = await asyncio.start_server(self._serve, host, self.port, ssl=tls, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
        return self

    def stop_listening(self):
        """Connections that have carried inference stay open, as on a server that was told to stop."""
        self._server.close()
        for writer in self._writers - {received.writer for received in self.requests}:
            writer.close()

    async def stop(self):
        """As if killed."""
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def entry(self):
        return {"url": self.url, "name": self.name}

    async def _serve(self, reader, writer):
        closed, seen = asyncio.Event(), []

        def complete(received):
            seen.append(received)
            task = asyncio.create_task(self._respond(received))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        parser = _Parser(lambda: Received(writer, len(seen), closed), complete).parser
        self._writers.add(writer)
        try:
            with suppress(OSError):
                while data := await reader.read(2**20):
                    parser.feed_data(data)
        finally:
            closed.set()
            self._writers.discard(writer)
            writer.close()

    async def _respond(self, received):
        pages = {"/health": self.health, "/metrics": self.metrics, "/v1/models": self.models, **self.pages}
        page = pages.get(received.target)
        (self.requests if page is None else self.polls).append(received)
        with suppress(ConnectionError):
            if self.api_key and received.headers.get("authorization") != f"Bearer {self.api_key}":
                await received.reply({"error": "Unauthorized"}, 401)
            elif page is None or callable(page):
                await (page or self.script)(received)
            elif isinstance(page, int):
                await received.reply(status=page)
            elif isinstance(page, str | bytes):
                await received.reply(page, headers={"content-type": "text/plain"})
            else:
                entries = [
                    {"id": entry, "object": "model"} if isinstance(entry, str) else entry for entry in page
                ]
                await received.reply({"object": "list", "data": entries})


@pytest.fixture
async def backend():
    """`await backend("a", script=...)` starts one."""
    started = []

    async def start(name="a", *, host="127.0.0.1", tls=None, **options):
        started.append(await Backend(name, **options).start(host, tls))
        return started[-1]

    yield start
    for server in started:
        await server.stop()
