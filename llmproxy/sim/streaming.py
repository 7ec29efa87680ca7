"""Server-sent events, as every generating route sends them."""

import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

import orjson
from aiohttp import web

from llmproxy.sim.bodies import Body
from llmproxy.sim.errors import GenerationError

DONE = b"data: [DONE]\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(8)


def data_event(data: Body) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))


async def stream(request: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    """Like vLLM, sends the 200 at once, while the request may still be queued."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for event in events:
                await response.write(event)
        except GenerationError:
            # The route has no event for this error, so the connection breaks with the body unfinished.
            if request.transport:
                request.transport.close()
    return response
