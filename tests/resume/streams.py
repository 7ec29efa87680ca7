"""Cuts a simulated server's streams on demand, and compares what a client got with an uncut reply."""

import json
import re
import uuid
from collections import Counter
from typing import NamedTuple

import aiohttp

from llmproxy.protocol.resume.server import traits_request
from llmproxy.protocol.routes import Api
from tests.support.recordings import PATHS

QUESTION = [{"role": "user", "content": "Tell me a story."}]
_WITH_USAGE = {"stream_options": {"include_usage": True}}
_ID = re.compile(r'"(?:chatcmpl|cmpl|msg|resp)[-_][0-9a-f-]+"')
# These depend on the time, and on what a server has in its cache.
_VARYING = ("created", "created_at", "prompt_tokens_details", "input_tokens_details")


def body_for(api, tokens=8, **fields):
    body = {
        Api.CHAT: {"messages": QUESTION, "max_tokens": tokens, **_WITH_USAGE},
        Api.COMPLETIONS: {"prompt": "Once upon a time", "max_tokens": tokens, **_WITH_USAGE},
        Api.MESSAGES: {"messages": QUESTION, "max_tokens": tokens},
        Api.RESPONSES: {"input": QUESTION, "max_output_tokens": tokens},
    }[api]
    return {
        name: value
        for name, value in {"model": "m", "stream": True, **body, **fields}.items()
        if value is not None
    }


def split_events(stream):
    return [event + b"\n\n" for event in stream.split(b"\n\n")[:-1]]


class Relay:
    """A back end's script. It answers as its engine does, and cuts streams as the header `X-Cuts` says.

    The header has an entry for each of a request's streams in turn: `e3` cuts after three events, and `b90`
    after ninety bytes.
    """

    def __init__(self, http, url):
        self.ending = close
        self.edit = lambda stream, earlier: stream  # `earlier` counts the request's streams before this one.
        self.edit_request = lambda body: body
        self._http, self._url = http, url
        self._replies = {}
        self._streams = Counter()

    async def reply_to(self, path, body):
        if (path, body) not in self._replies:
            async with self._http.post(self._url + path, data=body) as reply:
                self._replies[path, body] = reply.status, await reply.read()
        return self._replies[path, body]

    async def uncut(self, api, body):
        return (await self.reply_to(PATHS[api], json.dumps(body).encode()))[1]

    async def __call__(self, received):
        status, reply = await self.reply_to(received.target, self.edit_request(received.body))
        if status != 200 or not received.json.get("stream"):
            return await received.reply(reply, status)
        if received.body == traits_request("m", received.json.get("cache_salt")):
            return await received.stream(*split_events(reply))
        request = received.headers["X-Request-Id"]
        earlier, cuts = self._streams[request], received.headers.get("X-Cuts", "").split()
        self._streams[request] += 1
        reply = self.edit(reply, earlier)
        if earlier >= len(cuts):
            return await received.stream(*split_events(reply))
        count = int(cuts[earlier][1:])
        sent = reply[:count] if cuts[earlier][0] == "b" else b"".join(split_events(reply)[:count])
        await received.start_stream()
        await received.send(*filter(None, re.split(rb"(?<=\n\n)", sent)))
        return await self.ending(received)


async def close(received):
    received.close()


class Got(NamedTuple):
    stream: bytes
    is_cut: bool  # HTTP says so, which makes every SDK raise.


async def ask(gateway, api, body, cuts="", headers=None):
    headers = {"X-Cuts": cuts, "X-Request-Id": str(uuid.uuid4()), **(headers or {})}
    stream, headers["Content-Type"] = b"", "application/json"
    async with gateway.http.post(PATHS[api], data=json.dumps(body), headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        try:
            async for piece in reply.content.iter_any():
                stream += piece
        except aiohttp.ClientPayloadError:
            return Got(stream, is_cut=True)
    return Got(stream, is_cut=False)


def canonical(stream):
    """The events, with each id replaced by the order in which it first appears."""
    ids = {}
    text = _ID.sub(lambda found: str(ids.setdefault(found[0], len(ids))), stream.decode())
    return [_canonical_line(line) for line in text.splitlines() if line]


def _canonical_line(line):
    if not line.startswith("data: {"):
        return line
    return json.loads(line[6:], object_hook=_without_varying)


def _without_varying(fields):
    if cached := fields.pop("cache_read_input_tokens", 0):
        fields["input_tokens"] += cached
    fields.pop("cache_creation_input_tokens", None)
    return {name: value for name, value in fields.items() if name not in _VARYING}


def text_of(stream):
    """Of a chat."""
    chunks = [line for line in canonical(stream) if isinstance(line, dict)]
    return "".join(
        choice["delta"].get("content") or "" for chunk in chunks for choice in chunk.get("choices", ())
    )
