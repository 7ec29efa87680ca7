"""Reads request bodies, and renders their prompts as a chat template would."""

from typing import Any, TypeVar

import orjson
import xxhash
from aiohttp import web

from llmproxy.sim.errors import ApiError
from llmproxy.sim.tokens import TOKEN_BYTES, from_token_ids

Body = dict[str, Any]
_T = TypeVar("_T")

_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "audio_url", "video_url")
_MEDIA_TOKENS = 256
REPLY_OPENING = b"<|assistant|>\n"
TURN_END = b"<|end|>\n"


async def read_body(request: web.Request) -> Body:
    try:
        body = orjson.loads(await request.read())
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"JSON decode error: {error.msg}", f"body.{error.pos}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", "body")
    return body


def json_reply(body: Body) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json")


def optional(body: Body, key: str, kind: type[_T]) -> _T | None:
    value = body.get(key)
    if value is not None and type(value) is not kind:
        raise ApiError(400, f"`{key}` must be of type {kind.__name__}.", key)
    return value


def required(body: Body, key: str, kind: type[_T]) -> _T:
    value = optional(body, key, kind)
    if value is None:
        raise ApiError(400, f"`{key}` is required.", key)
    return value


def positive(body: Body, key: str) -> int | None:
    value = optional(body, key, int)
    if value is not None and value < 1:
        raise ApiError(400, f"{key} must be at least 1, got {value}.", key)
    return value


def plain_prompts(body: Body, key: str) -> list[bytes]:
    """Reads a text, a list of token ids, or a list of either."""
    value = body.get(key)
    batch = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
    prompts = []
    for item in batch:
        if isinstance(item, str):
            prompts.append(item.encode())
        elif isinstance(item, list) and all(type(token) is int and 0 <= token < 2**32 for token in item):
            prompts.append(from_token_ids(item))
        else:
            raise ApiError(400, f"`{key}` must be a text, token ids, or a list of them.", key)
    return prompts


def chat_prompt(body: Body) -> bytes:
    messages = required(body, "messages", list)
    if not messages:
        raise ApiError(400, "`messages` cannot be empty.", "messages")
    return preamble(body, "system") + turns(messages) + REPLY_OPENING


def preamble(body: Body, system_key: str) -> bytes:
    tools = [{"role": "tools", "content": body["tools"]}] if body.get("tools") else []
    system = [{"role": "system", "content": body[system_key]}] if body.get(system_key) else []
    return turns(tools + system)


def turns(messages: list[Any]) -> bytes:
    rendered = []
    for message in messages:
        if not isinstance(message, dict):
            raise ApiError(400, "Each message must be a JSON object.", "messages")
        # Items of the Responses API that are not messages, such as tool results, have no role.
        content = message.get("content") if "role" in message else message
        rendered += [f"<|{message.get('role')}|>\n".encode(), _content(content)]
        rendered += [_content(message.get("tool_calls")), TURN_END]
    return b"".join(rendered)


def _content(content: Any) -> bytes:
    return b"".join(map(_part, content if isinstance(content, list) else [content]))


def _part(part: Any) -> bytes:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text.encode()
    if part is None:
        return b""
    try:
        data = orjson.dumps(part, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        raise ApiError(400, "A message is nested too deeply.", "messages") from None
    return media_prompt(data) if isinstance(part, dict) and part.get("type") in _MEDIA_TYPES else data


def media_prompt(data: bytes) -> bytes:
    """An image or a sound costs a fixed number of tokens, whatever the size of its file."""
    digest = xxhash.xxh3_64_hexdigest(data).encode()
    return digest * (_MEDIA_TOKENS * TOKEN_BYTES // len(digest))
