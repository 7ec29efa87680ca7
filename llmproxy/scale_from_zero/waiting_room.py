"""Holds a pool's requests, in the proxy's one wait queue, until an endpoint serves their model."""

import math
from collections.abc import Hashable, Sequence
from time import monotonic

from llmproxy.admission.queue import WaitQueue
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.scale_from_zero.phases import Phase, PoolStatus
from llmproxy.scheduling.request import Request

_RETRY_AFTER = 2
# Adapters are often loaded just after the start, so a pool that has woken gets this many polls to list one.
_MODEL_POLLS = 2
# A request that found the queue full counts as waiting for this long, so that the leader hears of it.
_OVERFLOW_COUNTS_FOR = 0.5


class WaitingRoom:
    def __init__(self, pool: Pool, queue: WaitQueue, status: PoolStatus) -> None:
        self._pool = pool
        self._queue = queue
        self._status = status
        # A request counts as held until its task runs again, which is later than it leaves the queue.
        self.held = 0
        # These are the held requests that have left the queue. They have no lease yet.
        self.released = 0
        self.failure = ""  # Why `up` failed.
        self.failed_until = 0.0
        self._had_arrival = False
        self._overflowed_at = -math.inf
        self._closed = False

    @property
    def demand(self) -> int:
        """The pool's requests on this replica that are queued, in flight or between the two."""
        return self._queue.waiting.get(self._pool, 0) + self.released + self._pool.in_flight

    def has_waiters(self, now: float) -> bool:
        return self.held > 0 or now - self._overflowed_at < _OVERFLOW_COUNTS_FOR

    def take_arrival(self) -> bool:
        """Whether a request came to wait since the last call, even if it has left or found the queue full."""
        had_arrival = self._had_arrival
        self._had_arrival = False
        return had_arrival

    async def candidates(self, request: Request, wait: float) -> Sequence[Endpoint]:
        """Waits up to `wait` seconds for endpoints. Gives none if waiting cannot help; the gate says why."""
        serving = self._serving(request)
        if request.dry_run:
            return serving
        if serving:
            self._status.used_at = monotonic()
            return serving
        if not self._may_leave(request, wait):
            await self._hold(request, wait)
        return self._serving(request)

    def recheck(self) -> None:
        """Lets those requests go that need not wait any longer."""
        self._queue.advance(self._pool)

    def fail(self, cause: str, until: float) -> None:
        """Refuses the requests that are waiting, and those that arrive before `until`."""
        self.failure = cause
        self.failed_until = until
        self.recheck()

    def clear_failure(self) -> None:
        self.fail("", until=0)

    def close(self) -> None:
        """Lets every request go, now and from now on."""
        self._closed = True
        self.recheck()

    async def _hold(self, request: Request, wait: float) -> None:
        released = False
        wants = self, request.model, request.pinned

        def try_release() -> Hashable | None:
            nonlocal released
            released = self._may_leave(request, wait)
            if released:
                self.released += 1
            return None if released else wants

        self.held += 1
        self._had_arrival = True
        self._status.notify()
        try:
            await self._queue.wait(request, try_release, wants, wait)
        except Refused as refusal:
            if refusal.code == "queue_full":
                self._overflowed_at = monotonic()
            raise
        finally:
            self.held -= 1
            if released:
                self.released -= 1
        if not released:
            subject = f"The pool {self._pool.name!r} did not serve {quoted(request.model)} within {wait:g} s"
            raise Refused(503, "wake_timeout", f"{subject}: {self._timeout_cause()}.", _RETRY_AFTER)

    def _serving(self, request: Request) -> Sequence[Endpoint]:
        if self._status.phase in (Phase.DRAINING, Phase.STOPPING):
            return ()
        # A request that names a stored response can only be served by the endpoint that holds it.
        owner = self._pool.by_name.get(request.pinned) if request.pinned else None
        if owner and owner.state is not State.READY:
            return ()
        return self._pool.serving(request.model)

    def _may_leave(self, request: Request, wait: float) -> bool:
        """True if the request can be served, or if waiting would not help. Raises after a failed `up`."""
        if self._closed or self._serving(request):
            return True
        now = monotonic()
        if self._status.phase is Phase.AWAKE:
            # The pool is up without this model. An endpoint that is still starting may yet bring it.
            states = {endpoint.state for endpoint in self._pool.endpoints if decodes(endpoint)}
            grace = wait if State.STARTING in states else _MODEL_POLLS * self._pool.config.monitor.models
            return State.READY in states and now - self._status.awake_at >= grace
        if now < self.failed_until:
            message = f"The pool {self._pool.name!r} could not be woken: {self.failure}."
            raise Refused(503, "activation_failed", message, math.ceil(self.failed_until - now))
        return False

    def _timeout_cause(self) -> str:
        phase = self._status.phase
        if phase is Phase.QUEUED:
            return f"other pools hold every place in the group {self._status.group!r}"
        if phase in (Phase.DRAINING, Phase.STOPPING):
            return "it is still being scaled down"
        if any(endpoint.state is State.READY for endpoint in self._pool.endpoints if decodes(endpoint)):
            return "none of its ready endpoints lists that model"
        return "no endpoint became ready"
