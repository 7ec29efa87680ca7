"""Which other models may take a request, and when the next one does."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from llmproxy.admission.aftermath import CRASHES_ENGINES, MODEL_NOT_FOUND, has_crashed
from llmproxy.admission.gate import Gate
from llmproxy.admission.ticket import Ticket
from llmproxy.contract import Outcome
from llmproxy.dispatch.faults import Cause, cause_of, is_targets_fault, turns_all_away
from llmproxy.fleet.catalog import Fallback, Resolution, can_serve
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.scheduling.request import Request

# Admission refuses with these when a pool is down or full. Any other status is about the request itself.
_UNAVAILABLE = (429, 503)
_TURNED_AWAY = (Failure.REFUSED, Failure.UNREACHABLE, Failure.ABORTED)
_RECHECK = 0.1
_RECHECK_SHARE = 0.1  # Of the wait so far.


def is_unavailable(refusal: Refused) -> bool:
    return refusal.status in _UNAVAILABLE or refusal.code in (CRASHES_ENGINES, MODEL_NOT_FOUND)


class Fallbacks:
    """The models that are left for one request.

    It moves on only to a model that can serve, so that the current one's error is not lost.
    """

    def __init__(self, request: Request, others: Iterable[Fallback]) -> None:
        self._current = Resolution(request.pool, request.model, request.criticality, request.label)
        self._path = request.path
        self._clock = request.pool.clock
        self._context_needed = request.context_needed
        self._others = deque(others)
        self._since = self._clock()
        self._has_fallen_back = False

    @property
    def is_last(self) -> bool:
        return not self._others

    @property
    def due_at(self) -> float:
        """When the request will have waited long enough for the current model."""
        afters = (
            each.after for each in self._others if not each.is_target and self._is_open(each.resolution)
        )
        return self._since + (next(afters, None) or math.inf)

    @property
    def is_better_elsewhere(self) -> bool:
        """An ejected endpoint or a resting model is a last resort, after any fallback that can serve."""
        return not self._is_open(self._current) and any(
            self._is_open(each.resolution) for each in self._others
        )

    async def admit(self, gate: Gate, ticket: Ticket) -> Lease:
        """As `Gate.enter`, but it refuses when another model had better take the request."""
        if not self.is_better_elsewhere:
            try:
                async with self._until_due():
                    return await gate.enter(ticket)
            except TimeoutError:
                if ticket.lease:
                    return ticket.lease  # Its turn came in the same instant.
        raise Refused(503, "no_endpoint", "No endpoint can serve the model now.", retry_after=2)

    @asynccontextmanager
    async def _until_due(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` at `due_at`, which moves as fallbacks come and go."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            now = self._clock()
            if (left := self.due_at - now) <= 0:
                limit.reschedule(loop.time())
            else:
                # Tens of thousands may be held for minutes, so the longer one waits, the less often it looks.
                pause = min((now - self._since) * _RECHECK_SHARE, left)
                timer = loop.call_later(max(pause, _RECHECK), check)

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(_RECHECK, check)
            try:
                yield
            finally:
                timer.cancel()

    async def after(self, lease: Lease, outcome: Outcome) -> Resolution | None:
        """Gives the model that follows the last attempt on the current one, if that has failed."""
        if lease.broke and any(each.is_target for each in self._others) and await has_crashed(lease):
            return self.take(is_down=True)
        pool, failure, error = self._current.pool, outcome.failure, outcome.error
        cause = cause_of(outcome.reported_status, error, pool.config)
        if failure is Failure.CLIENT_LEFT or not (failure or cause):
            return None
        if cause and turns_all_away(cause, pool.config):
            pool.rests.refused(self._current.target, self._path, cause is Cause.BUSY, self._clock())
            return self.take(is_down=True)
        if cause and not failure and not is_targets_fault(cause, pool.config, self._has_fallen_back):
            return self._take_longer(outcome) if cause is Cause.REQUEST else None
        return self.take(failure in _TURNED_AWAY or bool(error and error.engine_is_down))

    def take(self, is_down: bool = False) -> Resolution | None:
        """Another weighted target stands in only for one that is down, so that a canary's errors show."""
        is_down = is_down or not self._is_open(self._current)
        while self._others:
            other = self._others.popleft()
            if self._is_open(other.resolution) and (is_down or not other.is_target):
                self._current = other.resolution
                self._since = self._clock()
                self._has_fallen_back |= not other.is_target
                return self._current
        return None

    def _take_longer(self, outcome: Outcome) -> Resolution | None:
        """A request that is too long for its model goes on to those that list a longer context."""
        length = _context_length(self._current)
        is_too_long = self._context_needed > length or (outcome.error and outcome.error.mentions_length)
        if not (length and is_too_long):
            return None
        self._others = deque(each for each in self._others if _context_length(each.resolution) > length)
        return self.take(is_down=True)

    def _is_open(self, model: Resolution) -> bool:
        return can_serve(model) and not model.pool.rests.is_resting(model.target, self._path, self._clock())


def _context_length(model: Resolution) -> int:
    """It is 0 if no endpoint says."""
    listed = model.pool.models.get(model.target)
    return (listed and listed.max_tokens) or 0
