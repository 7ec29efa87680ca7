"""Follows one endpoint. Probes and scrapes run apart, so a hung metrics page cannot look like ill health."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import orjson

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.monitor.clock import RunningClock
from llmproxy.protocol.engine_metrics import EngineMetrics, parse_engine_metrics
from llmproxy.protocol.model_list import parse_model_list
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.failure import Failure
from llmproxy.upstream.fetch import Page, fetch

log = logging.getLogger(__name__)

_DENIED = (401, 403)
_NO_SUCH_PAGE = (404, 405, 501)
# The two ways in which an engine says that it sleeps.
_GAUGE, _ROUTE = "engine", "is_sleeping"
_HURRIED_INTERVAL = 0.05
_MISSING_PAGE_INTERVAL = 5.0
# llama.cpp notices an abandoned request only after a second in which nobody asked it anything.
_LLAMACPP_INTERVAL = 1.5
_FRESH_INTERVALS = 4
# A prefill may take this many times its usual time, and this long a token, before it is a stall.
_PREFILL_SLACK, _SLOWEST_PREFILL = 10, 0.002
_LONG_ENOUGH_TO_STALL = 1.0


@dataclass
class Wishes:
    """What scale-from-zero asks of all of a pool's watchers."""

    hurried: bool = False
    ask_is_sleeping: bool = False
    expect_down: bool = False


class Watcher:
    def __init__(
        self,
        pool: Pool,
        endpoint: Endpoint,
        connector: Connector,
        clock: RunningClock,
        wishes: Wishes,
        stretch: Callable[[], float],
        on_scrape: Callable[[Endpoint], None],
        on_presence: Callable[[], None],
    ) -> None:
        self._pool, self._endpoint, self._connector = pool, endpoint, connector
        self._wishes, self._stretch = wishes, stretch
        self._on_scrape, self._on_presence = on_scrape, on_presence
        self._clock = clock
        self.answers = False
        self._reported = (False, False)
        self._has_sleep_route = False
        self._probe_due, self._scrape_due = asyncio.Event(), asyncio.Event()
        self._next_probe = asyncio.Event()  # set at the end of a probe that has yet to begin
        self.probed, self.scraped = asyncio.Event(), asyncio.Event()  # set once each was first tried
        self._models_due = self._scraped_at = 0.0
        self._expiry: asyncio.TimerHandle | None = None
        self._warnings: dict[str, str] = {}

    @property
    def is_up(self) -> bool:
        holds = self._endpoint.holds
        return self.answers and _GAUGE not in holds and _ROUTE not in holds

    def cut_pauses(self) -> None:
        self._probe_due.set()
        if _GAUGE in self._endpoint.holds:
            self._scrape_due.set()

    async def probe_now(self) -> None:
        self._probe_due.set()
        self._scrape_due.set()
        await self._next_probe.wait()

    async def probe_forever(self) -> None:
        while True:
            ended, self._next_probe = self._next_probe, asyncio.Event()
            self._probe_due.clear()
            await self.probe()
            self._report_presence()
            self.probed.set()
            ended.set()
            await self._pause(self._pool.config.monitor.health, self._wishes.hurried, self._probe_due)

    async def scrape_forever(self) -> None:
        while True:
            self._scrape_due.clear()
            interval = await self.scrape()
            self._report_presence()
            self.scraped.set()
            hurried = self._wishes.hurried and _GAUGE in self._endpoint.holds
            await self._pause(interval, hurried, self._scrape_due)

    async def _pause(self, interval: float, hurried: bool, due: asyncio.Event) -> None:
        interval = min(interval, _HURRIED_INTERVAL) if hurried else interval
        with suppress(TimeoutError):
            # The jitter keeps a fleet's polls from arriving together.
            async with asyncio.timeout(interval * self._stretch() * random.uniform(0.9, 1.1)):
                await due.wait()

    def _report_presence(self) -> None:
        if self._reported != (self.answers, self.is_up):
            self._reported = (self.answers, self.is_up)
            self._on_presence()

    async def _fetch(self, target: str) -> Page:
        """Repeats a request that failed while the proxy was paused, as that says nothing of the endpoint.

        The repeats end once the endpoint has had its whole time-out while the proxy ran. So a proxy that
        is paused again and again still notices an endpoint that hangs.
        """
        timeout = self._pool.config.monitor.timeout
        deadline = self._clock.now() + timeout
        while True:
            paused_before = self._clock.paused_for()
            page = await fetch(self._connector, self._endpoint.spec, target, timeout)
            was_paused = self._clock.paused_for() > paused_before
            if not (page.failure and was_paused) or self._clock.now() >= deadline:
                return page

    async def _get(self, target: str) -> Page:
        page = await self._fetch(target)
        if page.status in _DENIED:
            fix = (
                "check the pool's api_key"
                if self._connector.authorization
                else "set api_key or --backend-key"
            )
            self._warn(f"auth {target}", f"authentication failed on {target} ({page}); {fix}")
        elif page.status:
            self._warn(f"auth {target}", "")
        return page

    def _warn(self, topic: str, message: str) -> None:
        """Logs a trouble when it begins or changes, not at every poll. An empty message ends it."""
        if message and self._warnings.get(topic) != message:
            log.warning("Endpoint %s of pool %s: %s", self._endpoint.name, self._pool.name, message)
        self._warnings[topic] = message

    async def probe(self) -> None:
        endpoint, health = self._endpoint, self._endpoint.health
        target, page = "/health", await self._get("/health")
        if _passes(page) and self._wishes.ask_is_sleeping:
            target, page = "/is_sleeping", await self._ask_is_sleeping()
        elif self._has_sleep_route and not self._wishes.ask_is_sleeping:
            self._note_sleep(None)
        if page.failure is Failure.EXHAUSTED:
            return
        health.note_listener(page.failure is not Failure.REFUSED, monotonic())
        if _passes(page):
            model_awaited = self._wishes.hurried and endpoint.state is State.READY
            # One that comes back may have come back with other models.
            if monotonic() >= self._models_due or health.state is State.STARTING or model_awaited:
                await self._list_models()
            health.probe_passed(monotonic())
            self._warn("health", "")
        else:
            self._models_due = 0.0
            health.probe_failed(f"{target}: {page}", monotonic())
            if page.failure is Failure.REFUSED:
                endpoint.prefixes.clear()  # the process is gone, and its cache with it
            if health.state is State.STARTING and not endpoint.holds and not self._wishes.expect_down:
                self._warn("health", f"not ready yet ({target}: {page})")
        self.answers = _passes(page)
        self._pool.refresh(endpoint)

    async def _ask_is_sleeping(self) -> Page:
        """A sleeping engine passes `/health`, and a request can crash it."""
        page = await self._get("/is_sleeping")
        if _passes(page):
            asleep = _parse_is_sleeping(page)
            unreadable = f"cannot read /is_sleeping ({page}); start vLLM with VLLM_SERVER_DEV_MODE=1"
            self._warn("sleep", unreadable if asleep is None else "")
            self._note_sleep(asleep)
        return page

    def _note_sleep(self, asleep: bool | None) -> None:
        self._has_sleep_route = asleep is not None
        self._pool.hold(self._endpoint, _ROUTE, State.ASLEEP if asleep else None)
        if self._has_sleep_route:
            self._pool.hold(self._endpoint, _GAUGE, None)  # it lags behind the route

    async def _list_models(self) -> None:
        endpoint = self._endpoint
        page = await self._get("/v1/models")
        models = parse_model_list(page.body) if page.status == 200 else None
        self._models_due = monotonic() + self._pool.config.monitor.models * self._stretch()
        if models is None and endpoint.models:
            self._warn("models", f"cannot read /v1/models ({page}); keeping its last list")
            return
        unreadable = f"cannot read /v1/models ({page}); taking it to serve any model"
        self._warn("models", unreadable if models is None else "")
        if models != endpoint.models:
            endpoint.models = models
            self._pool.models_changed()

    async def scrape(self) -> float:
        """Gives the time until the next one."""
        endpoint, interval = self._endpoint, self._pool.config.monitor.metrics
        page = await self._get("/metrics")
        metrics = parse_engine_metrics(page.body) if page.status == 200 else None
        if metrics is None:
            if endpoint.state is State.READY:
                endpoint.scrape_errors += 1
                cause = "no request gauges" if page.status == 200 else page
                self._warn("metrics", f"cannot read /metrics ({cause}); routing by our own counts")
            absent = page.status == 200 or page.status in _DENIED + _NO_SUCH_PAGE
            return max(interval, _MISSING_PAGE_INTERVAL) if absent else interval
        if metrics.engine == "llamacpp":
            interval = max(interval, _LLAMACPP_INTERVAL)
        no_kv_gauge = metrics.kv_use is None and metrics.engine != "llamacpp"
        self._warn("metrics", "/metrics has no gauge of KV cache use" if no_kv_gauge else "")
        self._record(metrics, interval)
        return interval

    def _record(self, metrics: EngineMetrics, interval: float) -> None:
        endpoint, now = self._endpoint, monotonic()
        if metrics.work is not None and endpoint.metrics:
            self._count_stall(now)
        self._scraped_at = self._clock.now()
        endpoint.record_scrape(metrics, now)
        if self._is_stalled():
            endpoint.health.eject(f"no progress for {endpoint.health.stalled_for:.0f} s", now)
        asleep = metrics.asleep and not self._has_sleep_route
        self._pool.hold(endpoint, _GAUGE, State.ASLEEP if asleep else None)
        self.stop()
        fresh_for = max(interval, 0.5) * self._stretch() * _FRESH_INTERVALS
        self._expire_at(self._scraped_at + fresh_for)
        self._on_scrape(endpoint)

    def _count_stall(self, now: float) -> None:
        """Adds up over requests, so that clients who give up early do not hide a frozen engine."""
        health = self._endpoint.health
        # Requests from before a trial may be stuck for good, although the engine has recovered.
        if any(
            health.tried_since <= p.queued_at < now - _LONG_ENOUGH_TO_STALL for p in self._endpoint.leases
        ):
            health.stalled_for += self._clock.now() - self._scraped_at

    def _is_stalled(self) -> bool:
        endpoint = self._endpoint
        if not endpoint.leases or endpoint.health.stalled_for <= endpoint.health.rules.stall:
            return False
        per_token = max(endpoint.prefill.pace.seconds_per_token * _PREFILL_SLACK, _SLOWEST_PREFILL)
        longest_prefill = max(endpoint.leases.values()) * per_token
        return endpoint.health.stalled_for > endpoint.health.rules.stall + longest_prefill

    def _expire_at(self, deadline: float) -> None:
        """Forgets the gauges at `deadline` on the running clock, unless a newer scrape cancels this.

        If a pause made them expire, a sleeping engine would get requests until the next scrape.
        """
        if (remaining := deadline - self._clock.now()) > 0:
            self._expiry = asyncio.get_running_loop().call_later(remaining, self._expire_at, deadline)
        else:
            self._endpoint.forget_metrics()
            self._pool.hold(self._endpoint, _GAUGE, None)

    def stop(self) -> None:
        if self._expiry:
            self._expiry.cancel()


def _passes(page: Page) -> bool:
    return 200 <= page.status < 300 or page.status in _DENIED + _NO_SUCH_PAGE


def _parse_is_sleeping(page: Page) -> bool | None:
    with suppress(orjson.JSONDecodeError, LookupError, TypeError):
        if isinstance(asleep := orjson.loads(page.body)["is_sleeping"], bool):
            return asleep
    return None
