"""Sends one chat request and says how it ended, as an SDK's user would see it."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import aiohttp
import orjson

from benchmarks.chats import Chat
from llmproxy.sim.tokens import TOKEN_BYTES


class Ending(Enum):
    WHOLE = "whole"
    FAILED = "failed before the first body byte"
    CUT = "cut after the first body byte, visibly"
    WRONG_TEXT = "with the wrong text, but looking whole"
    MALFORMED = "with the right text, but a wrong id, role, finish or usage"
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


def new_session(timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(timeout),
        headers={"Content-Type": "application/json"},
    )


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class _ErrorReply(Exception):
    pass


@dataclass
class _Choice:
    text: str = ""
    roles: list[str] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)


class _Reader:
    def __init__(self, on_tokens: Callable[[int], None] | None) -> None:
        self._on_tokens = on_tokens
        self.begun = False
        self.first_token_at = 0.0
        self.usages: list[dict[str, Any]] = []
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._ids: set[tuple[str, int]] = set()
        self._done_markers = 0
        self._has_token_ids = False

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

    def has_text_of(self, chat: Chat) -> bool:
        texts = {index: choice.text for index, choice in self._choices.items()}
        return texts == dict.fromkeys(range(chat.choices), chat.text)

    def flaw(self, chat: Chat) -> str | None:
        """Says how the reply differs from an uncut one, apart from its text."""
        if len(self._ids) != 1:
            return "the id or the time of creation changed"
        for choice in self._choices.values():
            if choice.roles != ["assistant"]:
                return f"the roles were {choice.roles}"
            if choice.finish_reasons != [chat.finish_reason]:
                return f"the finish reasons were {choice.finish_reasons}, not {chat.finish_reason}"
        if self._done_markers != int(chat.streamed):
            return f"[DONE] came {self._done_markers} times"
        if self._has_token_ids:
            return "token ids came unasked"
        if len(self.usages) != int(chat.has_usage):
            return f"usage came {len(self.usages)} times, not {int(chat.has_usage)}"
        if not all(_usage_is_right(usage, chat) for usage in self.usages):
            return "the usage was not that of an uncut reply"
        return None

    async def _read_events(self, content: aiohttp.StreamReader) -> None:
        pending = b""
        async for chunk in content.iter_any():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                if not line.startswith(b"data:"):
                    continue
                if line.rstrip().endswith(b"[DONE]"):
                    self._done_markers += 1
                else:
                    self._take(line[5:], "delta")
            self.begun = True

    def _take(self, data: bytes, key: str) -> None:
        event = orjson.loads(data)
        if "error" in event:
            raise _ErrorReply(f"error event: {data[:160]!r}")
        self.begun = True
        self._ids.add((event.get("id"), event.get("created")))
        if event.get("usage"):
            self.usages.append(event["usage"])
        for choice in event["choices"]:
            if event.get("prompt_token_ids") or choice.get("token_ids"):
                self._has_token_ids = True
            self._take_choice(self._choices[choice["index"]], choice[key], choice.get("finish_reason"))

    def _take_choice(self, choice: _Choice, message: dict[str, Any], finish_reason: str | None) -> None:
        if finish_reason == "abort":
            raise _ErrorReply("finish_reason abort")
        if role := message.get("role"):
            choice.roles.append(role)
        if finish_reason:
            choice.finish_reasons.append(finish_reason)
        if text := message.get("content"):
            self.first_token_at = self.first_token_at or time.monotonic()
            choice.text += text
            if self._on_tokens:
                self._on_tokens(len(text) // TOKEN_BYTES)


def _cached_tokens(usage: dict[str, Any]) -> int:
    return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _usage_is_right(usage: dict[str, Any], chat: Chat) -> bool:
    return (
        usage.get("prompt_tokens") == chat.prompt_tokens
        and usage.get("completion_tokens") == chat.output_tokens
        and usage.get("total_tokens") == chat.prompt_tokens + chat.output_tokens
        and _cached_tokens(usage) <= chat.prompt_tokens
    )


async def send_chat(
    session: aiohttp.ClientSession,
    url: str,
    chat: Chat,
    headers: dict[str, str] | None = None,
    on_tokens: Callable[[int], None] | None = None,
    only_text: bool = False,
) -> Outcome:
    """Calls `on_tokens` with the number of tokens in each event, as it arrives."""
    started = time.monotonic()
    reader = _Reader(on_tokens)
    try:
        async with session.post(f"{url}/v1/chat/completions", data=chat.body, headers=headers) as reply:
            await reader.read(reply)
    except TimeoutError:
        return Outcome(Ending.HUNG, "no end within the client's time-out")
    except (aiohttp.ClientError, OSError, orjson.JSONDecodeError, _ErrorReply) as error:
        detail = str(error) if isinstance(error, _ErrorReply) else type(error).__name__
        return Outcome(Ending.CUT if reader.begun else Ending.FAILED, detail)
    # The SDKs raise nothing when a stream ends cleanly without [DONE], so only the text can tell.
    if not reader.has_text_of(chat):
        return Outcome(Ending.WRONG_TEXT, "the reply ended cleanly, but is not the uncut text")
    if not only_text and (flaw := reader.flaw(chat)):
        return Outcome(Ending.MALFORMED, flaw)
    return Outcome(
        Ending.WHOLE,
        first_token_seconds=reader.first_token_at - started,
        total_seconds=time.monotonic() - started,
        prompt_tokens=chat.prompt_tokens,
        cached_tokens=sum(map(_cached_tokens, reader.usages)),
    )
