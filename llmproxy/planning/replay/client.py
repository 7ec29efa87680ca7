"""Sends one chat request, and times its reply."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import aiohttp
import orjson

from llmproxy.protocol.replies.facts import Usage, as_count, as_object

_OUTPUT = ("content", "reasoning", "reasoning_content", "tool_calls")
_MAX_EVENT = 2**24
_MAX_ERROR_BODY = 2**16
_MAX_MESSAGE = 300

OnEvent = Callable[[dict[str, Any]], None]


@dataclass(slots=True)
class Reply:
    """What came of a request. Times are in seconds since it was sent."""

    error: str = ""  # One of a few kinds, such as `status 429`.
    message: str = ""  # The error in the server's or the system's words.
    has_begun: bool = False  # Some of a good reply came, though an error may have followed.
    is_finished: bool = False  # It had a finish reason.
    done_markers: int = 0
    first_token: float = 0.0
    total: float = 0.0
    output_times: list[float] = field(default_factory=list)  # Of each event with output of the first choice.
    usage: Usage | None = None


class _Failed(Exception):
    """Its arguments are a reply's `error` and `message`."""


def new_session(timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Servers close idle connections after 5 s or more, and a request that crossed that would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(timeout),
        headers={"Content-Type": "application/json"},
        cookie_jar=aiohttp.DummyCookieJar(),  # A sticky cookie would make one user of all requests.
    )


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


async def send_chat(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    headers: Mapping[str, str] | None = None,
    on_event: OnEvent | None = None,
) -> Reply:
    """`url` is the part before `/v1`. A reply that is not streamed counts as one event."""
    reader = _Reader(on_event)
    reply = reader.reply
    try:
        async with session.post(
            f"{url}/v1/chat/completions", data=body, headers=headers, allow_redirects=False
        ) as response:
            await reader.read(response)
    except _Failed as failure:
        reply.error, reply.message = failure.args
    except TimeoutError:
        reply.error, reply.message = "timeout", "It had not ended in time."
    except (aiohttp.ClientError, OSError) as error:
        reply.error, reply.message = "cut" if reply.has_begun else "no reply", str(error)
    reply.message = reply.message[:_MAX_MESSAGE]
    reply.total = monotonic() - reader.sent_at
    reply.first_token = reply.output_times[0] if reply.output_times else reply.total
    return reply


async def error_message(response: aiohttp.ClientResponse) -> str:
    try:
        body = await response.content.readexactly(_MAX_ERROR_BODY)
    except asyncio.IncompleteReadError as ended:
        body = ended.partial
    try:
        return _message_of(as_object(orjson.loads(body)))
    except orjson.JSONDecodeError:
        return response.reason or ""


class _Reader:
    def __init__(self, on_event: OnEvent | None) -> None:
        self.reply = Reply()
        self.sent_at = monotonic()
        self._on_event = on_event

    async def read(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise _Failed(f"status {response.status}", await error_message(response))
        try:
            if response.content_type == "text/event-stream":
                await self._read_events(response.content)
            else:
                self._take(await response.read())
        except aiohttp.ClientError:
            # aiohttp raises ahead of the bytes that arrived together with the cut.
            self.reply.has_begun = response.content.total_bytes > 0
            raise

    async def _read_events(self, content: aiohttp.StreamReader) -> None:
        pending = b""
        async for chunk in content.iter_any():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                data = line[5:].strip() if line.startswith(b"data:") else b""
                if data == b"[DONE]":
                    self.reply.done_markers += 1
                elif data:
                    self._take(data)
            self.reply.has_begun = True
            if len(pending) > _MAX_EVENT:
                raise _Failed("unreadable", "An event has no end.")

    def _take(self, data: bytes) -> None:
        reply = self.reply
        try:
            event = as_object(orjson.loads(data))
        except orjson.JSONDecodeError:
            raise _Failed("unreadable", "The reply is not JSON.") from None
        if event.get("error"):
            raise _Failed("error event", _message_of(event))
        reply.has_begun = True
        if usage := event.get("usage"):
            reply.usage = _usage(as_object(usage)) or reply.usage
        choices = event.get("choices")
        for choice in map(as_object, choices if isinstance(choices, list) else ()):
            if reason := choice.get("finish_reason"):
                if reason in ("abort", "error"):
                    raise _Failed("aborted", "The engine gave up on it.")
                reply.is_finished = True
            delta = as_object(choice.get("delta") or choice.get("message"))
            # The choices of one reply come side by side, so the time between two of them is no gap.
            if not choice.get("index") and any(map(delta.get, _OUTPUT)):
                reply.output_times.append(monotonic() - self.sent_at)
        if self._on_event:
            self._on_event(event)


def _usage(usage: Mapping[str, Any]) -> Usage | None:
    prompt, output = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
    cached = as_count(as_object(usage.get("prompt_tokens_details")).get("cached_tokens"))
    return None if prompt is None or output is None else Usage(prompt, output, cached)


def _message_of(body: Mapping[str, Any]) -> str:
    error = body.get("error") or body
    return str(as_object(error).get("message") or error)
