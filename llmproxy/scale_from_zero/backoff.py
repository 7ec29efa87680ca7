"""Exponential back-off between the attempts of an activator that fails."""

from time import monotonic

_FIRST_DELAY = 1.0
_MAX_DELAY = 60.0


class Backoff:
    def __init__(self) -> None:
        self.until = 0.0  # No attempt is made before this moment.
        self._delay = 0.0

    def record_failure(self) -> None:
        self._delay = min(self._delay * 2, _MAX_DELAY) if self._delay else _FIRST_DELAY
        self.until = monotonic() + self._delay

    def reset(self) -> None:
        self.until = 0.0
        self._delay = 0.0
