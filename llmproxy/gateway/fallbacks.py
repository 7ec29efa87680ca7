"""Which other models may take a request, and when the next one does."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from time import monotonic

from llmproxy.fleet.catalog import Fallback, Resolution, can_serve
from llmproxy.gateway.attempt import Outcome
from llmproxy.gateway.judge import refuses_our_key
from llmproxy.protocol.errors import Refused
from llmproxy.upstream.failure import Failure

# Admission refuses with these when a pool is down or full. Any other status is about the request itself.
_UNAVAILABLE = (429, 503)
# From a fallback these are about its own key or name, which the client did not choose.
_MISCONFIGURED = (401, 403, 404)
_TURNED_AWAY = (Failure.BUSY, Failure.REFUSED, Failure.UNREACHABLE, Failure.ABORTED)
_RECHECK = 0.1


def is_unavailable(refusal: Refused) -> bool:
    return refusal.status in _UNAVAILABLE


class Fallbacks:
    """One request's. It moves on only to a model that can serve, so that its own error is not lost."""

    def __init__(self, first: Resolution, others: Iterable[Fallback]) -> None:
        self._first = self._current = first
        self._others = deque(others)
        self._since = monotonic()

    @property
    def is_last(self) -> bool:
        return not self._others

    @property
    def due_at(self) -> float:
        """When the request will have waited long enough for the current model."""
        afters = (each.after for each in self._others if not each.is_target and can_serve(each.resolution))
        return self._since + (next(afters, None) or math.inf)

    @property
    def is_better_elsewhere(self) -> bool:
        """An ejected endpoint is a last resort, and a fallback that can serve comes before it."""
        return not can_serve(self._current) and any(can_serve(each.resolution) for each in self._others)

    @asynccontextmanager
    async def until_due(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` at `due_at`, which moves as fallbacks come and go."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self.due_at <= monotonic():
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(_RECHECK, check)

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(_RECHECK, check)
            try:
                yield
            finally:
                timer.cancel()

    def take_after(self, outcome: Outcome) -> Resolution | None:
        """Gives the model that follows the last attempt on the current one, if that has failed."""
        is_refused = outcome.status in _MISCONFIGURED and self._current is not self._first
        is_refused |= refuses_our_key(self._current.pool.config, outcome)
        if outcome.failure in (None, Failure.CLIENT_LEFT) and outcome.status != 429 and not is_refused:
            return None
        is_down = outcome.failure in _TURNED_AWAY or bool(outcome.error and outcome.error.engine_is_down)
        return self.take(is_down)

    def take(self, is_down: bool = False) -> Resolution | None:
        """Another weighted target stands in only for one that is down, so that a canary's errors show."""
        is_down = is_down or not can_serve(self._current)
        while self._others:
            other = self._others.popleft()
            if can_serve(other.resolution) and (is_down or not other.is_target):
                self._current = other.resolution
                self._since = monotonic()
                return self._current
        return None
