"""Turns a request's content into chained block hashes, without a tokenizer.

Two requests share a block only if their content is equal up to that block's end, as in an engine's
prefix cache. The content is taken in the order of a chat template: tools, system prompt, messages.
JSON spelling, key order and sampling settings have no part in it.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from llmproxy.protocol.routes import Api

# A block is one 64-bit number: a hash, above the offset in the content at which the block ends.
BLOCK_END = 2**23 - 1
_BLOCK_HASH = 2**64 - 1 - BLOCK_END
# Content past these, about a million tokens, counts as never cached.
_MAX_BLOCKS, _MAX_HASHED = 4096, 2**22

# An image or a clip costs the engine about a thousand tokens, whatever the length of its base64.
MEDIA_SIZE = 4096
# Further ones lie past the last block. They are left out, or `[{},{},...]` would fill the memory.
_MAX_MEDIA = _MAX_HASHED // MEDIA_SIZE
_TOKEN_ID = "I"  # four bytes, which is about what a token of text takes
_UNREAD_SIZE_LIMIT = 64 * 1024
_WITHOUT_PREFIX = (Api.AUDIO, Api.POOLING, Api.OTHER)
_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_STRUCTURED_PARTS = frozenset({"tool_use", "thinking", "reasoning_text", "refusal"})
# Fields that clients add and move between turns, and that no chat template reads.
_NOT_CONTENT = frozenset({"role", "content", "type", "cache_control", "id", "status", "annotations"})


@dataclass(slots=True)
class Prompt:
    blocks: Sequence[int] = ()
    size: int = 0  # bytes of text, or their equivalent
    # All of it is text that we saw, so the reply's token count tells how long a token is.
    plain: bool = False


class _Content:
    __slots__ = ("media", "messages", "pieces")

    def __init__(self) -> None:
        self.messages: list[bytes] = []
        self.pieces: list[str] = []  # of the message that is being read
        self.media = 0

    def end_message(self) -> None:
        self.messages.append(_encode("".join(self.pieces)))
        self.pieces.clear()

    def add_structure(self, value: Any) -> None:
        self.pieces.append(orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode())

    def add_fields(self, item: dict[str, Any]) -> None:
        if fields := _content_fields(item):
            self.add_structure(fields)

    def add_messages(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            role, content = message.get("role"), message.get("content")
            if type(content) is str and len(message) == 2:  # the usual message, read the quick way
                self.messages.append(f"\0{role}\0{content}".encode("utf-8", "surrogatepass"))
            else:
                self.pieces.append(f"\0{role}\0")
                self.add_parts(content)
                self.add_fields(message)
                self.end_message()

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
                self.add_media(part)

    def add_media(self, part: dict[str, Any]) -> None:
        self.media += 1
        if self.media <= _MAX_MEDIA:
            digest = xxh3_64_hexdigest(orjson.dumps(_content_fields(part), option=orjson.OPT_SORT_KEYS))
            self.pieces.append(digest * (MEDIA_SIZE // len(digest)))


def _content_fields(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if value and key not in _NOT_CONTENT}


def _conversation(body: dict[str, Any], api: Api) -> tuple[list[bytes], bool]:
    content, responses = _Content(), api is Api.RESPONSES
    for tool in body.get("tools") or ():
        content.add_fields(tool)
        content.end_message()
    if system := body.get("instructions" if responses else "system"):
        content.add_messages([{"role": "system", "content": system}])
    messages = body["input" if responses else "messages"]
    if responses:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        # A tool's output can hold images, so it is read as content.
        messages = [{"content": item["output"]} if "output" in item else item for item in messages]
    content.add_messages(messages[:_MAX_BLOCKS])
    unseen = content.media or len(messages) > _MAX_BLOCKS or body.get("previous_response_id")
    return content.messages, not unseen


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _completion(prompt: Any) -> tuple[list[bytes], bool]:
    if isinstance(prompt, str):
        return [_encode(prompt)], True
    if isinstance(prompt[0], int):
        return [array(_TOKEN_ID, prompt).tobytes()], False
    return [part for one in prompt for part in _completion(one)[0]], False


def hash_blocks(messages: Sequence[bytes], salt: int = 0) -> list[int]:
    """Each message ends a block, so a turn of any length tells two conversations apart.

    Blocks grow with their position: short prompts are matched finely, and long ones stay cheap.
    """
    blocks: list[int] = []
    link, offset = salt, 0
    for message in messages:
        start, size = 0, len(message)
        while start < size:
            stop = start + (256 + offset // 8 if offset < 30_720 else 4096)
            block = message[start:stop]
            start, offset = stop, offset + len(block)
            link = xxh3_64_intdigest(block, link)
            blocks.append(link & _BLOCK_HASH | offset)
            if offset >= _MAX_HASHED:
                return blocks[:_MAX_BLOCKS]
        if len(blocks) >= _MAX_BLOCKS:
            break
    return blocks[:_MAX_BLOCKS]


def read_prompt(body: dict[str, Any], api: Api, body_size: int) -> Prompt:
    """Never raises: a shape that we cannot read has no blocks, and so is routed by load."""
    if api not in _WITHOUT_PREFIX:
        try:
            content, plain = (
                _completion(body["prompt"]) if api is Api.COMPLETIONS else _conversation(body, api)
            )
            salt = body.get("cache_salt")
            return Prompt(hash_blocks(content, _seed(salt) if salt else 0), sum(map(len, content)), plain)
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError):
            pass
    return Prompt(size=MEDIA_SIZE if api is Api.AUDIO else min(body_size, _UNREAD_SIZE_LIMIT))


def _seed(name: str) -> int:
    return xxh3_64_intdigest(_encode(name))


@lru_cache(maxsize=256)
def _model_seed(model: str) -> int:
    return _seed(model) & _BLOCK_HASH


def blocks_for_model(prompt: Prompt, model: str) -> list[int]:
    """Last first, as the prefix index takes them. Every model and adapter has a cache of its own."""
    seed = _model_seed(model)
    return [block ^ seed for block in prompt.blocks[::-1]]
