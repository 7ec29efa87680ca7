"""Pools and endpoints as the operator sees them."""

from collections.abc import Iterable, Mapping
from typing import Any

from llmproxy.admin.history import History
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import is_misconfigured, problems_of
from llmproxy.fleet.roles import role_of
from llmproxy.protocol.errors import Refused, quoted

OPERATOR = "operator"
_MODELS_SHOWN = 20


def describe_pool(pool: Pool, queued: int) -> dict[str, Any]:
    scheduler = pool.config.scheduler
    return {
        "name": pool.name,
        "phase": str(pool.phase) or None,
        "scheduler": scheduler if isinstance(scheduler, str) else "custom",
        "models": pool.model_names()[:_MODELS_SHOWN],
        "model_count": len(pool.models),
        "ready": sum(endpoint.state is State.READY for endpoint in pool.endpoints),
        "in_flight": pool.in_flight,
        "queued": queued,
        "held": dict(pool.held),
    }


def describe_endpoint(pool: Pool, endpoint: Endpoint, history: History) -> dict[str, Any]:
    metrics = endpoint.metrics
    return {
        "pool": pool.name,
        "name": endpoint.name,
        "url": endpoint.url,
        "state": endpoint.state,
        "reason": _reason(endpoint) or None,
        "health": endpoint.health.state,
        "health_reason": endpoint.health.reason or None,
        "problems": problems_of(endpoint),
        "misconfigured": is_misconfigured(endpoint),
        "drained": OPERATOR in endpoint.overrides,
        "saturated": endpoint.saturated,
        "in_flight": endpoint.in_flight,
        "peer_in_flight": endpoint.peer_in_flight,
        "load": endpoint.load,
        "running": metrics and metrics.running,
        "waiting": metrics and metrics.waiting,
        "kv_use": metrics and metrics.kv_use,
        "cache_hit_rate": history.cache_hit_rate(endpoint),
        "cache_source": endpoint.cache_source,
        "ranks": [_describe_rank(rank) for rank in endpoint.ranks],
        "first_token_p50": history.first_token_p50(endpoint),
        "role": role_of(endpoint),
        "model": next((name for name, listed in (endpoint.models or {}).items() if not listed.parent), None),
        "requests": sum(endpoint.requests.values()),
        "attributes": {str(name): str(value) for name, value in endpoint.attributes.items()},
    }


def _describe_rank(rank: Endpoint) -> dict[str, Any]:
    metrics = rank.metrics
    return {
        "rank": rank.rank,
        "load": rank.load,
        "running": metrics and metrics.running,
        "waiting": metrics and metrics.waiting,
        "kv_use": metrics and metrics.kv_use,
        "cache_source": rank.cache_source,
    }


def _reason(endpoint: Endpoint) -> str:
    if endpoint.overrides:
        return f"held by {' and '.join(endpoint.overrides)}"
    if is_misconfigured(endpoint) and endpoint.state is State.READY:
        return "misconfigured"
    return "on trial" if endpoint.health.on_trial else endpoint.health.reason


def find_endpoint(pools: Mapping[str, Pool], name: str, pool_name: str) -> tuple[Pool, Endpoint]:
    """Finds the endpoint by its name, or else by its URL. An empty `pool_name` searches every pool."""
    searched = [pool for pool in pools.values() if pool_name in ("", pool.name)]
    found = [(pool, pool.by_name[name]) for pool in searched if name in pool.by_name]
    if not found:
        url = name.rstrip("/")
        found = [(pool, endpoint) for pool in searched for endpoint in pool.endpoints if endpoint.url == url]
    if not found:
        where = f" in the pool {quoted(pool_name)}" if pool_name else ""
        raise Refused(404, "endpoint_not_found", f"There is no endpoint {quoted(name)}{where}.")
    if len(found) > 1:
        matches = ", ".join(f"{endpoint.name} in the pool {pool.name}" for pool, endpoint in found)
        raise Refused(409, "ambiguous_endpoint", f"{quoted(name)} could be: {matches}. Name the pool too.")
    return found[0]


def members(pools: Iterable[Pool]) -> list[tuple[Pool, Endpoint]]:
    """Lists every endpoint. One that has left discovery is listed until its last request ends."""
    return [(pool, endpoint) for pool in pools for endpoint in (*pool.endpoints, *pool.leaving)]
