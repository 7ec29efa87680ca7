"""Turns a request's content into chained block hashes, without a tokenizer.

Two requests share a block only if their content is equal up to that block's end, as in an engine's
prefix cache. The content is taken in the order of a chat template: tools, system prompt, messages.
JSON spelling, key order and sampling settings have no part in it.
"""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from llmproxy.protocol.routes import Api

# Blocks grow with their position: short prompts are matched finely, and long ones stay cheap.
# Content past the last block, at about a million tokens, counts as never cached.
BLOCK_SIZES = (128,) * 16 + (512,) * 12 + (1024,) * 4088
BLOCK_ENDS = (0, *accumulate(BLOCK_SIZES))  # BLOCK_ENDS[n] is the size of the first n blocks
_BLOCK_SLICES = tuple(slice(start, end) for start, end in pairwise(BLOCK_ENDS))

# An image or a clip costs the engine about a thousand tokens, whatever the length of its base64.
MEDIA_SIZE = 4096
_TOKEN_ID = "I"  # four bytes, which is about what a token of text takes
_UNREAD_SIZE_LIMIT = 64 * 1024
_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_STRUCTURED_PARTS = frozenset({"tool_use", "thinking", "reasoning_text", "refusal"})
# Fields that clients add and move between turns, and that no chat template reads.
_NOT_CONTENT = frozenset({"role", "content", "type", "cache_control", "id", "status", "annotations"})


class Prompt(NamedTuple):
    blocks: Sequence[int] = ()
    size: int = 0  # bytes of text, or their equivalent
    # All of it is text that we saw, so the reply's token count tells how long a token is.
    plain: bool = False


class _Content:
    __slots__ = ("pieces", "plain")

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.plain = True

    def add_structure(self, value: Any) -> None:
        self.pieces.append(orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode())

    def add_fields(self, item: dict[str, Any]) -> None:
        if fields := _content_fields(item):
            self.add_structure(fields)

    def add_messages(self, messages: list[dict[str, Any]]) -> None:
        pieces = self.pieces
        for message in messages:
            content = message.get("content")
            pieces.append(f"\0{message.get('role')}\0")
            if type(content) is str:
                pieces.append(content)
                if len(message) == 2:
                    continue
            else:
                self.add_parts(content)
            self.add_fields(message)

    def add_parts(self, parts: Any) -> None:
        for part in [parts] if isinstance(parts, str | dict) else parts or ():
            if isinstance(part, str):
                self.pieces.append(part)
            elif (kind := part.get("type")) in _TEXT_PARTS:
                self.pieces.append(part["text"])
            elif kind == "tool_result":
                self.add_parts(part.get("content"))
            elif kind in _STRUCTURED_PARTS:
                self.add_fields(part)
            else:
                digest = xxh3_64_hexdigest(orjson.dumps(_content_fields(part), option=orjson.OPT_SORT_KEYS))
                self.pieces.append(digest * (MEDIA_SIZE // len(digest)))
                self.plain = False


def _content_fields(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if value and key not in _NOT_CONTENT}


def _conversation(body: dict[str, Any], api: Api) -> tuple[bytes, bool]:
    content = _Content()
    for tool in body.get("tools") or ():
        content.add_fields(tool)
    if system := body.get("instructions" if api is Api.RESPONSES else "system"):
        content.add_messages([{"role": "system", "content": system}])
    messages = body["input" if api is Api.RESPONSES else "messages"]
    if api is Api.RESPONSES:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        # A tool's output can hold images, so it is read as content.
        messages = [{"content": item["output"]} if "output" in item else item for item in messages]
    content.add_messages(messages)
    return _encode("".join(content.pieces)), content.plain and not body.get("previous_response_id")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _completion(prompt: Any) -> tuple[bytes, bool]:
    if isinstance(prompt, str):
        return _encode(prompt), True
    if isinstance(prompt[0], int):
        return array(_TOKEN_ID, prompt).tobytes(), False
    return b"".join(_completion(one)[0] for one in prompt), False


def hash_blocks(content: bytes, salt: int = 0) -> list[int]:
    view, link = memoryview(content), salt
    whole = _BLOCK_SLICES[: bisect_right(BLOCK_ENDS, len(content)) - 1]
    return [link := xxh3_64_intdigest(view[block], link) for block in whole]


def read_prompt(body: dict[str, Any], api: Api, body_size: int) -> Prompt:
    """Never raises: a shape that we cannot read has no blocks, and so is routed by load."""
    if api is Api.AUDIO:
        return Prompt(size=MEDIA_SIZE)
    if api is not Api.POOLING:
        try:
            content, plain = (
                _completion(body["prompt"]) if api is Api.COMPLETIONS else _conversation(body, api)
            )
            salt = body.get("cache_salt")
            return Prompt(hash_blocks(content, _seed(salt) if salt else 0), len(content), plain)
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError):
            pass
    return Prompt(size=min(body_size, _UNREAD_SIZE_LIMIT))


def _seed(name: str) -> int:
    return xxh3_64_intdigest(_encode(name))


def blocks_for_model(prompt: Prompt, model: str) -> list[int]:
    """Last first, as the prefix index takes them. Every model and adapter has a cache of its own."""
    seed = _seed(model)
    return [block ^ seed for block in reversed(prompt.blocks)]
