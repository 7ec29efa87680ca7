"""Reloads the config when its file changes, or when asked to."""

import asyncio
import logging
from contextlib import suppress

from llmproxy.app.plan import load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5


class Reloader:
    def __init__(self, source: ConfigSource) -> None:
        """Made before the config is first loaded, so that no edit can fall between the two."""
        self._source = source
        self._applied = self._content()
        self._asked = asyncio.Event()

    def ask(self) -> None:
        self._asked.set()

    async def run(self, proxy: Proxy) -> None:
        seen = self._applied
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_INTERVAL if self._source.path else None)
            before, seen = seen, await asyncio.to_thread(self._content)
            # Half a file can be a valid config, so a change counts only once it has stood for one poll.
            if self._asked.is_set() or before == seen != self._applied:
                self._asked.clear()
                self._applied = seen
                await self._reload(proxy)

    def _content(self) -> bytes | None:
        try:
            return self._source.read()
        except ConfigError:
            return None

    async def _reload(self, proxy: Proxy) -> None:
        try:
            plan = await asyncio.to_thread(load_plan, self._source)
        except ConfigError as error:
            proxy.recorder.counts.reloads["rejected"] += 1
            log.error("Keeping the old config: %s", "; ".join(str(error).splitlines()))
        else:
            await proxy.reload(plan)
            proxy.recorder.counts.reloads["applied"] += 1
            log.info("Reloaded the config")
