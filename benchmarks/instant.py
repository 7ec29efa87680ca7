"""A back end that does almost nothing, so that the router in front of it is what gets measured.

`GET /served` counts the replies, events, metrics pages and model lists sent on all of its ports.
`GET /flood/SECONDS` sends events on every open stream as fast as it can for that long, and then ends them.
"""

import argparse
import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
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
# vLLM makes up new times and permission ids for every listing, so this number is replaced in each.
_STAMP = 1_111_111_111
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


def _card(name: str, parent: str | None) -> dict[str, object]:
    permission = {"id": f"modelperm-{_STAMP}", "object": "model_permission", "created": _STAMP}
    allowed = ("create_engine", "sampling", "logprobs", "search_indices", "view", "fine_tuning")
    return {
        "id": name,
        "object": "model",
        "created": _STAMP,
        "owned_by": "vllm",
        "root": f"/models/{name}",
        "parent": parent,
        "max_model_len": None if parent else SimSettings.max_model_len,
        "permission": [permission | {f"allow_{what}": True for what in allowed}],
    }


def _pages(recording: Path | None, adapters: int) -> dict[bytes, bytes]:
    cards = [_card(SimSettings.model, None)]
    cards += [_card(f"adapter-{number}", SimSettings.model) for number in range(adapters)]
    if recording:
        metrics = recording.read_bytes().partition(b"\r\n\r\n")[2]
    else:
        metrics = MetricsPage(Model(SimSettings())).render()
    return {
        b"/health": _reply(b""),
        b"/v1/models": _reply(orjson.dumps({"object": "list", "data": cards})),
        b"/metrics": _reply(metrics, b"text/plain"),
    }


EVENT = _event(None)
_EVENT_CHUNK = _chunk(EVENT)


@dataclass
class _BackEnd:
    pages: dict[bytes, bytes]
    event_seconds: float
    served: Counter[str] = field(default_factory=lambda: Counter(requests=0, events=0, scrapes=0, listings=0))
    streams: set["_Connection"] = field(default_factory=set)

    def flood(self, until: float) -> None:
        last = time.monotonic() >= until
        for stream in list(self.streams):
            stream.send_event(last)
        if not last:
            # The loop writes between rounds, so that each event leaves in a packet of its own.
            asyncio.get_running_loop().call_soon(self.flood, until)


class _Connection(asyncio.Protocol):
    def __init__(self, back_end: _BackEnd) -> None:
        self._back_end = back_end
        self._served = back_end.served
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []
        self._next_event: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path = self._path
        body = b"".join(self._body)
        self._path = b""
        self._body = []
        if path == b"/served":
            self._transport.write(_reply(orjson.dumps(self._served)))
        elif path.startswith(b"/flood/"):
            self._transport.write(_reply(b"{}"))
            self._back_end.flood(time.monotonic() + float(path.removeprefix(b"/flood/")))
        elif path == b"/v1/models":
            self._served["listings"] += 1
            stamp = _STAMP + self._served["listings"]
            self._transport.write(self._back_end.pages[path].replace(b"%d" % _STAMP, b"%d" % stamp))
        elif path != b"/v1/chat/completions":
            self._served["scrapes"] += path == b"/metrics"
            self._transport.write(self._back_end.pages.get(path) or _reply(b"{}", status=b"404 Not Found"))
        elif b'"stream":true' in body:
            self._transport.write(_STREAM_HEAD)
            self._back_end.streams.add(self)
            self._keep_pace(_EVENTS_PER_STREAM, time.monotonic())
        else:
            self._served["requests"] += 1
            self._transport.write(_completion(len(body) // 4))

    def _keep_pace(self, remaining: int, due: float) -> None:
        """Overdue events leave in one write, so that a back end with a full core still keeps its rate."""
        interval = self._back_end.event_seconds
        now = time.monotonic()
        overdue = min(max(int((now - due) / interval), 0), remaining - 1)
        due += (overdue + 1) * interval
        remaining -= overdue + 1
        self._next_event = asyncio.get_running_loop().call_later(due - now, self._keep_pace, remaining, due)
        self.send_event(last=not remaining, overdue=overdue)

    def send_event(self, last: bool, overdue: int = 0) -> None:
        closing = self._transport.is_closing()
        if not closing:
            self._served["events"] += overdue + 1
            latest = _chunk(_event("length") + DONE) + _chunk(b"") if last else _EVENT_CHUNK
            self._transport.write(_EVENT_CHUNK * overdue + latest)
        if (last or closing) and self._next_event:
            self._next_event.cancel()
            self._back_end.streams.discard(self)


async def _serve(args: argparse.Namespace) -> None:
    back_end = _BackEnd(_pages(args.metrics, args.adapters), args.event_seconds)
    for port in args.ports:
        await asyncio.get_running_loop().create_server(
            lambda: _Connection(back_end), HOST, port, backlog=2048
        )
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instant", description=__doc__)
    parser.add_argument("ports", nargs="+", type=int)
    parser.add_argument("--metrics", type=Path, help="a recorded HTTP reply, whose body /metrics serves")
    parser.add_argument("--event-seconds", type=float, default=EVENT_SECONDS, help="default: %(default)s")
    parser.add_argument("--adapters", type=int, default=0, help="how many /v1/models lists")
    uvloop.run(_serve(parser.parse_args()))
