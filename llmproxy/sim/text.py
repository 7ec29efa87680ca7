"""What the simulated model writes: plain sentences, in which each token depends on all the text before it.

The model keeps no other state. So a prompt that ends with the first part of its own reply gets the rest of
that reply, on any server, and any other prompt gets other words.
"""

from collections.abc import Mapping
from types import MappingProxyType
from zlib import crc32

from llmproxy.sim.tokens import TOKEN_BYTES, unpad

# A sentence takes one word from each line. With its leading space, a word is exactly one token or two, and
# each token has one place in a sentence, so the last token is enough to say which ones may follow.
_SENTENCE = (
    "The Our One Any His Her Another Neither",
    "new old hot big shy odd patient distant healthy nearest careful curious",
    "key job log map gateway request cluster replica session network adapter machine",
    "has saw met got led fed reaches follows watches handles rejects expects",
    "the our one any his her its",
    "server. prompt. stream. router. tenant. engine. budget. answer. window. signal. packet. number.",
)
_OPENINGS = tuple(f" {word}".encode()[:TOKEN_BYTES] for word in _SENTENCE[0].split())


def _successors() -> Mapping[bytes, tuple[bytes, ...]]:
    table: dict[bytes, tuple[bytes, ...]] = {}
    following = _OPENINGS
    for line in reversed(_SENTENCE):
        words = [f" {word}".encode() for word in line.split()]
        for word in words:
            table[word[-TOKEN_BYTES:]] = following
            if len(word) > TOKEN_BYTES:
                table[word[:TOKEN_BYTES]] = (word[TOKEN_BYTES:],)
        following = tuple(word[:TOKEN_BYTES] for word in words)
    return MappingProxyType(table)


_SUCCESSORS = _successors()


class _Context:
    """All that the next token depends on."""

    def __init__(self, text: bytes) -> None:
        self._checksum = crc32(text)
        self._length = len(text)
        self._last = text[-TOKEN_BYTES:]

    def predict(self) -> bytes:
        choices = _SUCCESSORS.get(self._last, _OPENINGS)
        # The length is mixed in so that a checksum which recurs does not start a cycle.
        return choices[(self._checksum + self._length // TOKEN_BYTES) % len(choices)]

    def append(self, token: bytes) -> bytes:
        self._checksum = crc32(token, self._checksum)
        self._length += TOKEN_BYTES
        self._last = token
        return token


def generate(prompt: bytes, tokens: int) -> bytes:
    """Gives the first `tokens` of the reply. It is ASCII, and nothing in it needs escaping in JSON."""
    context = _Context(unpad(prompt))
    return b"".join([context.append(context.predict()) for _ in range(tokens)])


def tokens_to_natural_end(prompt: bytes, reply_tokens: int) -> int:
    """The model stops after `reply_tokens` of its own words, counting those that the prompt ends with."""
    text = unpad(prompt)
    start = len(text) - TOKEN_BYTES * min(reply_tokens, len(text) // TOKEN_BYTES)
    context = _Context(text[:start])
    written = 0
    for at in range(start, len(text), TOKEN_BYTES):
        token = text[at : at + TOKEN_BYTES]
        written = written + 1 if token == context.predict() else 0
        context.append(token)
    return reply_tokens - written
