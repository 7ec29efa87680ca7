"""Keeps one watcher running for each endpoint of a pool."""

import asyncio
from collections.abc import Callable, Sequence

from llmproxy.clock import RunningClock
from llmproxy.fleet.checks import Checks
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.monitor.differences import compare_forever
from llmproxy.monitor.external import assume_up, assume_up_forever
from llmproxy.monitor.on_demand import OnDemand
from llmproxy.monitor.poller import Poller, Pollers
from llmproxy.monitor.watcher import ProbeOptions, Watcher
from llmproxy.tasks import Tasks
from llmproxy.upstream.connector import Connector
from llmproxy.waiting import move_on_after

# Past this many endpoints the polls come further apart, so that their total cost stays the same.
_FULL_RATE_ENDPOINTS = 64
_FIRST_SCRAPE_TIMEOUT = 1.0
_POLL_NOW_TIMEOUT = 1.0


class Monitor:
    def __init__(self, pool: Pool, clock: RunningClock, pollers: Pollers) -> None:
        self._pollers = pollers
        self._pool = pool
        self._clock = clock
        # The monitor has connections of its own, so that a poll never holds one that a request could use.
        self.connector = Connector(for_polls=True)
        self.options = ProbeOptions()
        # Each is called when an endpoint has fresh metrics, and for each of its ranks.
        self.on_scrape: Sequence[Callable[[Endpoint], None]] = ()
        # It is called when `passed_probe` or `is_up` has changed for an endpoint.
        self.on_liveness_change: Callable[[], None] | None = None
        self._watchers: dict[Endpoint, Watcher] = {}
        self._tasks: dict[Endpoint, Tasks] = {}
        self._is_external = False
        self._external_tasks = Tasks()
        self._pool_tasks = Tasks()
        self._pool_tasks.keep_running(lambda: compare_forever(pool))
        pool.checks = on_demand = OnDemand(self._watchers, self._interval_factor)
        self._pool_tasks.keep_running(on_demand.list_forever)

    def set_external(self, is_external: bool) -> None:
        """An external pool has no watchers."""
        if is_external == self._is_external:
            return
        self._is_external = is_external
        self._external_tasks.cancel()
        if is_external:
            for watcher in self._watchers.values():
                watcher.forget_findings()
            self._external_tasks.keep_running(lambda: assume_up_forever(self._pool))
        self.sync_endpoints()

    def sync_endpoints(self) -> None:
        """Starts watching the endpoints that have joined the pool, and stops watching those that left."""
        members = set() if self._is_external else set(self._pool.endpoints)
        for endpoint in self._watchers.keys() - members:
            self._watchers.pop(endpoint).close()
            self._tasks.pop(endpoint).cancel()
        for endpoint in members - self._watchers.keys():
            self._watch(endpoint)
        if self._is_external:
            assume_up(self._pool)

    async def first_poll(self) -> None:
        """Returns once every present endpoint has been probed and scraped, with whatever result."""
        watchers = list(self._watchers.values())
        # An endpoint that leaves meanwhile never reports, so the waits need limits.
        async with move_on_after(2 * self._pool.config.monitor.timeout):
            for watcher in watchers:
                await watcher.first_probe_done.wait()
            async with asyncio.timeout(_FIRST_SCRAPE_TIMEOUT):
                for watcher in watchers:
                    await watcher.first_scrape_done.wait()

    async def poll_now(self) -> None:
        """Returns after a new probe of every endpoint, unless one is slow to answer."""
        async with move_on_after(_POLL_NOW_TIMEOUT):
            await asyncio.gather(*(watcher.poll_now() for watcher in self._watchers.values()))

    def set_fast_polling(self, enabled: bool) -> None:
        """Sets `ProbeOptions.fast`. The first fast poll begins at once."""
        was_enabled = self.options.fast
        self.options.fast = enabled
        if enabled and not was_enabled:
            for watcher in self._watchers.values():
                watcher.skip_wait()

    def set_sleep_check(self, enabled: bool) -> None:
        """Sets `ProbeOptions.check_sleep`."""
        self.options.check_sleep = enabled

    def set_expect_down(self, expected: bool) -> None:
        """Sets `ProbeOptions.expect_down`."""
        self.options.expect_down = expected

    def passed_probe(self, endpoint: Endpoint) -> bool:
        """Whether the endpoint passed its last probe."""
        return self._watchers[endpoint].passed_probe if endpoint in self._watchers else self._is_external

    def is_up(self, endpoint: Endpoint) -> bool:
        """Whether the endpoint passed its last probe, and its engine does not say that it sleeps."""
        return self._watchers[endpoint].is_up if endpoint in self._watchers else self._is_external

    async def close(self) -> None:
        self._pool.checks = Checks()
        await self._pool_tasks.close()
        await self._external_tasks.close()
        await asyncio.gather(*(tasks.close() for tasks in self._tasks.values()))
        while self._watchers:
            self._watchers.popitem()[1].close()
        self.connector.close()

    def _watch(self, endpoint: Endpoint) -> None:
        watcher = Watcher(
            self._pool,
            endpoint,
            Poller(self._pool, endpoint, self.connector, self._clock, self._pollers),
            self._clock,
            self.options,
            interval_factor=self._interval_factor,
            on_scrape=self._scraped,
            on_liveness_change=self._liveness_changed,
        )
        tasks = Tasks()
        tasks.keep_running(watcher.probe_forever)
        tasks.keep_running(watcher.scrape_forever)
        tasks.keep_running(watcher.engine_check.run_forever)
        self._watchers[endpoint] = watcher
        self._tasks[endpoint] = tasks

    def _interval_factor(self) -> float:
        return max(len(self._watchers) / _FULL_RATE_ENDPOINTS, 1)

    def _scraped(self, endpoint: Endpoint) -> None:
        for hook in self.on_scrape:
            for scraped in (endpoint, *endpoint.ranks):
                hook(scraped)

    def _liveness_changed(self) -> None:
        if self.on_liveness_change:
            self.on_liveness_change()
