"""The one rule for whether a failed attempt is followed by another."""

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import Config
from llmproxy.contract import Outcome
from llmproxy.dispatch.judge import may_be_misconfigured, needs_second_opinion, refuses_our_key
from llmproxy.dispatch.routing import Destination
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.failure import OUTDATED, Failure

_NEVER_SENT = (Failure.REFUSED, Failure.UNREACHABLE)
_FINAL = (None, Failure.CLIENT_LEFT, Failure.EXHAUSTED, Failure.OVERDUE)
_RECENT = 1.0
# Such attempts have a whole reply and no `Failure`, so their records need reasons of their own.
_MISCONFIGURED = "misconfigured"
_NO_SUCH_ADAPTER = "no_such_adapter"


class Retries:
    """Grants the retries of one request in one pool."""

    def __init__(self, destination: Destination, ticket: Ticket, config: Config) -> None:
        self._attempts_left = config.retries.attempts
        self._budget = destination.budget
        self._gate = destination.gate
        self._ticket = ticket
        self._was_charged = False
        self._had_second_opinion = False

    def grant(self, lease: Lease, outcome: Outcome) -> bool:
        """The outcome has been judged, so the endpoint's state already reflects it."""
        ticket, endpoint, failure = self._ticket, lease.endpoint, outcome.failure
        if lease.lacked_adapter:
            return self._grant_for_adapter()
        if outcome.reported_status == 429:
            return self._grant_after_limit(lease)
        if may_be_misconfigured(lease, outcome):
            return self._grant_after_refusal(lease, outcome)
        if failure in _FINAL:
            return False
        # Outdated knowledge says nothing against the endpoint, so a session stays on it.
        if failure not in OUTDATED or endpoint.name != ticket.request.session_endpoint:
            ticket.avoid += (endpoint,)
        ticket.request.is_underway = True
        if failure is Failure.NO_SUCH_RANK:
            return True  # The mistake was ours, and that rank is not asked for again.
        others = self._gate.untried(ticket)
        if failure in _NEVER_SENT and others:
            return True  # No engine has seen the request, and each endpoint is tried once at most.
        if not self._could_help(outcome, bool(others)):
            return False
        self._attempts_left -= 1
        if self._attempts_left <= 0:
            return False
        now = lease.pool.clock()
        # All that was on a server when it was lost moves at once, which no budget could cover.
        is_free = bool(others) and lease.was_ready and endpoint.state is not State.READY
        is_free |= failure is Failure.STALE or failure in _NEVER_SENT
        # A 503 or a 500 is retried free of budget if another endpoint has not just answered likewise.
        is_free |= failure is Failure.BUSY and any(other.health.busy_until <= now for other in others)
        is_free |= failure is Failure.SERVER_ERROR and any(
            now - other.health.server_error_at > _RECENT for other in others
        )
        return is_free or self._charge()

    def settle(self, last: Outcome) -> None:
        if self._was_charged and last.failure is None:
            self._budget.deposit(1)

    def _grant_for_adapter(self) -> bool:
        """Admission reads the lists of models anew, so no endpoint need be known to have it yet."""
        request = self._ticket.request
        self._attempts_left -= 1
        if request.pinned or self._attempts_left <= 0:
            return False
        self._ticket.record.attempts[-1].failure = _NO_SUCH_ADAPTER
        request.is_underway = True
        return True

    def _grant_after_limit(self, lease: Lease) -> bool:
        """A 429 moves only to an endpoint that has not just said the same, so this is free of budget."""
        ticket, now = self._ticket, lease.pool.clock()
        self._attempts_left -= 1
        ticket.avoid += (lease.endpoint,)
        if self._attempts_left <= 0 or all(
            each.health.busy_until > now for each in self._gate.untried(ticket)
        ):
            return False
        ticket.record.attempts[-1].failure = Failure.BUSY
        ticket.request.is_underway = True
        return True

    def _grant_after_refusal(self, lease: Lease, outcome: Outcome) -> bool:
        """No engine has worked on the request, so this is free of budget."""
        ticket = self._ticket
        access = lease.endpoint.health.access
        others = [each for each in self._gate.untried(ticket) if each.health.access is not access]
        if not refuses_our_key(lease.pool.config, outcome):
            others = [each for each in others if each.health.access.is_likelier_than(access)]
        self._attempts_left -= 1
        if not others or self._attempts_left <= 0:
            return False
        ticket.record.attempts[-1].failure = _MISCONFIGURED
        ticket.avoid += (lease.endpoint,)
        ticket.request.is_underway = True
        return True

    def _could_help(self, outcome: Outcome, has_others: bool) -> bool:
        if outcome.failure is Failure.TIMEOUT:
            # An unstreamed reply that took too long would take as long again.
            return self._ticket.request.stream and has_others
        if needs_second_opinion(outcome):
            # A request that two endpoints fail on is taken to be poisonous, and goes no further.
            # Admission probes the second beforehand, so that one was not dead already.
            is_first, self._had_second_opinion = not self._had_second_opinion, True
            return is_first and has_others
        return outcome.failure is not Failure.SERVER_ERROR or has_others

    def _charge(self) -> bool:
        granted = self._budget.withdraw()
        self._was_charged |= granted
        return granted
