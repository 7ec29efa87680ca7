"""The one place where every request ends, and where background faults are reported."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from itertools import chain
from time import monotonic

from llmproxy.clock import Clock, measure_lag
from llmproxy.telemetry.anonymous import AnonymousPage
from llmproxy.telemetry.counts import Counts
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.metrics import MetricsPage
from llmproxy.telemetry.records import RecentRequests, RequestRecord

log = logging.getLogger(__name__)

_PLUGIN_LOG_INTERVAL = 10.0


class Recorder:
    def __init__(self, logs: Logs, clock: Clock = monotonic) -> None:
        self._clock = clock
        self.counts = Counts()
        self.recent = RecentRequests()
        self.page = MetricsPage()
        # Each relay's open requests are shown here by whoever keeps them anyway.
        self.open_by_relay: dict[object, Mapping[int, RequestRecord]] = {}
        # Each is called with the record of every request that has ended.
        self.on_end: list[Callable[[RequestRecord], None]] = [
            self.counts.add,
            logs.access,
            self.recent.keep_for_key,
        ]
        self._plugin_logged_at: dict[str, float] = {}
        self._rendering = asyncio.Lock()
        self._renders = 0  # How many have begun.
        self._latest_page = (0, b"")  # The last render that was completed, with its number.
        self._anonymous_page = AnonymousPage()

    def ended(self, record: RequestRecord) -> None:
        record.duration = self._clock() - record.started
        for observer in self.on_end:
            observer(record)

    def open_requests(self) -> list[RequestRecord]:
        return list(chain.from_iterable(records.values() for records in self.open_by_relay.values()))

    async def render_metrics(self) -> bytes:
        """Gives a page that was begun after this call. All who wait during one render share the next."""
        begun_before = self._renders
        async with self._rendering:
            if self._latest_page[0] <= begun_before:
                self._renders += 1
                self._latest_page = self._renders, await self.page.render()
            return self._latest_page[1]

    async def render_anonymous_metrics(self) -> bytes:
        return await self._anonymous_page.of(await self.render_metrics())

    def plugin_failed(self, name: str, error: Exception) -> None:
        """Counts every failure, but logs sparingly, because a broken plugin fails on each request."""
        self.counts.plugin_errors[name] += 1
        now = self._clock()
        if now - self._plugin_logged_at.get(name, float("-inf")) >= _PLUGIN_LOG_INTERVAL:
            self._plugin_logged_at[name] = now
            log.error("The plugin %s failed: %r", name, error, exc_info=error)

    async def measure_lag_forever(self) -> None:
        while True:
            self.counts.loop_lag.observe(await measure_lag())
