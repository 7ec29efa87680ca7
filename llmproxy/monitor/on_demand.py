"""Runs the checks that requests ask for, within bounds that no number of requests can break."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from time import monotonic

from llmproxy.fleet.checks import Checks
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.monitor.rounds import Rounds
from llmproxy.monitor.watcher import Watcher

_PROBE_WAIT = 1.0
_LISTING_WAIT = 0.5
# Clients choose the names that cause a listing, so listings begin this far apart, or further in a large pool.
_LISTING_INTERVAL = 0.25


class OnDemand(Checks):
    def __init__(self, watchers: Mapping[Endpoint, Watcher], interval_factor: Callable[[], float]) -> None:
        self._watchers = watchers
        self._interval_factor = interval_factor
        self._listings = Rounds()

    def doubt(self, endpoint: Endpoint) -> None:
        watcher = self._watchers.get(endpoint)
        if watcher and endpoint.state is State.READY:
            watcher.doubt()

    async def probe(self, endpoint: Endpoint, with_engine: bool = False) -> bool:
        if (watcher := self._watchers.get(endpoint)) is None:
            return True
        endpoint.health.is_doubted = True
        ends = [watcher.probe_soon()]
        if with_engine:
            ends.append(watcher.engine_check.rounds.ask())
        return await _all_within(ends, _PROBE_WAIT)

    async def list_models(self) -> None:
        if self._watchers:
            await _all_within([self._listings.ask()], _LISTING_INTERVAL + _LISTING_WAIT)

    async def list_forever(self) -> None:
        while True:
            async with self._listings.next():
                next_at = monotonic() + _LISTING_INTERVAL * self._interval_factor()
                ready = (watcher for each, watcher in self._watchers.items() if each.state is State.READY)
                await _all_within([watcher.list_soon() for watcher in ready], _LISTING_WAIT)
            await asyncio.sleep(next_at - monotonic())


async def _all_within(events: Iterable[asyncio.Event], seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
    except TimeoutError:
        return False
    return True
