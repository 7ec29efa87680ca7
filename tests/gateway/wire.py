"""A client that shows the bytes on the wire, and scripts that several test files use."""

import asyncio
import json
import socket
import struct
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from multidict import CIMultiDict

from tests.support.backend import DONE, answer, event
from tests.support.proxy import chat_body
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
ROLE = b'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""},"finish_reason":null}]}\n\n'
ABORT = event("", "abort")
# The first endpoint is picked whenever it is a candidate.
IN_ORDER = {"scorers": [{"type": "tests.gateway.wire:InOrder"}]}
STAYS_EJECTED = {"backoff": "10m", "max_backoff": "10m"}
# After the first poll only requests tell the proxy anything.
NO_POLLS = {"metrics": "10m", "health": "10m", "models": "10m"}


class InOrder:
    def score(self, request, candidates):
        first = min(endpoint.name for endpoint in candidates)
        return [float(endpoint.name == first) for endpoint in candidates]


class Reply(NamedTuple):
    status: int
    headers: CIMultiDict
    body: bytes

    @property
    def code(self):
        return json.loads(self.body)["error"]["code"]


def request(body=None, *lines, target=CHAT, method="POST", version="1.1", length=True):
    body = body if isinstance(body, bytes) else json.dumps(body or chat_body()).encode()
    head = [f"{method} {target} HTTP/{version}", "Host: proxy", *lines]
    head += [f"Content-Length: {len(body)}"] * length
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body


async def read_head(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    fields = (line.partition(":") for line in lines)
    return int(first.split()[1]), CIMultiDict((name, value.strip()) for name, _, value in fields)


async def read_reply(reader):
    """Raises if the reply is not framed as a whole one."""
    status, headers = await read_head(reader)
    if "Content-Length" in headers or status == 204:
        return Reply(status, headers, await reader.readexactly(int(headers.get("Content-Length", 0))))
    if "Transfer-Encoding" not in headers:
        return Reply(status, headers, await reader.read())
    pieces = []
    while size := int(await reader.readuntil(b"\r\n"), 16):
        pieces.append((await reader.readexactly(size + 2))[:-2])
    await reader.readexactly(2)
    return Reply(status, headers, b"".join(pieces))


async def parse_reply(data):
    reader = asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    return await read_reply(reader)


@asynccontextmanager
async def connected(gateway, data=b"", host="127.0.0.1", **options):
    reader, writer = await asyncio.open_connection(host, gateway.port, **options)
    writer.write(data)
    try:
        async with asyncio.timeout(20):
            yield reader, writer
    finally:
        writer.transport.abort()


def reset(writer):
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


async def exchange(gateway, data, **options):
    async with connected(gateway, data, **options) as (reader, _):
        return await read_reply(reader)


async def error_of(reply):
    return reply.status, (await reply.json())["error"]["code"]


def replying(status, body=b"{}", headers=None):
    return lambda received: received.reply(body, status, headers)


async def resetting(received):
    received.reset()


async def hanging(received):
    await received.hang()


async def hanging_after_an_event(received):
    await received.start_stream()
    await received.send(event())
    await received.hang()


class Held:
    """A script whose replies end only after `release`. A stream gets its first event at once."""

    def __init__(self, then=answer):
        self._released, self._then = asyncio.Event(), then
        self.release = self._released.set

    async def __call__(self, received):
        if self._then is answer and received.json.get("stream"):
            await received.start_stream()
            await received.send(event())
            await self._released.wait()
            await received.send(event("!", "stop"), DONE)
            await received.end_stream()
        else:
            await self._released.wait()
            await self._then(received)


async def arrived(count, *backends):
    await eventually(lambda: sum(len(b.requests) for b in backends) >= count, what=f"{count} requests")


async def until_state(gateway, name, state):
    await gateway.until_metric("llmproxy_endpoint_state", 1, endpoint=name, state=state)


async def abandon(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
