"""Made-up text with a given number of tokens, and prompts of it that share what a trace's prompts shared."""

from collections.abc import Sequence
from hashlib import shake_128

from llmproxy.planning.trace import BLOCK_TOKENS, Line

# With its leading space, each is one token to the usual tokenizers. It is also four bytes, which is what
# gateways and simulators take a token to be. So no tokenizer is needed.
_WORDS = (
    "the and for you not are was but all can has his her one out new who had its our use any may how now get "
    "two see way man day own too off set old end did him she let say put big top few run air car law war key "
    "far low red lot job try yet got why per art act"
)
_LETTERS = tuple(_WORDS[place::4].encode() * 4 for place in range(3))  # By a random byte.
_WORD_BYTES = 4


def made_up_text(seed: str, tokens: int) -> str:
    """The texts of one seed begin alike, and those of two seeds have nothing in common."""
    return _spell(_draw(seed, tokens))


class Prompts:
    """The prompts of a trace. Those of different salts have nothing in common, so they warm no cache."""

    def __init__(self, trace: Sequence[Line], salt: str, block_tokens: int = BLOCK_TOKENS) -> None:
        self._trace = trace
        self._salt = salt
        self._block_tokens = block_tokens
        # For a block that begins as an earlier one does: that one, and the tokens that they share.
        self._forks: dict[int, tuple[int, int]] = {}
        for line in trace:
            place, tokens = divmod(line.shared_length, block_tokens)
            block = line.hash_ids[place : place + 1]
            if tokens and block and line.shared_id is not None and line.shared_id < block[0]:
                self._forks.setdefault(block[0], (line.shared_id, tokens))

    def text(self, index: int, tokens: int) -> str:
        """Gives the first `tokens` of that line's prompt."""
        blocks = self._trace[index].hash_ids[: -(-tokens // self._block_tokens)]
        words = b"".join(map(self._block, blocks))[:tokens]
        return _spell(words + _draw(f"{self._salt} rest of {index}", tokens - len(words)))

    def _block(self, block: int) -> bytes:
        shared = self._block_tokens
        words = _draw(f"{self._salt} {block}", shared)
        while block in self._forks:
            block, tokens = self._forks[block]
            shared = min(shared, tokens)
            words = _draw(f"{self._salt} {block}", shared) + words[shared:]
        return words


def _draw(seed: str, count: int) -> bytes:
    """Gives a random byte for each word."""
    return shake_128(seed.encode()).digest(count)


def _spell(words: bytes) -> str:
    """Writes all first letters at once, and so on, since a long prompt must not hold up other requests."""
    text = bytearray(b" " * (_WORD_BYTES * len(words)))
    for place, letters in enumerate(_LETTERS, 1):
        text[place::_WORD_BYTES] = words.translate(letters)
    return text.decode()
