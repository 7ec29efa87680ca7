"""Which of a pool's endpoints are running, and keeping work away from the others."""

from collections.abc import Callable
from typing import Protocol

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.scale_from_zero.phases import Phase
from llmproxy.upstream.connector import Connector

_HOLDER = "scale-from-zero"


class Probes(Protocol):
    """What scaling needs of the pool's monitor."""

    connector: Connector
    on_presence: Callable[[], None] | None

    async def poll_now(self) -> None: ...

    def hurry(self, hurried: bool) -> None: ...

    def set_sleep_check(self, enabled: bool) -> None: ...

    def set_expect_down(self, expected: bool) -> None: ...

    def answers(self, endpoint: Endpoint) -> bool: ...

    def is_up(self, endpoint: Endpoint) -> bool: ...


class Presence:
    def __init__(self, pool: Pool, monitor: Probes) -> None:
        self._pool, self._monitor = pool, monitor
        # Told to stop, and not yet seen to. A passed probe says nothing for them: they may be on their
        # way out, or asleep without a sign of it.
        self.lingering: set[Endpoint] = set()

    @property
    def any_up(self) -> bool:
        """One that is ejected but answers its probes counts: it needs time, not another start."""
        return any(self._is_up(e) or e.state is State.READY for e in self._pool.endpoints)

    def stopped(self) -> None:
        self.lingering = {endpoint for endpoint in self._pool.endpoints if self._monitor.is_up(endpoint)}
        for endpoint in self._pool.endpoints:
            endpoint.prefixes.clear()

    def started(self) -> None:
        self.lingering = set()

    def impose(self, phase: Phase) -> None:
        self.lingering = set(filter(self._monitor.is_up, self.lingering))
        for endpoint in self._pool.endpoints:
            hold = self._hold(endpoint, phase)
            if hold is State.ASLEEP and not self._monitor.answers(endpoint):
                endpoint.health.start_over("scaled down")
            if endpoint.holds.get(_HOLDER) is not hold:
                self._pool.hold(endpoint, _HOLDER, hold)

    def let_go(self) -> None:
        for endpoint in self._pool.endpoints:
            self._pool.hold(endpoint, _HOLDER, None)

    def _is_up(self, endpoint: Endpoint) -> bool:
        return endpoint not in self.lingering and self._monitor.is_up(endpoint)

    def _hold(self, endpoint: Endpoint, phase: Phase) -> State | None:
        if phase in (Phase.DRAINING, Phase.STOPPING):
            return State.DRAINING
        if phase in (Phase.STARTING, Phase.AWAKE):
            return State.ASLEEP if endpoint in self.lingering else None
        return None if self._is_up(endpoint) else State.ASLEEP
