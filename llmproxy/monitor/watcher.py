"""Probes one endpoint's health and models, and scrapes its metrics.

Probes and scrapes run in separate loops, so that a hung metrics page cannot look like ill health.
"""

import asyncio
import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import orjson

from llmproxy.clock import RunningClock
from llmproxy.fleet.access import DENIED
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import report
from llmproxy.monitor.advice import NO_SUCH_PAGE
from llmproxy.monitor.diagnosis import Diagnosis, passes
from llmproxy.monitor.engine_check import EngineCheck
from llmproxy.monitor.poller import HEALTH, METRICS, MODELS, Poller
from llmproxy.protocol.engine_metrics import EngineMetrics, parse_engine_metrics
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.model_list import parse_model_list
from llmproxy.protocol.version import parse_version
from llmproxy.upstream.fetch import Page
from llmproxy.waiting import move_on_after

IS_SLEEPING = "/is_sleeping"
# An engine says that it sleeps through a gauge or through `/is_sleeping`. Each has its own hold.
_SLEEP_GAUGE_OVERRIDE = "engine"
_SLEEP_ROUTE_OVERRIDE = "is_sleeping"

_FAST_INTERVAL = 0.05
_MISSING_PAGE_INTERVAL = 5.0
# llama.cpp notices an abandoned request only after a second in which nobody asked it anything.
_LLAMACPP_INTERVAL = 1.5
# Gauges are forgotten after this many intervals without a scrape. A shorter interval counts as the minimum.
_EXPIRY_INTERVALS = 4
_MIN_EXPIRY_INTERVAL = 0.5

# A long prefill is no stall. It may take this many times its usual time, or this many seconds a token.
_PREFILL_SLACK = 10
_SLOWEST_PREFILL = 0.002
# A request that is younger than this may not show in the engine's counters yet.
_MIN_STALLED_AGE = 1.0
# An engine that has had requests and shown no progress for this long, and for three scrapes, is asked why.
_DOUBTFUL_SILENCE = 2.0


@dataclass
class ProbeOptions:
    """How all of a pool's endpoints are polled at present."""

    fast: bool = False  # Requests are waiting for an endpoint to come or go.
    check_sleep: bool = False  # Each probe also asks `/is_sleeping`.
    expect_down: bool = False  # The endpoints may be stopped on purpose, so that is not worth a warning.


class Watcher:
    def __init__(
        self,
        pool: Pool,
        endpoint: Endpoint,
        poller: Poller,
        clock: RunningClock,
        options: ProbeOptions,
        *,
        interval_factor: Callable[[], float],
        on_scrape: Callable[[Endpoint], None],
        on_liveness_change: Callable[[], None],
    ) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._poller = poller
        self._clock = clock
        self._options = options
        self._interval_factor = interval_factor
        self._on_scrape = on_scrape
        self._on_liveness_change = on_liveness_change
        self._diagnosis = Diagnosis(pool, endpoint)
        self.engine_check = EngineCheck(pool, endpoint, poller)
        self._doubted_at = -math.inf

        self.passed_probe = False
        self.first_probe_done = asyncio.Event()
        self._probe_due = poller.due[HEALTH]
        self._next_probe_done = asyncio.Event()  # It belongs to a probe that has not begun yet.
        self._models_due_at = 0.0
        self._models_page_hash: int | None = None  # It is None unless the last page could be read.
        self._has_sleep_route = False
        self._reported_liveness = (False, False)

        self.first_scrape_done = asyncio.Event()
        self._scrape_due = poller.due[METRICS]
        self._scraped_at = 0.0  # on the running clock
        self._expiry: asyncio.TimerHandle | None = None
        self._version_read_at_restart: int | None = None

    @property
    def is_up(self) -> bool:
        overrides = self._endpoint.overrides
        return (
            self.passed_probe
            and _SLEEP_GAUGE_OVERRIDE not in overrides
            and _SLEEP_ROUTE_OVERRIDE not in overrides
        )

    def skip_wait(self) -> None:
        """Starts the next probe now, and the next scrape too if only a scrape can show the engine wake."""
        self._probe_due.set()
        if _SLEEP_GAUGE_OVERRIDE in self._endpoint.overrides:
            self._scrape_due.set()

    async def poll_now(self) -> None:
        """Starts a probe and a scrape, and waits for the probe. One that was under way does not count."""
        self._poller.offers.clear()
        self._probe_due.set()
        self._scrape_due.set()
        await self._next_probe_done.wait()

    def probe_soon(self) -> asyncio.Event:
        """Starts a probe, and gives the event that ends it. One that is under way does not count."""
        self._poller.offers.pop(HEALTH, None)
        self._probe_due.set()
        return self._next_probe_done

    def list_soon(self) -> asyncio.Event:
        """Like `probe_soon`, for a probe that reads the list of models."""
        self._poller.offers.pop(MODELS, None)
        self._models_due_at = 0.0
        return self.probe_soon()

    def doubt(self) -> None:
        """A server under overload fails many requests, and must not get a probe for each."""
        now = monotonic()
        if now - self._doubted_at > self._pool.config.monitor.health / 4:
            self._doubted_at = now
            self._endpoint.health.is_doubted = True
            self.probe_soon()
            self.engine_check.rounds.ask()

    async def probe_forever(self) -> None:
        while True:
            done = self._next_probe_done
            self._next_probe_done = asyncio.Event()
            self._probe_due.clear()
            await self._probe()
            self._report_liveness()
            self.first_probe_done.set()
            done.set()
            await self._wait(self._probe_due, self._pool.config.monitor.health, fast=self._options.fast)

    async def scrape_forever(self) -> None:
        while True:
            self._scrape_due.clear()
            interval = await self._scrape()
            self._report_liveness()
            self.first_scrape_done.set()
            fast = self._options.fast and _SLEEP_GAUGE_OVERRIDE in self._endpoint.overrides
            await self._wait(self._scrape_due, interval, fast=fast)

    def close(self) -> None:
        """The caller stops the loops."""
        self._cancel_expiry()
        self._poller.close()

    def forget_findings(self) -> None:
        """For an endpoint that stays in its pool, though nothing will be heard from it any more."""
        self._endpoint.forget_metrics()
        self._endpoint.health.halt = None
        self._pool.override(self._endpoint, _SLEEP_GAUGE_OVERRIDE, None)
        self._record_sleep(None)
        self._diagnosis.forget()

    def _cancel_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()

    async def _wait(self, due: asyncio.Event, interval: float, *, fast: bool) -> None:
        if fast:
            interval = min(interval, _FAST_INTERVAL)
        jitter = random.uniform(0.9, 1.1)  # It keeps a fleet's polls from arriving together.
        async with move_on_after(interval * self._interval_factor() * jitter):
            await due.wait()

    def _report_liveness(self) -> None:
        liveness = (self.passed_probe, self.is_up)
        if liveness != self._reported_liveness:
            self._reported_liveness = liveness
            self._on_liveness_change()

    async def _probe(self) -> None:
        endpoint = self._endpoint
        target = HEALTH
        page = await self._poller.get(target)
        if passes(page) and self._options.check_sleep:
            target = IS_SLEEPING
            page = await self._check_sleep()
        elif not self._options.check_sleep:  # A reload may have turned the check off.
            self._diagnosis.sleep_checked(None)
            if self._has_sleep_route:
                self._record_sleep(None)
        if page.failure is Failure.EXHAUSTED:
            return  # The proxy is out of file descriptors, which says nothing of the endpoint.
        endpoint.health.note_listener(page.failure is not Failure.REFUSED, monotonic())
        if passes(page):
            await self._probe_passed(page)
        else:
            self._probe_failed(target, page)
        self.passed_probe = passes(page)
        self._pool.refresh(endpoint)

    async def _probe_passed(self, page: Page) -> None:
        endpoint = self._endpoint
        # Requests that wait although this endpoint is ready are waiting for it to list their model.
        model_awaited = self._options.fast and endpoint.state is State.READY
        is_due = monotonic() >= self._models_due_at or MODELS in self._poller.offers
        if is_due or endpoint.health.state is State.STARTING or model_awaited:
            await self._list_models()
        endpoint.health.probe_passed(monotonic())
        self._diagnosis.probe_passed(page, has_key=self._poller.has_key)
        if endpoint.health.halt or self._is_silent():
            self.engine_check.rounds.ask()

    def _is_silent(self) -> bool:
        health = self._endpoint.health
        oldest = next((lease for lease in self._endpoint.leases if not lease.awaits_prefill), None)
        if oldest is None:
            return False
        limit = max(_DOUBTFUL_SILENCE, 3 * self._pool.config.monitor.metrics * self._interval_factor())
        return max(monotonic() - max(oldest.started_at, health.progress_at), health.stalled_for) > limit

    def _server_stopped(self) -> None:
        self._endpoint.health.halt = None
        self._endpoint.lost_adapters.server_stopped(self._endpoint.models, monotonic())
        self.engine_check.server_stopped()
        # That problem is about a flag, which the next process may have.
        report(self._pool, self._endpoint, "resume", None)

    def _probe_failed(self, target: str, page: Page) -> None:
        endpoint = self._endpoint
        self._models_due_at = 0.0  # The endpoint may come back with other models.
        self._poller.offers.pop(MODELS, None)
        endpoint.health.probe_failed(f"{target}: {page}", monotonic())
        if page.failure is Failure.REFUSED:
            endpoint.forget_cache()  # The process is gone, and its cache with it.
            self._server_stopped()
        self._diagnosis.probe_failed(target, page, is_expected=self._options.expect_down)

    async def _check_sleep(self) -> Page:
        """A sleeping engine passes `/health`, yet a request can crash it."""
        page = await self._poller.get(IS_SLEEPING)
        if passes(page):
            asleep = parse_is_sleeping(page)
            self._diagnosis.sleep_checked(page if asleep is None else None)
            self._record_sleep(asleep)
        return page

    def _record_sleep(self, asleep: bool | None) -> None:
        """Takes the answer of `/is_sleeping`, or None if there is none."""
        self._has_sleep_route = asleep is not None
        self._pool.override(self._endpoint, _SLEEP_ROUTE_OVERRIDE, State.ASLEEP if asleep else None)
        if self._has_sleep_route:
            # The gauge lags behind the route.
            self._pool.override(self._endpoint, _SLEEP_GAUGE_OVERRIDE, None)

    async def _list_models(self) -> None:
        endpoint = self._endpoint
        # This comes first, so that a listing which is asked for meanwhile stays due.
        self._models_due_at = monotonic() + self._pool.config.monitor.models * self._interval_factor()
        page = await self._poller.get(MODELS)
        if page.status == 200 and hash(page.body) == self._models_page_hash:
            endpoint.lost_adapters.forget(endpoint.models or ())
            return
        models = parse_model_list(page.body, self._pool.models) if page.status == 200 else None
        self._models_page_hash = None if models is None else hash(page.body)
        self._diagnosis.listed(page, is_readable=models is not None)
        if models is None and endpoint.models:
            return  # It keeps its last list.
        endpoint.lost_adapters.forget(models or ())
        if models != endpoint.models:
            endpoint.models = models
            self._pool.models_changed(endpoint)

    async def _scrape(self) -> float:
        """Gives the time until the next scrape."""
        interval = self._pool.config.monitor.metrics
        page = await self._poller.get(METRICS)
        metrics = parse_engine_metrics(page.body) if page.status == 200 else None
        self._diagnosis.scraped(page, metrics)
        if metrics is None:
            if self._endpoint.state is State.READY:
                self._endpoint.scrape_errors += 1
            has_no_page = page.status == 200 or page.status in DENIED + NO_SUCH_PAGE
            return max(interval, _MISSING_PAGE_INTERVAL) if has_no_page else interval
        if metrics.engine == "llamacpp":
            interval = max(interval, _LLAMACPP_INTERVAL)
        self._record_metrics(metrics, interval)
        await self._read_version()
        return interval

    async def _read_version(self) -> None:
        """The version tells which routes can be pinned to a rank. It changes only with a restart."""
        endpoint = self._endpoint
        if endpoint.ranks and self._version_read_at_restart != endpoint.restarts:
            page = await self._poller.get("/version")
            endpoint.vllm_version = parse_version(page.body)
            if not page.failure and page.status < 500:
                self._version_read_at_restart = endpoint.restarts

    def _record_metrics(self, metrics: EngineMetrics, interval: float) -> None:
        endpoint = self._endpoint
        now = monotonic()
        # The time since the last scrape is counted first. `record_scrape` resets the sum if it sees progress.
        if metrics.work is not None and endpoint.metrics:
            self._add_stalled_time(now)
        self._scraped_at = self._clock.now()
        restarts = endpoint.restarts
        self._pool.record_scrape(endpoint, metrics, now)
        if endpoint.restarts > restarts:
            self._server_stopped()
            self.list_soon()
        if self._is_stalled():
            endpoint.health.stalled(now)
        asleep = metrics.asleep and not self._has_sleep_route
        self._pool.override(endpoint, _SLEEP_GAUGE_OVERRIDE, State.ASLEEP if asleep else None)
        self._cancel_expiry()
        fresh_for = max(interval, _MIN_EXPIRY_INTERVAL) * self._interval_factor() * _EXPIRY_INTERVALS
        self._expire_at(self._scraped_at + fresh_for)
        self._on_scrape(endpoint)

    def _add_stalled_time(self, now: float) -> None:
        """The time adds up across requests, so that clients who give up early do not hide a frozen engine."""
        health = self._endpoint.health
        # Requests from before a trial do not count: they may be stuck for good in an engine that recovered.
        # Nor do those whose prompt another server is still computing.
        leases = (lease for lease in self._endpoint.leases if not lease.awaits_prefill)
        if any(health.tried_since <= lease.started_at < now - _MIN_STALLED_AGE for lease in leases):
            health.stalled_for += self._clock.now() - self._scraped_at

    def _is_stalled(self) -> bool:
        endpoint = self._endpoint
        if not endpoint.leases or endpoint.health.stalled_for <= endpoint.health.rules.stall:
            return False
        per_token = max(endpoint.prefill.pace.seconds_per_token * _PREFILL_SLACK, _SLOWEST_PREFILL)
        longest_prefill = max(lease.prompt_tokens for lease in endpoint.leases) * per_token
        return endpoint.health.stalled_for > endpoint.health.rules.stall + longest_prefill

    def _expire_at(self, deadline: float) -> None:
        """Forgets the gauges at `deadline` on the running clock, unless a newer scrape cancels this.

        If a pause made them expire, a sleeping engine would get requests until the next scrape.
        """
        if (remaining := deadline - self._clock.now()) > 0:
            self._expiry = asyncio.get_running_loop().call_later(remaining, self._expire_at, deadline)
        else:
            self._endpoint.forget_metrics()
            self._pool.override(self._endpoint, _SLEEP_GAUGE_OVERRIDE, None)


def parse_is_sleeping(page: Page) -> bool | None:
    with suppress(orjson.JSONDecodeError, LookupError, TypeError):
        if isinstance(asleep := orjson.loads(page.body)["is_sleeping"], bool):
            return asleep
    return None
