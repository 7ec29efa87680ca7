"""A back end that does almost nothing, so that the router in front of it is what gets measured.

`GET /served` counts the replies and events sent on all of its ports.
"""

import asyncio
import sys
from collections import Counter
from typing import cast

import httptools
import orjson
import uvloop

from benchmarks.processes import HOST
from llmproxy.sim.metrics import MetricsPage
from llmproxy.sim.model import Model
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.streaming import DONE, data_event

EVENT_SECONDS = 0.02
_EVENTS_PER_STREAM = 1000
_HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1_700_000_000, "model": SimSettings.model}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def _reply(body: bytes, kind: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        kind,
        len(body),
        body,
    )


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish_reason}
    return data_event({**_HEAD, "object": "chat.completion.chunk", "choices": [choice]})


def _completion(prompt_tokens: int) -> bytes:
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 2, "total_tokens": prompt_tokens + 2}
    return _reply(orjson.dumps({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": usage}))


def _pages() -> dict[bytes, bytes]:
    card = {
        "id": SimSettings.model,
        "object": "model",
        "owned_by": "vllm",
        "max_model_len": SimSettings.max_model_len,
    }
    return {
        b"/health": _reply(b""),
        b"/v1/models": _reply(orjson.dumps({"object": "list", "data": [card]})),
        b"/metrics": _reply(MetricsPage(Model(SimSettings())).render(), b"text/plain"),
    }


EVENT = _event(None)
_EVENT_CHUNK = _chunk(EVENT)


class _Connection(asyncio.Protocol):
    def __init__(self, pages: dict[bytes, bytes], served: Counter[str]) -> None:
        self._pages = pages
        self._served = served
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._body)
        self._path, self._body = b"", []
        if path == b"/served":
            self._transport.write(_reply(orjson.dumps(self._served)))
        elif path != b"/v1/chat/completions":
            self._transport.write(self._pages.get(path) or _reply(b"{}", status=b"404 Not Found"))
        elif b'"stream":true' in body:
            self._transport.write(_STREAM_HEAD)
            self._send_event(_EVENTS_PER_STREAM)
        else:
            self._served["requests"] += 1
            self._transport.write(_completion(len(body) // 4))

    def _send_event(self, remaining: int) -> None:
        if self._transport.is_closing():
            return
        self._served["events"] += 1
        if remaining == 1:
            self._transport.write(_chunk(_event("length") + DONE) + _chunk(b""))
            return
        self._transport.write(_EVENT_CHUNK)
        asyncio.get_running_loop().call_later(EVENT_SECONDS, self._send_event, remaining - 1)


async def _serve(ports: list[int]) -> None:
    pages, served = _pages(), Counter(requests=0, events=0)
    for port in ports:
        await asyncio.get_running_loop().create_server(
            lambda: _Connection(pages, served), HOST, port, backlog=2048
        )
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve([int(port) for port in sys.argv[1:]]))
