"""What an attempt's outcome says of its endpoint. Requests affect health nowhere else.

A 500 alone does not tell a sick server from a poisonous request. It is held against the endpoint only
once another has served the same request, or when a probe or the server itself says that its engine is down.
Likewise, a 401 or a 404 is the client's own until another endpoint has served the same request.
"""

from llmproxy.config.schema import PoolConfig
from llmproxy.contract import Outcome, Progress
from llmproxy.dispatch.faults import Cause, cause_of, replacement
from llmproxy.fleet.access import DENIED, Suspicion
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.problems import REFUSALS, report, tracking_access
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure

_BUSY_FOR = 1.0
_OVERDUE_FOR = 5.0
_LONG_SILENCE = 1.0
_NOT_ITS_FAULT = (Failure.EXHAUSTED, Failure.STALE, Failure.OVERDUE, Failure.REJECTED)
# From an endpoint with another key or model, these come so quickly that it would draw all the traffic.
_REJECTIONS = (401, 403, 404)
_AS_IF_DEAD = (Failure.SERVER_ERROR, Failure.RESET, Failure.BAD_GATEWAY)
# An engine that is paused or shutting down turns requests away like this.
_AS_IF_HALTED = (Failure.ABORTED, Failure.BUSY)
_ACCOUNT = "account"
_BASIC_ROUTES = ("/v1/chat/completions", "/v1/completions")


def needs_second_opinion(outcome: Outcome) -> bool:
    is_admitted = outcome.error is not None and outcome.error.engine_is_down
    return outcome.failure is Failure.SERVER_ERROR and not is_admitted and not outcome.has_output


def refuses_our_key(config: PoolConfig, outcome: Outcome) -> bool:
    """A pool's key replaces the client's, so the client cannot have caused this."""
    return outcome.status == 401 and config.api_key is not None and not config.external


def lacks_adapter(lease: Lease, outcome: Outcome) -> bool:
    """Whether the endpoint may have unloaded the request's adapter since it last listed its models."""
    return outcome.reported_status == 404 and not outcome.has_output and lease.is_for_adapter


def may_be_misconfigured(lease: Lease, outcome: Outcome) -> bool:
    """Whether a client error may instead come of the endpoint's key or path."""
    health = lease.endpoint.health
    config = lease.pool.config
    if outcome.failure or config.external:
        return False
    is_repeated = health.rejections >= health.rules.failures
    return refuses_our_key(config, outcome) or health.access.may_be_to_blame(outcome.status, is_repeated)


class Judge:
    """Judges the attempts of one request."""

    def __init__(self) -> None:
        self._suspect: tuple[Lease, str] | None = None
        self._refusals: tuple[tuple[Lease, int], ...] = ()  # Each has its status.

    def judge(self, lease: Lease, outcome: Outcome) -> None:
        now, health = lease.pool.clock(), lease.endpoint.health
        failure = outcome.failure
        status = outcome.reported_status
        if not outcome.is_success:
            _note_failure(lease, outcome)
        if failure is None and status < 400:
            self.served(lease)
            return
        if failure is Failure.BUSY or status == 429:
            lease.pool.pass_over(lease.endpoint, now + _BUSY_FOR)
        elif lease.lacked_adapter:
            pass  # It listed the adapter, so its key and its path are right.
        elif failure is None:
            health.rejections = health.rejections + 1 if status in _REJECTIONS else 0
            if health.rejections >= health.rules.failures:
                lease.pool.pass_over(lease.endpoint, now + _BUSY_FOR)
            if may_be_misconfigured(lease, outcome):
                self._refused_by(lease, outcome, now)
        elif failure is Failure.NO_SUCH_RANK and outcome.error:
            lease.pool.limit_ranks(lease.endpoint, min(outcome.error.rank_count, lease.pinned_rank or 0), now)
        elif needs_second_opinion(outcome):
            self._suspect_error(lease, outcome, now)
        elif failure not in _NOT_ITS_FAULT and not lease.predates_trial:
            _judge_failure(lease, outcome, now)
        lease.pool.refresh(lease.endpoint)

    def served(self, lease: Lease) -> None:
        now = lease.pool.clock()
        lease.endpoint.health.succeeded(now)
        self._served_by(lease, now)
        lease.pool.refresh(lease.endpoint)
        self.confirm_server_error()

    def first_token(self, lease: Lease, at: float) -> None:
        lease.first_token(at)
        lease.endpoint.health.progressed(at)
        self.confirm_server_error()

    def confirm_server_error(self) -> None:
        """Another endpoint serves the request, so the fault was the server's."""
        if self._suspect:
            (lease, detail), self._suspect = self._suspect, None
            blame(lease, detail)

    def _served_by(self, lease: Lease, now: float) -> None:
        lease.pool.rests.served(lease.model, lease.path)
        if lease.pool.config.external:
            report(lease.pool, lease.endpoint, _ACCOUNT, None)
        access = lease.endpoint.health.access
        if not access.has_served:
            with tracking_access(lease.pool, lease.endpoint):
                access.served(now)
        for refuser, status in self._refusals:
            # A fallback's pool has other keys and models, so its reply proves nothing.
            if refuser.pool is lease.pool and not _lacks_only_the_route(refuser, status):
                _confirm_refusal(refuser, status, now)
        self._refusals = ()

    def _refused_by(self, lease: Lease, outcome: Outcome, now: float) -> None:
        self._refusals += ((lease, outcome.status),)
        with tracking_access(lease.pool, lease.endpoint) as access:
            access.postpone_trial(now)

    def _suspect_error(self, lease: Lease, outcome: Outcome, now: float) -> None:
        health = lease.endpoint.health
        health.server_error_at = now
        self._suspect = lease, outcome.detail
        may_be_bad_request = outcome.error is not None and outcome.error.may_be_bad_request
        if _is_alone(lease) and not may_be_bad_request and not lease.predates_trial:
            health.record_5xx(outcome.detail, now)  # No second opinion can ever be had.


def record_progress(lease: Lease, progress: Progress) -> None:
    """A stream's tokens show that its engine computes."""
    health = lease.endpoint.health
    if progress.streams and progress.has_output and progress.heard_at > health.progress_at:
        health.progressed(progress.heard_at)


def blame(lease: Lease, detail: str) -> None:
    """Counts a failure that has turned out to be the endpoint's."""
    if not lease.predates_trial:
        lease.endpoint.health.failed(detail, lease.pool.clock())
        lease.pool.refresh(lease.endpoint)


def _note_failure(lease: Lease, outcome: Outcome) -> None:
    """Tells admission how the attempt failed, and the monitor and the operator what to look into."""
    pool, status = lease.pool, outcome.reported_status
    lease.broke = outcome.failure in _AS_IF_DEAD
    lease.streamed_for = outcome.heard_at - lease.started_at if outcome.has_output else 0.0
    lease.lacked_adapter = lacks_adapter(lease, outcome)
    if lease.broke or outcome.failure in _AS_IF_HALTED:
        pool.checks.doubt(lease.endpoint)
    if pool.config.external and (
        status == 401 or cause_of(status, outcome.error, pool.config) is Cause.ACCOUNT
    ):
        sentence = f"It turns requests away with status {status}. Check the pool's api_key, and its account."
        report(pool, lease.endpoint, _ACCOUNT, sentence)


def _is_alone(lease: Lease) -> bool:
    """Whether no other endpoint of the pool could be given a client's request."""
    return decodes(lease.endpoint) and sum(map(decodes, lease.pool.by_name.values())) == 1


def _lacks_only_the_route(lease: Lease, status: int) -> bool:
    """A list of models proves the path, and engines differ in all but their most basic routes."""
    is_listing = lease.endpoint.health.access.suspicion is Suspicion.NONE
    return status not in DENIED and is_listing and lease.path not in _BASIC_ROUTES


def _confirm_refusal(lease: Lease, status: int, now: float) -> None:
    with tracking_access(lease.pool, lease.endpoint) as access:
        access.refused(lease.started_at, now)
    if access.is_refusing:
        report(lease.pool, lease.endpoint, REFUSALS, _refusal_problem(status))


def _refusal_problem(status: int) -> str:
    if status in DENIED:
        cure = "Start it with the same API key as the others, and set that as the pool's api_key"
    else:
        cure = "Check the port and the path in its URL, and the name of its model"
    return f"It answered with status {status} to a request that another endpoint then served. {cure}."


def _judge_failure(lease: Lease, outcome: Outcome, now: float) -> None:
    endpoint, health = lease.endpoint, lease.endpoint.health
    failure, detail, heard_at = outcome.failure, outcome.detail, outcome.heard_at
    if failure is Failure.CLIENT_LEFT:
        counts_its_work = endpoint.metrics and endpoint.metrics.work is not None
        if heard_at and now - heard_at > _LONG_SILENCE and not counts_its_work:
            health.abandoned(heard_at, now)
    elif failure in (Failure.REFUSED, Failure.UNREACHABLE):
        health.eject(detail, now)
        if failure is Failure.REFUSED:
            endpoint.forget_cache()
    elif failure is Failure.TIMEOUT and health.progress_at > heard_at:
        # It worked for others meanwhile, so this was a long queue and not a fault.
        lease.pool.pass_over(endpoint, now + _OVERDUE_FOR)
    elif failure is Failure.SERVER_ERROR and not (outcome.error and outcome.error.engine_is_down):
        health.record_5xx(detail, now)
    else:
        health.failed(detail, now)


def private_failure(lease: Lease, outcome: Outcome) -> Refused | None:
    """The error that replaces a reply whose words are for the operator alone."""
    status, config = outcome.reported_status, lease.pool.config
    cause = cause_of(status, outcome.error, config)
    return replacement(status, cause, config, lease.is_fallback) if cause else None
