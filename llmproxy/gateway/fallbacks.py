"""Which other models may take a request, and when the next one does."""

import math
from collections import deque
from collections.abc import Iterable
from time import monotonic

from llmproxy.fleet.catalog import Fallback, Resolution, can_serve
from llmproxy.gateway.attempt import Outcome
from llmproxy.protocol.errors import Refused
from llmproxy.upstream.failure import Failure

# Admission refuses with these when a pool is down or full. Any other status is about the request itself.
_UNAVAILABLE = (429, 503)


def is_unavailable(refusal: Refused) -> bool:
    return refusal.status in _UNAVAILABLE


def has_failed(outcome: Outcome) -> bool:
    return outcome.failure not in (None, Failure.CLIENT_LEFT) or outcome.status == 429


class Fallbacks:
    """One request's."""

    def __init__(self, first: Resolution, others: Iterable[Fallback]) -> None:
        self._current = first
        self._others = deque(others)
        self._since = monotonic()

    @property
    def due_at(self) -> float:
        """When the request will have waited long enough for the current model."""
        afters = (each.after for each in self._others if not each.is_target)
        return self._since + (next(afters, None) or math.inf)

    @property
    def is_better_elsewhere(self) -> bool:
        """An ejected endpoint is a last resort, and a fallback that can serve comes before it."""
        return not can_serve(self._current) and any(can_serve(each.resolution) for each in self._others)

    def take(self) -> Resolution | None:
        """Another weighted target stands in only for one that is down, so that a canary's errors show."""
        if can_serve(self._current):
            self._others = deque(each for each in self._others if not each.is_target)
        if not self._others:
            return None
        self._current = self._others.popleft().resolution
        self._since = monotonic()
        return self._current
