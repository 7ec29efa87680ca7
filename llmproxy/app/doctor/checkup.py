"""Runs all checks at once. Each has a time limit, so the whole has one too."""

import asyncio
from collections.abc import Mapping
from itertools import chain

from llmproxy.app.doctor.discovery import check_discovery
from llmproxy.app.doctor.endpoints import check_endpoints, check_roles
from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.app.doctor.kv_events import check_kv_events
from llmproxy.app.doctor.models import check_models
from llmproxy.app.doctor.resuming import check_resuming
from llmproxy.app.plan import Plan, PoolPlan
from llmproxy.cluster.store import Store
from llmproxy.config import schema
from llmproxy.config.store_url import CLUSTER_MODE, parse_store_url
from llmproxy.errors import CommandError
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.registry import type_name
from llmproxy.scale_from_zero.lifecycle import check_activator, find_activator, scales_from_zero
from llmproxy.storage import files
from llmproxy.storage.location import data_folder
from llmproxy.upstream.connector import Connector

_MAX_PAGE_TIMEOUT = 10.0
_ACTIVATOR_TIMEOUT = 10.0
_SLEEP_MODE = "vllm-sleep"
# What an activator has shown by passing its check.
_ACTIVATOR_PASSED = {
    "command": "Its programs exist and may be run. They were not run.",
    "webhook": "Its hosts take connections. Nothing was sent, so its paths and headers are untested.",
    "kubernetes": "It may read and change the workload's scale. That was a dry run.",
}


class _NoAttributes:
    def extract(self, spec: EndpointSpec) -> Mapping[str, str]:
        return {}


async def examine(plan: Plan) -> list[Finding]:
    pools = {name: Pool(name, pool.config) for name, pool in plan.pools.items()}
    checks = [
        _check_pool(pools[name], pool, plan.config.resume_of(pool.config))
        for name, pool in plan.pools.items()
    ]
    findings = await asyncio.gather(*checks, _check_store(plan.config.state), _check_folder(plan.config))
    listed = {name: pool for name, pool in pools.items() if _has_listed_all(pool)}
    return [*chain.from_iterable(findings), *check_models(plan.config, listed)]


def _has_listed_all(pool: Pool) -> bool:
    return bool(pool.endpoints) and all(endpoint.models for endpoint in pool.endpoints)


async def _check_pool(pool: Pool, plan: PoolPlan, resume: schema.Resume) -> list[Finding]:
    name = pool.name
    plugins = plan.pre_schedule.plugins
    may_be_down = scales_from_zero(plugins)
    findings, specs = await check_discovery(name, plan, may_be_down=may_be_down)
    if plan.config.external:
        text = "It is someone else's service, which only requests may reach, so it was not contacted."
        return [*findings, Finding(Level.OK, f"pool {name}", text)]
    pool.set_members(specs, _NoAttributes())
    connector = Connector()
    connector.configure(plan.api_key, plan.authorities, min(plan.config.monitor.timeout, _MAX_PAGE_TIMEOUT))
    activator = find_activator(plugins)
    uses_sleep_mode = activator is not None and type_name(activator) == _SLEEP_MODE
    try:
        # An engine that sleeps still answers, and nothing would start one that has stopped.
        endpoints = check_endpoints(
            pool, connector, may_be_down=may_be_down and not uses_sleep_mode, uses_sleep_mode=uses_sleep_mode
        )
        of_endpoints, of_activator = await asyncio.gather(
            endpoints, _check_activator(activator, pool, connector)
        )
        of_events = await check_kv_events(pool, connector)
        # A pool that scales from zero may be going to sleep, so it is given no work.
        of_resuming = [] if may_be_down else await check_resuming(pool, resume, connector)
    finally:
        connector.close()
    return [*findings, *of_endpoints, *check_roles(pool), *of_events, *of_resuming, *of_activator]


async def _check_activator(activator: object | None, pool: Pool, connector: Connector) -> list[Finding]:
    if activator is None:
        return []
    kind = type_name(activator)
    subject = f"pool {pool.name}, activator ({kind})"
    if kind == _SLEEP_MODE:
        return []  # It acts through the endpoints, whose own lines say whether it can.
    if not hasattr(activator, "check"):
        return [Finding(Level.WARNING, subject, "It has no `check` method, so only a request can test it.")]
    try:
        async with asyncio.timeout(_ACTIVATOR_TIMEOUT):
            cause = await check_activator(activator, pool, connector)
    except TimeoutError:
        cause = f"it gave no answer in {_ACTIVATOR_TIMEOUT:g} s; check that it can be reached from here"
    if cause:
        return [Finding(Level.FAULT, subject, f"It cannot work: {cause.rstrip('.')}.")]
    return [Finding(Level.OK, subject, _ACTIVATOR_PASSED.get(kind, "It passed its check."))]


async def _check_folder(config: schema.Config) -> list[Finding]:
    if (folder := data_folder(config)) is None:
        return []
    if problem := await asyncio.to_thread(files.examine, folder):
        return [Finding(Level.FAULT, "data folder", problem)]
    return [Finding(Level.OK, "data folder", f"{folder} can be written.")]


async def _check_store(config: schema.State) -> list[Finding]:
    """The store's own health check writes one key, which expires, so it also shows that we may write."""
    if config.url is None:
        return []
    subject = f"store {parse_store_url(config.url.get_secret_value())}"
    try:
        store = Store(config)
    except CommandError as error:
        return [Finding(Level.FAULT, subject, f"It cannot be used: {error}.")]
    await store.start()
    is_up, cause = store.up, store.cause
    await store.close()
    if is_up:
        return [Finding(Level.OK, subject, "It answers, takes writes and runs scripts.")]
    if cause == CLUSTER_MODE:  # That has its cure in it.
        return [Finding(Level.FAULT, subject, f"It cannot be used: {cause}.")]
    cure = "Check the address and the password in state.url, and that the store takes writes and runs scripts"
    return [Finding(Level.FAULT, subject, f"It cannot be used: {cause.rstrip('.')}. {cure}.")]
