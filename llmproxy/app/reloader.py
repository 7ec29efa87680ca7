"""Reloads the config when its file changes, or when asked to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from llmproxy.app.plan import Plan, load_plan
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource
from llmproxy.telemetry.counts import Counts

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5

Apply = Callable[[Plan], Awaitable[None]]  # It raises ConfigError if it has changed nothing.


class Reloader:
    def __init__(self, source: ConfigSource) -> None:
        """Create it before the config is first loaded, so that no edit can fall between the two."""
        self._source = source
        self._last_loaded = self._read()  # It may have been rejected, and is then not tried again.
        self._requested = asyncio.Event()

    def request_reload(self) -> None:
        self._requested.set()

    async def run(self, apply: Apply, counts: Counts) -> None:
        interval = _POLL_INTERVAL if self._source.path else None  # With no file, there is nothing to poll.
        previous = self._last_loaded
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), interval)
            content = await asyncio.to_thread(self._read)
            # Half a file can be a valid config, so a change counts only once two polls in a row agree.
            has_changed = content == previous and content != self._last_loaded
            previous = content
            if self._requested.is_set() or has_changed:
                self._requested.clear()
                self._last_loaded = content
                await self._reload(apply, counts)

    def _read(self) -> bytes | None:
        try:
            return self._source.read()
        except ConfigError:
            return None

    async def _reload(self, apply: Apply, counts: Counts) -> None:
        try:
            await apply(await asyncio.to_thread(load_plan, self._source))
        except ConfigError as error:
            counts.reloads["rejected"] += 1
            counts.reload_error = "; ".join(str(error).splitlines())
            log.error("Keeping the old config: %s", counts.reload_error)
        else:
            counts.reload_error = ""
            counts.reloads["applied"] += 1
            log.info("Reloaded the config")
