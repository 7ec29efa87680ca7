"""The settings that a pool is scaled by, and the pause after a failed attempt."""

from dataclasses import dataclass
from time import monotonic

from llmproxy.scale_from_zero.activators.contract import Activator

_FIRST_BACKOFF, _MAX_BACKOFF = 1.0, 60.0


@dataclass(frozen=True)
class Policy:
    wait: float
    idle: float
    activator: Activator | None
    group: str | None


class Backoff:
    def __init__(self) -> None:
        self.until = self._delay = 0.0

    def failed(self) -> None:
        self._delay = min(self._delay * 2 or _FIRST_BACKOFF, _MAX_BACKOFF)
        self.until = monotonic() + self._delay

    def reset(self) -> None:
        self.until = self._delay = 0.0
