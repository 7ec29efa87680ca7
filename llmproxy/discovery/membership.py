"""Runs a pool's sources and merges what they yield into one set."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from llmproxy.discovery.contract import Discovery, DiscoveryFailure
from llmproxy.protocol.endpoint_spec import EndpointSpec, authority
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)


class _Source:
    def __init__(self, config: object, discovery: Discovery) -> None:
        self.config = config
        self.discovery = discovery
        self.specs: Sequence[EndpointSpec] = ()
        self.failure = ""
        self.tried = asyncio.Event()
        self.tasks = Tasks()


class Membership:
    def __init__(
        self, pool: str, on_change: Callable[[list[EndpointSpec]], None], on_failure: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._on_change = on_change
        self._on_failure = on_failure
        self._sources: list[_Source] = []
        self._replaced: list[_Source] = []

    def set_sources(self, sources: Sequence[tuple[object, Discovery]]) -> None:
        """Takes each source with its config. A source whose config is unchanged keeps running."""
        earlier = self._sources
        self._sources = []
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
        """Returns when every source has given its first set or its first failure."""
        for source in self._sources:
            await source.tried.wait()

    async def _follow(self, source: _Source) -> None:
        try:
            async for found in source.discovery.watch():
                if isinstance(found, DiscoveryFailure):
                    self._record_failure(source, found.reason)
                else:
                    if source.failure:
                        log.info("Discovery of pool %s works again (%s)", self._pool, source.discovery)
                    source.specs = found
                    source.failure = ""
                    self._publish()
                source.tried.set()
        except Exception:
            self._on_failure()
            raise
        finally:
            source.tried.set()

    def _record_failure(self, source: _Source, reason: str) -> None:
        self._on_failure()
        if reason != source.failure:
            kept = (
                f"keeping its last {len(source.specs)} endpoints" if source.specs else "it has no endpoints"
            )
            log.warning("Discovery of pool %s failed: %s; %s", self._pool, reason, kept)
        source.failure = reason

    def _publish(self) -> None:
        """Merges the sources. The first endpoint with a URL wins, and a repeated name gains its address."""
        by_url: dict[str, EndpointSpec] = {}
        names = set()
        for source in (*self._replaced, *self._sources):
            for spec in source.specs:
                if spec.url in by_url:
                    continue
                name = spec.name
                if name in names:
                    name = f"{name}@{authority(spec.host, spec.port)}{spec.path}"
                names.add(name)
                by_url[spec.url] = spec if name == spec.name else replace(spec, name=name)
        self._on_change(list(by_url.values()))

    async def close(self) -> None:
        for source in self._sources:
            await source.tasks.close()
