"""The one place where every request ends, and where background faults are reported."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from llmproxy.telemetry.counts import Counts
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.metrics import MetricsPage
from llmproxy.telemetry.records import RecentRequests, RequestRecord

log = logging.getLogger(__name__)

_LAG_INTERVAL = 0.25
_PLUGIN_LOG_INTERVAL = 10.0


class Recorder:
    def __init__(self, logs: Logs) -> None:
        self.counts = Counts()
        self.recent = RecentRequests()
        self.page = MetricsPage()
        # Each is called with the record of every request that has ended.
        self.on_end: list[Callable[[RequestRecord], None]] = [self.counts.add, logs.access]
        self._plugin_logged_at: dict[str, float] = {}

    def ended(self, record: RequestRecord) -> None:
        record.duration = monotonic() - record.started
        for observer in self.on_end:
            observer(record)

    def plugin_failed(self, name: str, error: Exception) -> None:
        """Counts every failure, but logs sparingly, because a broken plugin fails on each request."""
        self.counts.plugin_errors[name] += 1
        now = monotonic()
        if now - self._plugin_logged_at.get(name, float("-inf")) >= _PLUGIN_LOG_INTERVAL:
            self._plugin_logged_at[name] = now
            log.error("The plugin %s failed: %r", name, error, exc_info=error)

    async def measure_lag_forever(self) -> None:
        """Measures how late a timer fires, which shows a blocked or overloaded event loop."""
        while True:
            due = monotonic() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            self.counts.loop_lag.observe(max(monotonic() - due, 0))
