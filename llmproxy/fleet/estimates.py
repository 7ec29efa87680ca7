"""What a pool learns from the replies that pass by."""

_INITIAL_BYTES_PER_TOKEN = 4.0
# Real text ranges from digits to long runs of white space. Beyond these, the engine counted something else.
_MIN_BYTES_PER_TOKEN = 1.0
_MAX_BYTES_PER_TOKEN = 8.0
# In a shorter prompt the chat template's own tokens would dominate.
_SHORTEST_SAMPLE = 1024
# A sample closes this share of the gap to the average, measured as a ratio.
_SMOOTHING = 0.15
# No sample changes the estimate by more than this factor, so a wrong count does little harm.
_MAX_STEP = 1.03


class TokenLength:
    """Bytes of prompt per token, as a geometric moving average with a limit on each step."""

    def __init__(self) -> None:
        self.bytes_per_token = _INITIAL_BYTES_PER_TOKEN
        self._typical_size = float(_SHORTEST_SAMPLE)

    def observe(self, size: int, tokens: int) -> None:
        if size < _SHORTEST_SAMPLE or tokens <= 0:
            return
        self._typical_size *= (size / self._typical_size) ** _SMOOTHING
        # Long prompts are the ones whose cost matters, so one shorter than is typical here weighs less.
        weight = min(size / self._typical_size, 1.0)
        sample = _clamp(size / tokens, _MIN_BYTES_PER_TOKEN, _MAX_BYTES_PER_TOKEN)
        step = _clamp((sample / self.bytes_per_token) ** _SMOOTHING, 1 / _MAX_STEP, _MAX_STEP)
        self.bytes_per_token *= step**weight


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
