"""Sends one chat request and says how it ended, as an SDK's user would see it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import aiohttp
import orjson

from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import reply_text


class Ending(Enum):
    WHOLE = "whole"
    FAILED = "failed before the first body byte"
    CUT = "cut after the first body byte, visibly"
    TRUNCATED = "truncated but looking whole"
    HUNG = "never finished"
    DROPPED = "dropped by the client"


@dataclass(frozen=True, slots=True)
class Outcome:
    ending: Ending
    detail: str = ""
    first_token_seconds: float = 0
    total_seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


def chat_body(messages: Iterable[tuple[str, str]], max_tokens: int, stream: bool = True) -> bytes:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    turns = [{"role": role, "content": content} for role, content in messages]
    return orjson.dumps(
        {"model": SimSettings.model, "messages": turns, "max_tokens": max_tokens, **streaming}
    )


def new_session(timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(timeout),
        headers={"Content-Type": "application/json"},
    )


class _ErrorReply(Exception):
    pass


class _Reader:
    def __init__(self) -> None:
        self.begun = False
        self.first_token_at = 0.0
        self.text: list[str] = []
        self.usage: dict[str, Any] = {}

    async def read(self, reply: aiohttp.ClientResponse) -> None:
        if reply.status != 200:
            raise _ErrorReply(f"status {reply.status}: {(await reply.read())[:160]!r}")
        try:
            if reply.content_type == "text/event-stream":
                await self._read_events(reply.content)
            else:
                self._take(await reply.read(), "message")
        except aiohttp.ClientError:
            # aiohttp raises ahead of the bytes that arrived together with the cut.
            self.begun = reply.content.total_bytes > 0
            raise

    async def _read_events(self, content: aiohttp.StreamReader) -> None:
        pending = b""
        async for chunk in content.iter_any():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                    self._take(line[5:], "delta")
            self.begun = True

    def _take(self, data: bytes, key: str) -> None:
        event = orjson.loads(data)
        if "error" in event:
            raise _ErrorReply(f"error event: {data[:160]!r}")
        self.begun = True
        self.usage = event.get("usage") or self.usage
        for choice in event["choices"]:
            if choice.get("finish_reason") == "abort":
                raise _ErrorReply("finish_reason abort")
            if text := choice[key].get("content"):
                self.first_token_at = self.first_token_at or time.monotonic()
                self.text.append(text)


async def chat(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    max_tokens: int,
    headers: dict[str, str] | None = None,
) -> Outcome:
    started, reader = time.monotonic(), _Reader()
    try:
        async with session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as reply:
            await reader.read(reply)
    except TimeoutError:
        return Outcome(Ending.HUNG, "no end within the client's time-out")
    except (aiohttp.ClientError, OSError, orjson.JSONDecodeError, _ErrorReply) as error:
        detail = str(error) if isinstance(error, _ErrorReply) else type(error).__name__
        return Outcome(Ending.CUT if reader.begun else Ending.FAILED, detail)
    # The SDKs raise nothing when a stream ends cleanly without [DONE], so only the text can tell.
    if "".join(reader.text) != reply_text(0, max_tokens):
        return Outcome(Ending.TRUNCATED, "the reply ended cleanly with the wrong text")
    return Outcome(
        Ending.WHOLE,
        first_token_seconds=reader.first_token_at - started,
        total_seconds=time.monotonic() - started,
        prompt_tokens=reader.usage.get("prompt_tokens", 0),
        cached_tokens=(reader.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )
