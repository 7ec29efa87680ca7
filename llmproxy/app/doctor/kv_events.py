"""Connects once to each source of KV events that a pool's servers list."""

import asyncio

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import is_misconfigured
from llmproxy.kv_events.advice import NO_EXTRA
from llmproxy.kv_events.follower import check_source, list_sources
from llmproxy.upstream.connector import Connector

_TIMEOUT = 10.0
_NO_ANSWER = (
    "It did not say where its KV events are. "
    "Let the gateway read /kv_event_sources, or set `kv_events: false` on the pool."
)


async def check_kv_events(pool: Pool, connector: Connector) -> list[Finding]:
    """Call this after the endpoints were scraped. Servers that publish nothing share one line."""
    if not pool.config.kv_events:
        return []
    servers = [each for each in pool.endpoints if _is_vllm(each) and not is_misconfigured(each)]
    verdicts = await asyncio.gather(*(_check_server(server, connector) for server in servers))
    findings = [
        Finding(verdict[0], f"pool {pool.name}, KV events of {server.name}", verdict[1])
        for server, verdict in zip(servers, verdicts, strict=True)
        if verdict
    ]
    if silent := len(servers) - len(findings):
        text = (
            f"{silent} of {len(servers)} vLLM servers publish none, so their caches are estimated. "
            "vLLM's --kv-events-config turns them on."
        )
        findings.append(Finding(Level.OK, f"pool {pool.name}, KV events", text))
    return findings


def _is_vllm(endpoint: Endpoint) -> bool:
    return endpoint.metrics is not None and endpoint.metrics.engine == "vllm"


async def _check_server(server: Endpoint, connector: Connector) -> tuple[Level, str] | None:
    """Gives None for a server that publishes no events."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            sources = await list_sources(server, connector)
            problems = await asyncio.gather(*(check_source(*each) for each in (sources or {}).items()))
    except TimeoutError:
        sources = None
    if sources is None:
        return Level.WARNING, _NO_ANSWER
    if problem := next(filter(None, problems), None):
        return Level.WARNING if problem == NO_EXTRA else Level.FAULT, problem
    return (Level.OK, "Its publisher takes the gateway's subscription.") if sources else None
