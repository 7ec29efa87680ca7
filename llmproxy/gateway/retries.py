"""When a failed attempt is followed by another. This is asked only before a reply has committed."""

from time import monotonic

from llmproxy.admission.gate import Gate
from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import Retries
from llmproxy.fleet.health import State
from llmproxy.upstream.failure import Failure

_FIRST_TOKENS, _MAX_TOKENS = 20.0, 100.0
_NEVER_SENT = (Failure.REFUSED, Failure.UNREACHABLE)
_FINAL = (Failure.CLIENT_LEFT, Failure.EXHAUSTED)


class RetryBudget:
    """A pool's allowance. Each request adds a fraction of a retry, and a retry that helps is paid back.

    So a sick fleet gets only that fraction more than its traffic, while retries that work cost nothing.
    """

    def __init__(self) -> None:
        self._tokens = _FIRST_TOKENS

    def deposit(self, tokens: float) -> None:
        if self._tokens < _MAX_TOKENS:
            self._tokens += tokens

    def withdraw(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Attempts:
    """One request's, from its first failure on."""

    __slots__ = ("_budget", "_charged", "_gate", "_left", "_ticket")

    def __init__(self, rules: Retries, budget: RetryBudget, gate: Gate, ticket: Ticket) -> None:
        self._budget, self._gate, self._ticket = budget, gate, ticket
        self._left, self._charged = rules.attempts, False

    def grant(self, failure: Failure) -> bool:
        ticket, request, lease = self._ticket, self._ticket.request, self._ticket.lease
        assert lease is not None
        endpoint = lease.endpoint
        if failure in _FINAL:
            return False
        # A stale connection says nothing against the endpoint, so a session stays on it.
        if failure is not Failure.STALE or endpoint.name != request.session_endpoint:
            ticket.avoid += (endpoint,)
        elsewhere = self._gate.has_untried(ticket)
        if failure in _NEVER_SENT and elsewhere:
            return True  # no engine has seen it, and each endpoint is tried once at most
        # A reply that took too long would take as long again. A missing first token is the endpoint's fault.
        if failure is Failure.TIMEOUT and not (request.stream and elsewhere):
            return False
        self._left -= 1
        if self._left <= 0:
            return False
        # All that was on a server when it was lost moves at once, which no budget could cover.
        lost = lease.was_ready and endpoint.state is not State.READY and elsewhere
        if lost or failure is Failure.STALE or failure in _NEVER_SENT:
            return True
        # So does all that one server turns away. When the whole fleet is busy, the budget holds.
        if failure is Failure.BUSY and self._gate.has_untried(ticket, not_busy_at=monotonic()):
            return True
        granted = self._budget.withdraw()
        self._charged |= granted
        return granted

    def succeeded(self) -> None:
        if self._charged:
            self._budget.deposit(1)
