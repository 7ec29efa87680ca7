"""Polls each of a pool's endpoints once, and reports the problems that a running gateway would show."""

import asyncio
from time import monotonic

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.fleet.access import DENIED, WRONG_PATH, Suspicion
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import ACCESS, is_misconfigured, problems_of, report
from llmproxy.fleet.roles import ROLE_LABEL, decodes, prefills
from llmproxy.monitor import advice
from llmproxy.monitor.diagnosis import Diagnosis, passes
from llmproxy.monitor.differences import compare
from llmproxy.monitor.poller import HEALTH, METRICS, MODELS
from llmproxy.monitor.watcher import IS_SLEEPING, parse_is_sleeping
from llmproxy.protocol.engine_metrics import parse_engine_metrics
from llmproxy.protocol.errors import quoted
from llmproxy.protocol.model_list import parse_model_list
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import Page, fetch

_INFERENCE = "/v1/chat/completions"
_MODELS_SHOWN = 3


async def check_endpoints(
    pool: Pool, connector: Connector, *, may_be_down: bool, uses_sleep_mode: bool
) -> list[Finding]:
    """All are asked at once, so a fleet that hangs takes no longer than one server."""
    visits = [_Visit(pool, endpoint, connector) for endpoint in pool.endpoints]
    await asyncio.gather(*(visit.run(uses_sleep_mode) for visit in visits))
    await asyncio.gather(*(visit.conclude() for visit in visits))
    compare(pool)
    is_any_up = any(endpoint.health.state is State.READY for endpoint in pool.endpoints)
    findings = []
    for visit in visits:
        level, text = visit.verdict()
        if may_be_down and visit.seems_stopped:
            if is_any_up:
                level = Level.WARNING  # The pool may be half way up or down.
            else:
                level, text = Level.OK, "It is not running, as is right while the pool is scaled to zero."
        findings.append(Finding(level, f"pool {pool.name}, endpoint {visit.endpoint.name}", text))
    return findings


def check_roles(pool: Pool) -> list[Finding]:
    if not (pool.config.split and pool.endpoints):
        return []
    subject = f"pool {pool.name}, split"
    if not any(map(decodes, pool.endpoints)):
        text = f"No endpoint decodes, so nothing is served. Give one the label {ROLE_LABEL}=decode."
        return [Finding(Level.FAULT, subject, text)]
    if not any(map(prefills, pool.endpoints)):
        text = f"No endpoint prefills, so nothing is split. Give one the label {ROLE_LABEL}=prefill."
        return [Finding(Level.WARNING, subject, text)]
    return [Finding(Level.OK, subject, "It has endpoints for prefill and for decode.")]


class _Visit:
    def __init__(self, pool: Pool, endpoint: Endpoint, connector: Connector) -> None:
        self.endpoint = endpoint
        self.seems_stopped = False
        self._pool = pool
        self._connector = connector
        self._diagnosis = Diagnosis(pool, endpoint)
        self._has_key = bool(connector.authorization)
        self._is_asleep = False
        self._cannot_sleep = False

    async def run(self, uses_sleep_mode: bool) -> None:
        health = await self._fetch(HEALTH)
        if not passes(health):
            self.seems_stopped = advice.seems_stopped(health)
            self._diagnosis.probe_failed(HEALTH, health, is_expected=False)
            return
        self.endpoint.health.probe_passed(monotonic())
        self._diagnosis.probe_passed(health, has_key=self._has_key)
        await asyncio.gather(self._list_models(), self._scrape())
        if uses_sleep_mode:
            await self._check_sleep()
        self._diagnosis.review()

    async def conclude(self) -> None:
        """The cure for a refused key depends on what the others have answered."""
        self._diagnosis.review()
        if (
            self.endpoint.health.access.suspicion in (Suspicion.SLIGHT, Suspicion.STRONG)
            and not self._is_asleep
        ):
            await self._settle_doubt()

    def verdict(self) -> tuple[Level, str]:
        endpoint = self.endpoint
        problems = " ".join(problems_of(endpoint))
        if endpoint.health.state is not State.READY or is_misconfigured(endpoint) or self._cannot_sleep:
            return Level.FAULT, problems
        if not (decodes(endpoint) or prefills(endpoint)):
            return Level.FAULT, problems
        if problems:
            return Level.WARNING, problems
        names = list(endpoint.models or ())
        more = f" and {len(names) - _MODELS_SHOWN} more" if len(names) > _MODELS_SHOWN else ""
        models = ", ".join(map(quoted, names[:_MODELS_SHOWN])) + more
        return Level.OK, f"It is {'asleep' if self._is_asleep else 'up'}, and serves {models or 'any model'}."

    async def _list_models(self) -> None:
        page = await self._fetch(MODELS)
        models = parse_model_list(page.body, self._pool.models) if page.status == 200 else None
        self.endpoint.models = models
        self._diagnosis.listed(page, is_readable=models is not None)

    async def _scrape(self) -> None:
        page = await self._fetch(METRICS)
        metrics = parse_engine_metrics(page.body) if page.status == 200 else None
        if metrics:
            self._pool.record_scrape(self.endpoint, metrics, monotonic())
            self._is_asleep = metrics.asleep
        self._diagnosis.scraped(page, metrics)

    async def _check_sleep(self) -> None:
        page = await self._fetch(IS_SLEEPING)
        asleep = parse_is_sleeping(page)
        self._is_asleep |= bool(asleep)
        self._cannot_sleep = asleep is None
        self._diagnosis.sleep_checked(page if asleep is None else None)

    async def _settle_doubt(self) -> None:
        """A request with no body gets as far as the key and the route, and no engine computes for it."""
        page = await self._fetch(_INFERENCE, "POST")
        if page.status in DENIED + WRONG_PATH:
            if not is_misconfigured(self.endpoint):
                sentence = advice.turned_away(
                    self.endpoint.spec,
                    _INFERENCE,
                    page,
                    has_key=self._has_key,
                    works_elsewhere=self._diagnosis.key_works_elsewhere,
                )
                report(self._pool, self.endpoint, ACCESS, sentence)
        elif page.status:
            self.endpoint.health.access.served(monotonic())
            self._diagnosis.review()

    async def _fetch(self, target: str, method: str = "GET") -> Page:
        connector = self._connector
        return await fetch(connector, self.endpoint.spec, target, connector.connect_timeout, method)
