"""The simulated tokenizer: a token is four bytes of UTF-8, and its id is those bytes as a number."""

import struct

TOKEN_BYTES = 4
VOCABULARY_SIZE = 2 ** (8 * TOKEN_BYTES)
BOS = b"<|s>"
# This token ends a turn. It counts in the usage and is among the ids, but a reply's text leaves it out.
STOP = b"<|e>"
# This byte fills up a token that is short. It is no part of the text.
_PADDING = b"\0"


def count_tokens(prompt: bytes) -> int:
    return -(-len(prompt) // TOKEN_BYTES)


def pad(text: bytes) -> bytes:
    """Fills up the last token, so that whatever follows begins a new one."""
    return text + _PADDING * (-len(text) % TOKEN_BYTES)


def unpad(prompt: bytes) -> bytes:
    return prompt.replace(_PADDING, b"")


def token_ids(prompt: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{count_tokens(prompt)}I", pad(prompt))


def from_token_ids(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def readable(prompt: bytes) -> str:
    return unpad(prompt).decode(errors="replace")
