"""Holds a pool's requests, in the one wait queue, until an endpoint serves their model."""

import math
from collections.abc import Sequence
from time import monotonic

from llmproxy.admission.queue import WaitQueue
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.scale_from_zero.phases import Phase, Standing
from llmproxy.scheduling.request import Request

_RETRY_AFTER = 2
# Adapters are often loaded just after the start, so a fresh pool gets this many polls to list a model.
_MODEL_POLLS = 2
_TURNED_AWAY_COUNTS = 0.5  # long enough for another replica to hear of it


class WaitingRoom:
    def __init__(self, pool: Pool, queue: WaitQueue, standing: Standing) -> None:
        self._pool, self._queue, self._standing = pool, queue, standing
        self.held = 0  # counted until they run again, which is later than they leave the queue
        self.released = 0  # those of them that have left the queue, and have no lease yet
        self.asked = False  # a request came, though it may have left or found the queue full
        self.failure, self.failed_until = "", 0.0
        self._closed = False
        self._turned_away_at = -math.inf

    @property
    def demand(self) -> int:
        return self._queue.waiting.get(self._pool, 0) + self.released + self._pool.in_flight

    def is_wanted(self, now: float) -> bool:
        return self.held > 0 or now - self._turned_away_at < _TURNED_AWAY_COUNTS

    async def candidates(self, request: Request, wait: float) -> Sequence[Endpoint]:
        if request.dry_run:
            return self._serving(request)
        if found := self._serving(request):
            self._standing.used_at = monotonic()
        elif not self._may_go_on(request, wait):
            await self._hold(request, wait)
        # With none, the gate says why.
        return found or self._serving(request)

    def look_again(self) -> None:
        self._queue.advance(self._pool)

    def fail(self, cause: str, until: float) -> None:
        """Turns away those who wait, and those who come before `until`."""
        self.failure, self.failed_until = cause, until
        self.look_again()

    def close(self) -> None:
        self._closed = True
        self.look_again()

    async def _hold(self, request: Request, wait: float) -> None:
        released = False

        def attempt() -> bool:
            nonlocal released
            released = self._may_go_on(request, wait)
            self.released += released
            return released

        self.held, self.asked = self.held + 1, True
        self._standing.notify()
        try:
            await self._queue.wait(request, attempt, (self, request.model, request.pinned), wait)
        except Refused as refusal:
            if refusal.code == "queue_full":
                self._turned_away_at = monotonic()
            raise
        finally:
            self.held, self.released = self.held - 1, self.released - released
        if not released:
            subject = f"The pool {self._pool.name!r} did not serve {quoted(request.model)} within {wait:g} s"
            raise Refused(503, "wake_timeout", f"{subject}: {self._obstacle()}.", _RETRY_AFTER)

    def _serving(self, request: Request) -> Sequence[Endpoint]:
        if self._standing.phase in (Phase.DRAINING, Phase.STOPPING):
            return ()
        owner = self._pool.by_name.get(request.pinned) if request.pinned else None
        return () if owner and owner.state is not State.READY else self._pool.serving(request.model)

    def _may_go_on(self, request: Request, wait: float) -> bool:
        """True when the request can be served, or when waiting would not help."""
        if self._closed or self._serving(request):
            return True
        now = monotonic()
        if self._standing.phase is Phase.AWAKE:
            states = {endpoint.state for endpoint in self._pool.endpoints}
            settles_in = wait if State.STARTING in states else _MODEL_POLLS * self._pool.config.monitor.models
            return State.READY in states and now - self._standing.awake_at >= settles_in
        if now < self.failed_until:
            message = f"The pool {self._pool.name!r} could not be woken: {self.failure}."
            raise Refused(503, "activation_failed", message, math.ceil(self.failed_until - now))
        return False

    def _obstacle(self) -> str:
        phase = self._standing.phase
        if phase is Phase.QUEUED:
            return f"other pools hold every place in the group {self._standing.group!r}"
        if phase in (Phase.DRAINING, Phase.STOPPING):
            return "it is still being scaled down"
        if any(endpoint.state is State.READY for endpoint in self._pool.endpoints):
            return "none of its ready endpoints lists that model"
        return "no endpoint became ready"
