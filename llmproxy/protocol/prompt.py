"""Turns a request into chained block hashes, without a tokenizer.

Two requests share a block only if the engine's prompts are equal up to that block's end, as in its
prefix cache. Where that depends on the chat template, they are taken not to share it. A false miss
forgoes a saving, but a false hit sends a long prefill to a busy endpoint as if it cost nothing.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import MappingProxyType
from typing import Any

from xxhash import xxh3_64_intdigest

from llmproxy.protocol.input_size import input_size
from llmproxy.protocol.prompt_blocks import BLOCK_END, BLOCK_HASH, hash_blocks
from llmproxy.protocol.prompt_content import (
    MEDIA_SIZE,
    SYSTEM_STARTS,
    USER_START,
    Conversation,
    MessagesConversation,
    ResponsesConversation,
    encode_text,
    encode_tool,
)
from llmproxy.protocol.prompt_options import read_options
from llmproxy.protocol.prompt_shapes import OddShape, a_list, a_text, encode_json
from llmproxy.protocol.routes import Api

__all__ = ["BLOCK_END", "MEDIA_SIZE", "Prompt", "blocks_for_model", "hash_blocks", "read_prompt"]

_TOKEN_ID = "I"  # An id takes four bytes, which is about what a token of text takes.
_SAMPLE_SIZE = 384
_CONVERSATIONS = MappingProxyType(
    {Api.CHAT: Conversation, Api.MESSAGES: MessagesConversation, Api.RESPONSES: ResponsesConversation}
)
# A completion has no turns, so this many bytes at its start stand for its conversation.
_COMPLETION_OPENING = 4096


@dataclass(slots=True)
class Prompt:
    blocks: Sequence[int] = ()
    size: int = 0  # Bytes of text, or their equivalent.
    # All of it is text that we saw, so the reply's token count tells how long a token is.
    plain: bool = False
    # All turns of a conversation share this 64-bit hash. It is 0 if the request does not show the opening.
    conversation: int = 0
    # These three serve to estimate its tokens.
    sample: bytes = b""  # Bytes from all over it.
    messages: int = 0
    has_system: bool = False


def read_prompt(body: dict[str, Any], api: Api, body_size: int) -> Prompt:
    """A shape that we cannot read has no blocks, and so is routed by load. The engine judges it."""
    try:
        if api in _CONVERSATIONS:
            return _read_conversation(body, api)
        if api is Api.COMPLETIONS:
            return _read_completion(body, api)
    except (OddShape, RecursionError):
        pass
    return Prompt(size=input_size(body) or min(body_size, MEDIA_SIZE))


def blocks_for_model(prompt: Prompt, model: str) -> list[int]:
    """Last first, as the prefix index takes them. Every model and adapter has a cache of its own."""
    seed = _model_seed(model)
    return [block ^ seed for block in prompt.blocks[::-1]]


def _read_conversation(body: dict[str, Any], api: Api) -> Prompt:
    salt = _hash_text(a_text(name)) if (name := body.get("cache_salt")) else 0
    options = read_options(body, api)
    # Media options change how an image is encoded, but not the text before it.
    media_seed = _with_options(0, options.pop("media")) if "media" in options else 0
    conversation = _CONVERSATIONS[api](body, media_seed)
    content = conversation.content()
    if conversation.tool_changes:
        options["tool_changes"] = conversation.tool_changes
    seed = _with_options(salt, options) if options else salt
    tools = a_list(body.get("tools") or [])
    documents = a_list(options.get("documents") or [])
    if tools or documents:
        # Some templates put the system prompt before these, so they match only under the same one.
        seed = _chain(seed, takewhile(lambda message: message.startswith(SYSTEM_STARTS), content))
        content = [*map(encode_tool, tools), *map(encode_json, documents), *content]
    # Most templates ignore documents, so the engine's count of tokens may not cover them.
    plain = conversation.plain and not documents and "truncation" not in options
    identity = 0 if conversation.has_history else _hash_opening(conversation.messages, salt)
    size = sum(map(len, content))
    messages = conversation.messages
    has_system = bool(messages) and messages[0].startswith(SYSTEM_STARTS)
    sample = _sample(content, size)
    return Prompt(hash_blocks(content, seed), size, plain, identity, sample, len(messages), has_system)


def _hash_opening(messages: Sequence[bytes], link: int) -> int:
    """Hashes up to the first user message. Tools and options have no part, since turns change them."""
    for message in messages:
        link = xxh3_64_intdigest(message, link)
        if message.startswith(USER_START):
            return link
    return 0


def _read_completion(body: dict[str, Any], api: Api) -> Prompt:
    salt = _hash_text(a_text(name)) if (name := body.get("cache_salt")) else 0
    options = read_options(body, api)
    prompt = body.get("prompt")
    content = _encode_prompts(prompt)
    if "suffix" in options:
        content.append(encode_text(a_text(body["suffix"])))
    seed = _with_options(salt, options) if options else salt
    plain = isinstance(prompt, str) and "truncation" not in options and not body.get("prompt_embeds")
    identity = xxh3_64_intdigest(content[0][:_COMPLETION_OPENING], salt)
    size = sum(map(len, content))
    return Prompt(hash_blocks(content, seed), size, plain, identity, _sample(content, size))


def _sample(content: Sequence[bytes], size: int) -> bytes:
    """Takes bytes at even steps through all of the content."""
    step, start = size // _SAMPLE_SIZE | 1, 0
    pieces = []
    for piece in content:
        pieces.append(piece[start::step])
        start = (start - len(piece)) % step
    return b"".join(pieces)


def _encode_prompts(prompt: Any) -> list[bytes]:
    """Takes a text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [encode_text(prompt)]
    if not a_list(prompt):
        raise OddShape
    if not isinstance(prompt[0], int):
        return [encoded for one in prompt for encoded in _encode_prompts(one)]
    try:
        return [array(_TOKEN_ID, prompt).tobytes()]
    except (OverflowError, TypeError):  # An item is not a token's id.
        raise OddShape from None


def _with_options(seed: int, options: object) -> int:
    return xxh3_64_intdigest(encode_json(options), seed)


def _chain(link: int, pieces: Iterable[bytes]) -> int:
    for piece in pieces:
        link = xxh3_64_intdigest(piece, link)
    return link


def _hash_text(text: str) -> int:
    return xxh3_64_intdigest(encode_text(text))


@lru_cache(maxsize=256)
def _model_seed(model: str) -> int:
    return _hash_text(model) & BLOCK_HASH
