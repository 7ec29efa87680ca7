"""Runs a pool's sources and merges what they yield into one set."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from llmproxy.discovery.contract import Discovery, DiscoveryFailure
from llmproxy.fleet.spec import EndpointSpec, authority
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)


class _Source:
    def __init__(self, config: object, discovery: Discovery) -> None:
        self.config, self.discovery = config, discovery
        self.specs: Sequence[EndpointSpec] = ()
        self.failure = ""
        self.tried = asyncio.Event()
        self.tasks = Tasks()


class Membership:
    def __init__(
        self, pool: str, on_change: Callable[[list[EndpointSpec]], None], on_failure: Callable[[], None]
    ) -> None:
        self._pool, self._on_change, self._on_failure = pool, on_change, on_failure
        self._sources: list[_Source] = []
        self._replaced: list[_Source] = []

    def set_sources(self, sources: Sequence[tuple[object, Discovery]]) -> None:
        """Each comes with its config. One whose config is as before keeps running, with its last good set."""
        earlier, self._sources = self._sources, []
        for config, discovery in sources:
            source = next((source for source in earlier if source.config == config), None)
            if source:
                earlier.remove(source)
            else:
                source = _Source(config, discovery)
                source.tasks.keep_running(partial(self._follow, source))
            self._sources.append(source)
        for source in earlier:
            source.tasks.cancel()
        self._replaced += earlier
        self._publish()

    def retire_replaced(self) -> None:
        """The endpoints of replaced sources serve until this is called, so that a reload leaves no gap."""
        self._replaced.clear()
        self._publish()

    async def first_tried(self) -> None:
        for source in self._sources:
            await source.tried.wait()

    async def _follow(self, source: _Source) -> None:
        try:
            async for found in source.discovery.watch():
                if isinstance(found, DiscoveryFailure):
                    self._failed(source, found.reason)
                else:
                    if source.failure:
                        log.info("Discovery of pool %s works again (%s)", self._pool, source.discovery)
                    source.specs, source.failure = found, ""
                    self._publish()
                source.tried.set()
        except Exception:
            self._on_failure()
            raise
        finally:
            source.tried.set()

    def _failed(self, source: _Source, reason: str) -> None:
        self._on_failure()
        if reason != source.failure:
            kept = (
                f"keeping its last {len(source.specs)} endpoints" if source.specs else "it has no endpoints"
            )
            log.warning("Discovery of pool %s failed: %s; %s", self._pool, reason, kept)
        source.failure = reason

    def _publish(self) -> None:
        """Of several with one URL the first counts. Names are made unique."""
        by_url: dict[str, EndpointSpec] = {}
        names = set()
        for found in (spec for source in (*self._replaced, *self._sources) for spec in source.specs):
            if found.url not in by_url:
                unique = f"{found.name}@{authority(found.host, found.port)}{found.path}"
                spec = by_url[found.url] = replace(found, name=unique) if found.name in names else found
                names.add(spec.name)
        self._on_change(list(by_url.values()))

    async def close(self) -> None:
        for source in self._sources:
            await source.tasks.close()
