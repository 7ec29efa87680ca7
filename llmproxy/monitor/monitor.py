"""Keeps one watcher running for each endpoint of a pool."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.monitor.clock import RunningClock
from llmproxy.monitor.watcher import Watcher, Wishes
from llmproxy.tasks import Tasks
from llmproxy.upstream.connector import Connector

# Past this many endpoints the polls come further apart, so that their total cost stays the same.
_FULL_RATE_ENDPOINTS = 64
_FIRST_SCRAPE_WAIT = _POLL_NOW_WAIT = 1.0


class Monitor:
    def __init__(self, pool: Pool, clock: RunningClock) -> None:
        self._pool = pool
        self._clock = clock
        self.connector = Connector()  # its own, so that a poll never holds a connection a request wants
        self.on_scrape: Sequence[Callable[[Endpoint], None]] = ()
        # Called when the answer of `answers` or `is_up` has changed.
        self.on_presence: Callable[[], None] | None = None
        self.wishes = Wishes()
        self.watchers: dict[Endpoint, Watcher] = {}
        self._tasks: dict[Endpoint, Tasks] = {}

    def follow_members(self) -> None:
        members = set(self._pool.endpoints)
        for endpoint in self.watchers.keys() - members:
            self.watchers.pop(endpoint).stop()
            self._tasks.pop(endpoint).cancel()
        for endpoint in members - self.watchers.keys():
            watcher = Watcher(
                self._pool,
                endpoint,
                self.connector,
                self._clock,
                self.wishes,
                self._stretch,
                self._scraped,
                self._moved,
            )
            self.watchers[endpoint], self._tasks[endpoint] = watcher, Tasks()
            self._tasks[endpoint].keep_running(watcher.probe_forever)
            self._tasks[endpoint].keep_running(watcher.scrape_forever)

    async def first_poll(self) -> None:
        """Returns once every present endpoint was tried."""
        watchers, monitor = list(self.watchers.values()), self._pool.config.monitor
        # One that leaves meanwhile never reports, hence the limits.
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * monitor.timeout):
                for watcher in watchers:
                    await watcher.probed.wait()
            async with asyncio.timeout(_FIRST_SCRAPE_WAIT):
                for watcher in watchers:
                    await watcher.scraped.wait()

    async def poll_now(self) -> None:
        """Returns after a new probe of every endpoint, unless one is slow to answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_NOW_WAIT):
                await asyncio.gather(*(watcher.probe_now() for watcher in self.watchers.values()))

    def hurry(self, hurried: bool) -> None:
        """Polls fast, for as long as requests wait for an endpoint to come or go."""
        began, self.wishes.hurried = hurried and not self.wishes.hurried, hurried
        if began:
            for watcher in self.watchers.values():
                watcher.cut_pauses()

    def set_sleep_check(self, enabled: bool) -> None:
        self.wishes.ask_is_sleeping = enabled

    def set_expect_down(self, expected: bool) -> None:
        self.wishes.expect_down = expected

    def answers(self, endpoint: Endpoint) -> bool:
        """Whether it passed its last probe."""
        return endpoint in self.watchers and self.watchers[endpoint].answers

    def is_up(self, endpoint: Endpoint) -> bool:
        """Whether it answers, and its engine does not say that it sleeps."""
        return endpoint in self.watchers and self.watchers[endpoint].is_up

    def _moved(self) -> None:
        if self.on_presence:
            self.on_presence()

    def _stretch(self) -> float:
        return max(len(self.watchers) / _FULL_RATE_ENDPOINTS, 1)

    def _scraped(self, endpoint: Endpoint) -> None:
        for hook in self.on_scrape:
            hook(endpoint)

    async def close(self) -> None:
        for endpoint, watcher in self.watchers.items():
            watcher.stop()
            await self._tasks[endpoint].close()
        self.connector.close()
