"""What the end of an attempt means for the endpoint's health, and for the client."""

from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.upstream.failure import Failure

_BUSY_FOR, _OVERDUE_FOR = 1.0, 5.0
_NOT_ITS_FAULT = (Failure.EXHAUSTED, Failure.STALE)
# From an endpoint with another key or model, these come so quickly that it would draw all the traffic.
_REJECTIONS = (401, 403, 404)
_LONG_SILENCE = 1.0


def judge(
    lease: Lease, status: int, failure: Failure | None, detail: str, heard_at: float, now: float
) -> None:
    """`heard_at` is when the endpoint last sent anything for this request."""
    pool, endpoint, health = lease.pool, lease.endpoint, lease.endpoint.health
    if failure is None and status < 400:
        health.succeeded(now)
    elif failure is Failure.BUSY or status == 429:
        _pass_over(lease, now + _BUSY_FOR)
    elif failure is None:
        health.rejections = health.rejections + 1 if status in _REJECTIONS else 0
        if health.rejections >= health.rules.failures:
            _pass_over(lease, now + _BUSY_FOR)
    elif failure not in _NOT_ITS_FAULT and not lease.predates_trial:
        _blame(lease, failure, detail, heard_at, now)
    if health.returning or pool.returning or health.state is not endpoint.state:
        pool.refresh(endpoint)


def _blame(lease: Lease, failure: Failure, detail: str, heard_at: float, now: float) -> None:
    endpoint, health = lease.endpoint, lease.endpoint.health
    if failure is Failure.CLIENT_LEFT:
        counts_its_work = endpoint.metrics and endpoint.metrics.work is not None
        if heard_at and now - heard_at > _LONG_SILENCE and not counts_its_work:
            health.abandoned(heard_at, now)
    elif failure in (Failure.REFUSED, Failure.UNREACHABLE):
        health.eject(detail, now)
        if failure is Failure.REFUSED:
            endpoint.prefixes.clear()
    elif failure is Failure.TIMEOUT and health.progress_at > heard_at:
        _pass_over(lease, now + _OVERDUE_FOR)  # it worked for others meanwhile: a long queue, not a fault
    elif failure is Failure.SERVER_ERROR:
        health.erred(detail, now)
    else:
        health.failed(detail, now)


def _pass_over(lease: Lease, until: float) -> None:
    """Ejects nothing: the endpoint still gets the requests that no other can take."""
    lease.endpoint.health.busy_until = until
    lease.pool.busy_until = max(lease.pool.busy_until, until)


def explain(failure: Failure, detail: str) -> Refused:
    if failure is Failure.TIMEOUT:
        return Refused(504, "upstream_timeout", f"The back end was silent for too long: {detail}.")
    if failure is Failure.EXHAUSTED:
        return Refused(
            503, "out_of_descriptors", "The proxy cannot open another connection now.", retry_after=1
        )
    return Refused(502, f"upstream_{failure}", f"The back end failed: {detail}.", retry_after=1)
