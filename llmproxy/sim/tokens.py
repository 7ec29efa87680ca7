"""The simulated tokenizer and model: a token is four bytes, and every reply is the same text."""

TOKEN_BYTES = 4

_FILLER = (
    "This reply comes from a simulated server. No model wrote it, but it took about as long as a real one "
    "would: the prompt waited its turn, skipped what was already in the prefix cache, and then shared each "
    "step with the other requests in the batch. "
)


def count_tokens(prompt: bytes) -> int:
    return -(-len(prompt) // TOKEN_BYTES)


def token_ids(prompt: bytes) -> list[int]:
    return [
        int.from_bytes(prompt[at : at + TOKEN_BYTES], "little") for at in range(0, len(prompt), TOKEN_BYTES)
    ]


def from_token_ids(ids: list[int]) -> bytes:
    return b"".join(token.to_bytes(TOKEN_BYTES, "little") for token in ids).rstrip(b"\0")


def reply_text(start: int, end: int) -> str:
    """Tokens `start` up to `end` of the reply. No character of it needs escaping in JSON."""
    offset, length = start * TOKEN_BYTES % len(_FILLER), (end - start) * TOKEN_BYTES
    return (_FILLER * (length // len(_FILLER) + 2))[offset : offset + length]
