"""Sorts each error status into the request's fault or the target's, and keeps the operator's affairs private.

A target is a model in a pool. An error event in a stream counts as the status that it names.

| Cause | Statuses | From the model that was asked for | From a fallback |
|---|---|---|---|
| REQUEST | 400, 413, 422 and their kin | The request's | The target's: another may take more |
| KEY | 401, 403 | The fault of whoever owns the key | The target's |
| ACCOUNT | 402 | The target's | The target's |
| MISSING | 404, 405 | The target's | The target's |
| BUSY | 429, 503, 529 | The target's | The target's |
| BROKEN | Any other from 300 up | The target's | The target's |
"""

from enum import Enum, auto
from types import MappingProxyType

from llmproxy.config.schema import PoolConfig
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.replies.facts import EngineError


class Cause(Enum):
    REQUEST = auto()
    KEY = auto()
    ACCOUNT = auto()
    MISSING = auto()
    BUSY = auto()
    BROKEN = auto()


_CAUSES = MappingProxyType(
    {
        **dict.fromkeys((400, 406, 411, 413, 414, 415, 416, 422, 431), Cause.REQUEST),
        **dict.fromkeys((401, 403), Cause.KEY),
        402: Cause.ACCOUNT,
        **dict.fromkeys((404, 405), Cause.MISSING),
        **dict.fromkeys((429, 503, 529), Cause.BUSY),
    }
)


def cause_of(status: int, error: EngineError | None, config: PoolConfig) -> Cause | None:
    """None for a status that is no error."""
    if status < 300:
        return None
    cause = _CAUSES.get(status, Cause.BROKEN)
    if not (config.external and error):
        return cause
    # Providers also report an empty account with 429, and even with 400.
    is_of_account = error.status == 402 or (cause is Cause.REQUEST and error.mentions_account)
    return Cause.ACCOUNT if is_of_account else cause


def is_targets_fault(cause: Cause, config: PoolConfig, is_fallback: bool) -> bool:
    return is_fallback or cause is Cause.BROKEN or turns_all_away(cause, config)


def turns_all_away(cause: Cause, config: PoolConfig) -> bool:
    """Whether the target would have said the same to any request from any client."""
    if cause is Cause.KEY:
        return config.external or config.api_key is not None
    return cause in (Cause.ACCOUNT, Cause.MISSING, Cause.BUSY)


def replacement(status: int, cause: Cause, config: PoolConfig, is_fallback: bool) -> Refused | None:
    """The error that a client gets in place of the last target's own, if that is not for the client.

    A provider's words may name the operator's account or quote its key. And a fallback's 401 or 404 would
    tell the client that its own key or model is wrong.
    """
    is_misleading = is_fallback and cause in (Cause.KEY, Cause.ACCOUNT, Cause.MISSING)
    if cause is Cause.REQUEST or not (config.external or is_misleading):
        return None
    subject = "The service behind the model"
    if cause is Cause.KEY:
        return Refused(502, "upstream_unauthorized", f"{subject} refused the key, with status {status}.")
    if cause is Cause.BUSY:
        return Refused(429 if status == 429 else 503, "upstream_busy", f"{subject} is busy.", retry_after=1)
    # Here a 404 may be about a stored response or a route, which the client did choose.
    is_kept = status >= 500 or (cause is Cause.MISSING and not is_fallback)
    return Refused(status if is_kept else 502, "upstream_error", f"{subject} answered with status {status}.")
