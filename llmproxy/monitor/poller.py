"""Fetches an endpoint's pages. A server is asked once for all pools that have it."""

import asyncio

from llmproxy.clock import RunningClock
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import Page, fetch

HEALTH = "/health"
METRICS = "/metrics"
MODELS = "/v1/models"
IS_SLEEPING = "/is_sleeping"
_REPEAT_DELAY = 0.01


class Pollers:
    """All pools' pollers."""

    def __init__(self) -> None:
        self.by_url: dict[str, list[Poller]] = {}

    def alike(self, url: str, access: tuple[object, ...]) -> list["Poller"]:
        return [poller for poller in self.by_url.get(url, ()) if poller.access == access]


class Poller:
    """Whichever pool is due first asks, and offers the answer to the others, whose own waits then end."""

    def __init__(
        self, pool: Pool, endpoint: Endpoint, connector: Connector, clock: RunningClock, pollers: Pollers
    ) -> None:
        self.due = {HEALTH: asyncio.Event(), METRICS: asyncio.Event()}
        # What other pools have asked for. The result is None if that pool stopped before the answer came.
        self.offers: dict[str, asyncio.Future[Page | None]] = {}
        self._pool = pool
        self._endpoint = endpoint
        self._connector = connector
        self._clock = clock
        self._pollers = pollers
        pollers.by_url.setdefault(endpoint.url, []).append(self)

    @property
    def has_key(self) -> bool:
        return bool(self._connector.authorization)

    def close(self) -> None:
        url = self._endpoint.url
        self._pollers.by_url[url].remove(self)
        if not self._pollers.by_url[url]:
            del self._pollers.by_url[url]

    async def get(self, target: str) -> Page:
        if target not in (HEALTH, METRICS, MODELS, IS_SLEEPING):
            return await self._fetch(target, self._pool.config.monitor.timeout)
        while offer := self.offers.pop(target, None):
            if target in self.due:
                self.due[target].clear()  # The offer may have set it since the caller's wait ended.
            if page := await asyncio.shield(offer):
                return page
        return await self._fetch_for_all(target)

    @property
    def access(self) -> tuple[object, ...]:
        """Pools that differ in this may get different answers."""
        return self._endpoint.spec.host_header, self._connector.authorization, self._pool.config.ca

    def receive(self, target: str, offer: "asyncio.Future[Page | None]") -> None:
        if target == HEALTH:
            self.offers.pop(IS_SLEEPING, None)  # It belongs to the probe before.
        self.offers[target] = offer
        if target in self.due:
            self.due[target].set()

    async def _fetch_for_all(self, target: str) -> Page:
        alike = self._pollers.alike(self._endpoint.url, self.access)
        if target == HEALTH:
            self.offers.pop(IS_SLEEPING, None)
        offer: asyncio.Future[Page | None] = asyncio.Future()
        for poller in alike:
            if poller is not self:
                poller.receive(target, offer)
        timeout = max(poller._pool.config.monitor.timeout for poller in alike)
        page = None
        try:
            page = await self._fetch(target, timeout)
            return page
        finally:
            offer.set_result(page)

    async def _fetch(self, target: str, timeout: float) -> Page:
        """Repeats a request that failed while the proxy was paused, as that says nothing of the endpoint.

        The repeats end once the endpoint has had its whole time-out while the proxy ran. So a proxy that
        is paused again and again still notices an endpoint that hangs.
        """
        deadline = self._clock.now() + timeout
        while True:
            paused_before = self._clock.paused_for()
            page = await fetch(self._connector, self._endpoint.spec, target, timeout)
            was_paused = self._clock.paused_for() > paused_before
            if not (page.failure and was_paused) or self._clock.now() >= deadline:
                return page
            # A fetch can fail without yielding, and a pause lasts until the loop has had a turn.
            await asyncio.sleep(_REPEAT_DELAY)
