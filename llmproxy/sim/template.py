"""The chat template, which renders a conversation as a prompt.

A reply begins on a token's boundary, so it has the same tokens when it comes back as history.
"""

from typing import Any

import orjson
import xxhash

from llmproxy.sim.bodies import Body, optional, required
from llmproxy.sim.errors import ApiError
from llmproxy.sim.tokens import STOP, TOKEN_BYTES, pad

_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "audio_url", "video_url")
_MEDIA_TOKENS = 256
REPLY_OPENING = pad(b"<|assistant|>\n")
TURN_END = STOP + pad(b"\n")


def chat_prompt(body: Body) -> bytes:
    """Renders a body of the chat completions API, or of `/tokenize`."""
    open_reply = optional(body, "add_generation_prompt", bool) is not False
    continued = optional(body, "continue_final_message", bool)
    if continued and open_reply:
        raise ApiError(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    head = preamble(body, "system")
    if continued:
        return head + continued_turns(read_messages(body))
    return head + turns(read_messages(body)) + (REPLY_OPENING if open_reply else b"")


def read_messages(body: Body) -> list[Any]:
    messages = required(body, "messages", list)
    if not messages:
        raise ApiError(400, "`messages` cannot be empty.", "messages")
    return messages


def preamble(body: Body, system_key: str) -> bytes:
    """Renders what comes before the messages."""
    roles = {"reasoning_effort": "effort", "documents": "documents", "tools": "tools", system_key: "system"}
    return turns([{"role": role, "content": body[key]} for key, role in roles.items() if body.get(key)])


def turns(messages: list[Any]) -> bytes:
    return b"".join([pad(_open_turn(message)) + TURN_END for message in messages])


def continued_turns(messages: list[Any]) -> bytes:
    """Leaves the last message open, for the model to go on with."""
    return turns(messages[:-1]) + _open_turn(messages[-1])


def has_media(messages: list[Body]) -> bool:
    return any(_is_media(part) for message in messages for part in _parts(message.get("content")))


def media_prompt(data: bytes) -> bytes:
    """An image or a sound costs a fixed number of tokens, whatever the size of its file."""
    digest = xxhash.xxh3_64_hexdigest(data).encode()
    return digest * (_MEDIA_TOKENS * TOKEN_BYTES // len(digest))


def _open_turn(message: Any) -> bytes:
    if not isinstance(message, dict):
        raise ApiError(400, "Each message must be a JSON object.", "messages")
    # Items of the Responses API that are not messages, such as tool results, have no role.
    content = message.get("content") if "role" in message else message
    parts = [*_parts(content), *_parts(message.get("tool_calls"))]
    header = pad(f"<|{message.get('role')}|>\n".encode())
    return header + _thought(message) + b"".join(map(_render_part, parts))


def _thought(message: Body) -> bytes:
    """Like most real templates, this one always closes the reasoning, so that cannot be continued."""
    reasoning = optional(message, "reasoning", str)
    return pad(f"<think>{reasoning}</think>".encode()) if reasoning else b""


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _MEDIA_TYPES


def _render_part(part: Any) -> bytes:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text.encode()
    if part is None:
        return b""
    try:
        data = orjson.dumps(part, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        raise ApiError(400, "A message is nested too deeply.", "messages") from None
    return media_prompt(data) if _is_media(part) else data
