"""Chat requests, each with the reply that a simulated server gives when nothing goes wrong."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from llmproxy.sim.settings import SimSettings
from llmproxy.sim.template import chat_prompt
from llmproxy.sim.text import generate
from llmproxy.sim.tokens import count_tokens

# A message is a role and its content.
Message = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Chat:
    body: bytes
    streamed: bool
    choices: int
    has_usage: bool
    prompt_tokens: int
    # Every choice has this text and this finish reason.
    text: str
    finish_reason: str

    @property
    def output_tokens(self) -> int:
        """The usage also counts the stop token, which has no text."""
        return (count_tokens(self.text.encode()) + (self.finish_reason == "stop")) * self.choices

    @property
    def resumable(self) -> bool:
        return self.streamed and self.choices == 1


def build_chat(
    messages: Iterable[Message],
    max_tokens: int | None,
    *,
    stream: bool = True,
    include_usage: bool = True,
    choices: int = 1,
) -> Chat:
    """With no `max_tokens`, the reply ends by itself."""
    body: dict[str, Any] = {
        "model": SimSettings.model,
        "messages": [{"role": role, "content": content} for role, content in messages],
    }
    if max_tokens:
        body["max_tokens"] = max_tokens
    if choices > 1:
        body["n"] = choices
    if stream:
        body["stream"] = True
    if stream and include_usage:
        body["stream_options"] = {"include_usage": True}
    prompt = chat_prompt(body)
    return Chat(
        orjson.dumps(body),
        streamed=stream,
        choices=choices,
        has_usage=include_usage or not stream,
        prompt_tokens=count_tokens(prompt),
        text=generate(prompt, max_tokens or SimSettings.reply_tokens - 1).decode(),
        finish_reason="length" if max_tokens else "stop",
    )
