"""What a pool learns from the replies that pass by."""

_BYTES_PER_TOKEN = 4.0
# From dense CJK or digits to long runs of white space. Beyond these, the engine counted something else.
_BYTES_PER_TOKEN_BOUNDS = (1.0, 8.0)
# In a shorter prompt the chat template's own tokens would dominate.
_SHORTEST_SAMPLE = 1024
_TOKEN_MEMORY = 0.98


class TokenLength:
    """Bytes of prompt per token: a ratio of decaying sums, so that long prompts weigh more."""

    def __init__(self) -> None:
        self.bytes_per_token = _BYTES_PER_TOKEN
        self._bytes, self._tokens = float(_SHORTEST_SAMPLE), _SHORTEST_SAMPLE / _BYTES_PER_TOKEN

    def observe(self, size: int, tokens: int) -> None:
        if size < _SHORTEST_SAMPLE or not tokens:
            return
        least, most = _BYTES_PER_TOKEN_BOUNDS
        counted = tokens if least <= size / tokens <= most else min(max(tokens, size / most), size / least)
        self._bytes = self._bytes * _TOKEN_MEMORY + size
        self._tokens = self._tokens * _TOKEN_MEMORY + counted
        self.bytes_per_token = self._bytes / self._tokens
