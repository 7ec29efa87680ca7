"""Tracks which of a pool's endpoints are running, and keeps requests away from the others."""

from collections.abc import Callable
from typing import Protocol

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.roles import decodes
from llmproxy.scale_from_zero.phases import Phase
from llmproxy.upstream.connector import Connector

_OVERRIDE = "scale-from-zero"


class PoolMonitor(Protocol):
    """What this package needs of the pool's `Monitor`, where each member is described."""

    connector: Connector
    on_liveness_change: Callable[[], None] | None

    async def poll_now(self) -> None: ...

    def set_fast_polling(self, enabled: bool) -> None: ...

    def set_sleep_check(self, enabled: bool) -> None: ...

    def set_expect_down(self, expected: bool) -> None: ...

    def passed_probe(self, endpoint: Endpoint) -> bool: ...

    def is_up(self, endpoint: Endpoint) -> bool: ...


class Liveness:
    def __init__(self, pool: Pool, monitor: PoolMonitor) -> None:
        self._pool = pool
        self._monitor = monitor
        # These endpoints were told to stop, but still pass their probes. They count as down, because they
        # may be on their way out, or asleep with no sign of it.
        self.lingering: set[Endpoint] = set()

    @property
    def any_up(self) -> bool:
        """Whether an endpoint is running that can take a request. A prefill server alone cannot."""
        return any(self._is_running(endpoint) for endpoint in self._pool.endpoints if decodes(endpoint))

    @property
    def any_running(self) -> bool:
        return any(self._is_running(endpoint) for endpoint in self._pool.endpoints)

    def mark_stopped(self) -> None:
        """Records that `down` has run, which also empties the endpoints' prefix caches."""
        self.lingering = {endpoint for endpoint in self._pool.endpoints if self._monitor.is_up(endpoint)}
        for endpoint in self._pool.endpoints:
            endpoint.forget_cache()

    def mark_started(self) -> None:
        """Records that `up` has run, so that a passed probe can be trusted again."""
        self.lingering = set()

    def apply_holds(self, phase: Phase) -> None:
        """Holds every endpoint that must get no requests in this phase, and releases the others."""
        self.lingering = {endpoint for endpoint in self.lingering if self._monitor.is_up(endpoint)}
        for endpoint in self._pool.endpoints:
            state = self._override_for(endpoint, phase)
            if state is State.ASLEEP and not self._monitor.passed_probe(endpoint):
                # It is down on purpose, so it must come back with no back-off and no trial.
                endpoint.health.start_over("scaled down")
            if endpoint.overrides.get(_OVERRIDE) is not state:
                self._pool.override(endpoint, _OVERRIDE, state)

    def release_holds(self) -> None:
        for endpoint in self._pool.endpoints:
            self._pool.override(endpoint, _OVERRIDE, None)

    def _is_running(self, endpoint: Endpoint) -> bool:
        """An ejected endpoint that passes its probes counts: it needs time, not another start."""
        return self._is_up(endpoint) or endpoint.state is State.READY

    def _is_up(self, endpoint: Endpoint) -> bool:
        return endpoint not in self.lingering and self._monitor.is_up(endpoint)

    def _override_for(self, endpoint: Endpoint, phase: Phase) -> State | None:
        if phase in (Phase.DRAINING, Phase.STOPPING):
            return State.DRAINING
        if phase in (Phase.STARTING, Phase.AWAKE):
            # An endpoint that is down in a running pool has failed, which is for its health to handle.
            return State.ASLEEP if endpoint in self.lingering else None
        return None if self._is_up(endpoint) else State.ASLEEP
