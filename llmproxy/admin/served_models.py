"""Finds the models that have no server, or would have none after a drain."""

from collections.abc import Collection, Iterable

from llmproxy.admin.fleet import OPERATOR
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import is_misconfigured
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.errors import Refused, quoted

_NAMES_SHOWN = 3


def unserved_models(pool: Pool, serving_urls: Collection[str], configured: Iterable[str]) -> list[str]:
    """Gives those of the pool's listed and `configured` models which none of these servers has."""
    serving = [each for each in pool.endpoints if each.url in serving_urls and decodes(each)]
    wanted = set(configured)
    for endpoint in pool.endpoints:
        if endpoint.url not in serving_urls:
            wanted.update(endpoint.models or ())
    return _lacking(wanted, serving)


def refuse_if_last(pool: Pool, endpoint: Endpoint) -> None:
    """Raises if draining the endpoint would leave one of its models with no server."""
    able = [each for each in pool.endpoints if _is_able(pool, each)]
    if endpoint not in able:
        return
    able.remove(endpoint)
    if (lost := _lacking(endpoint.models or (), able)) or not able:
        what = f" {in_words(lost)}" if lost else ""
        message = f"No other endpoint of {pool.name} can serve{what}, so those requests will fail."
        raise Refused(409, "last_endpoint", message)


def in_words(models: list[str]) -> str:
    more = f" and {len(models) - _NAMES_SHOWN} more" if len(models) > _NAMES_SHOWN else ""
    return f"the model{'s' if len(models) > 1 else ''} {', '.join(map(quoted, models[:_NAMES_SHOWN]))}{more}"


def _is_able(pool: Pool, endpoint: Endpoint) -> bool:
    """The servers of a pool that sleeps will serve when it wakes, unless they are drained."""
    is_up = endpoint.state is State.READY or (pool.is_dormant and OPERATOR not in endpoint.overrides)
    return is_up and decodes(endpoint) and not is_misconfigured(endpoint)


def _lacking(models: Iterable[str], endpoints: Iterable[Endpoint]) -> list[str]:
    left = sorted(models)
    for endpoint in endpoints:
        if not left:
            break
        left = [name for name in left if not endpoint.serves(name)]
    return left
