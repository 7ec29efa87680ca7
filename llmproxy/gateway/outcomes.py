"""What the end of an attempt means for the endpoint's health, and for the client."""

from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.upstream.failure import Failure

_BUSY_FOR = 1.0
_NOT_ITS_FAULT = (Failure.CLIENT_LEFT, Failure.EXHAUSTED, Failure.STALE)


def judge(
    lease: Lease, status: int, failure: Failure | None, detail: str, heard_at: float, now: float
) -> None:
    """`heard_at` is when the endpoint last sent anything for this request."""
    pool, endpoint, health = lease.pool, lease.endpoint, lease.endpoint.health
    if failure is Failure.BUSY or status == 429:
        health.busy_until = pool.busy_until = now + _BUSY_FOR
    elif failure is None:
        if status < 400:
            health.succeeded(now)
    elif failure in (Failure.REFUSED, Failure.UNREACHABLE):
        health.eject(detail, now)
        if failure is Failure.REFUSED:
            endpoint.prefixes.clear()
    elif failure is Failure.TIMEOUT and health.progress_at > heard_at:
        pass  # the engine worked for others meanwhile: a long queue, not a fault
    elif failure is Failure.SERVER_ERROR:
        health.erred(detail, now)
    elif failure not in _NOT_ITS_FAULT:
        health.failed(detail, now)
    if health.returning or pool.returning or health.state is not endpoint.state:
        pool.refresh(endpoint)


def explain(failure: Failure, detail: str) -> Refused:
    if failure is Failure.TIMEOUT:
        return Refused(504, "upstream_timeout", f"The back end was silent for too long: {detail}.")
    if failure is Failure.EXHAUSTED:
        return Refused(
            503, "out_of_descriptors", "The proxy cannot open another connection now.", retry_after=1
        )
    return Refused(502, f"upstream_{failure}", f"The back end failed: {detail}.", retry_after=1)
