"""Sends a chat with replay's client, and checks the reply against the one that a simulated server gives."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import aiohttp

from benchmarks.chats import Chat
from llmproxy.planning.replay import client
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


@dataclass
class _Choice:
    text: str = ""
    roles: list[str] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)


class _Events:
    def __init__(self, on_tokens: Callable[[int], None] | None) -> None:
        self._on_tokens = on_tokens
        self._usages: list[dict[str, Any]] = []
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._ids: set[tuple[object, object]] = set()
        self._has_token_ids = False

    def has_text_of(self, chat: Chat) -> bool:
        texts = {index: choice.text for index, choice in self._choices.items()}
        return texts == dict.fromkeys(range(chat.choices), chat.text)

    def flaw(self, chat: Chat, done_markers: int) -> str | None:
        """Says how the reply differs from an uncut one, apart from its text."""
        if len(self._ids) != 1:
            return "the id or the time of creation changed"
        for choice in self._choices.values():
            if choice.roles != ["assistant"]:
                return f"the roles were {choice.roles}"
            if choice.finish_reasons != [chat.finish_reason]:
                return f"the finish reasons were {choice.finish_reasons}, not {chat.finish_reason}"
        if done_markers != int(chat.streamed):
            return f"[DONE] came {done_markers} times"
        if self._has_token_ids:
            return "token ids came unasked"
        if len(self._usages) != int(chat.has_usage):
            return f"usage came {len(self._usages)} times, not {int(chat.has_usage)}"
        if not all(_usage_is_right(usage, chat) for usage in self._usages):
            return "the usage was not that of an uncut reply"
        return None

    def take(self, event: dict[str, Any]) -> None:
        self._ids.add((event.get("id"), event.get("created")))
        if event.get("usage"):
            self._usages.append(event["usage"])
        for choice in event["choices"]:
            if event.get("prompt_token_ids") or choice.get("token_ids"):
                self._has_token_ids = True
            message = choice.get("delta") or choice.get("message") or {}
            self._take_choice(self._choices[choice["index"]], message, choice.get("finish_reason"))

    def _take_choice(self, choice: _Choice, message: dict[str, Any], finish_reason: str | None) -> None:
        if role := message.get("role"):
            choice.roles.append(role)
        if finish_reason:
            choice.finish_reasons.append(finish_reason)
        if text := message.get("content"):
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
    events = _Events(on_tokens)
    reply = await client.send_chat(session, url, chat.body, headers, events.take)
    if reply.error:
        ending = Ending.HUNG if reply.error == "timeout" else Ending.CUT if reply.has_begun else Ending.FAILED
        return Outcome(ending, f"{reply.error}: {reply.message}")
    # The SDKs raise nothing when a stream ends cleanly without [DONE], so only the text can tell.
    if not events.has_text_of(chat):
        return Outcome(Ending.WRONG_TEXT, "the reply ended cleanly, but is not the uncut text")
    if not only_text and (flaw := events.flaw(chat, reply.done_markers)):
        return Outcome(Ending.MALFORMED, flaw)
    return Outcome(
        Ending.WHOLE,
        first_token_seconds=reply.first_token,
        total_seconds=reply.total,
        prompt_tokens=chat.prompt_tokens,
        cached_tokens=(reply.usage.cached or 0) if reply.usage else 0,
    )
