"""Counts one request: it reserves an estimate on arrival, adds up the attempts, and settles once."""

from llmproxy.config.schema import ClientKey
from llmproxy.fleet.lease import Lease
from llmproxy.gateway.attempt import Outcome
from llmproxy.gateway.downstream import Downstream
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.replies.facts import Usage
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api, Route
from llmproxy.scheduling.request import USUAL_OUTPUT, Request
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.accounts import Accounts
from llmproxy.tenants.reservation import Reservation
from llmproxy.upstream.failure import Failure

_NO_TOKENS = Usage(0, 0, None)
_BYTES_PER_TOKEN = 4


class Meter:
    def __init__(
        self, accounts: Accounts, route: Route, facts: BodyFacts, request: Request, record: RequestRecord
    ) -> None:
        self._accounts = accounts
        self._route = route
        self._facts = facts
        self._request = request
        self._record = record
        self._estimates = accounts.estimates_for(request)
        self._reservation: Reservation | None = None
        self._usage: Usage | None = None  # None until an engine has worked on the request, or refused it.
        self._is_estimated = False
        self._has_failed = False  # The last attempt failed, and not by the client's doing.

    async def reserve(self, key: ClientKey, client: Downstream) -> None:
        """Refuses or demotes a request that is over its key's limits."""
        reservation = self._reservation = self._accounts.reservation_for(key)
        if reservation is None:
            return
        try:
            if self._route.computes:
                await reservation.take(*self._expected_tokens())
            else:
                await reservation.take_place()
        finally:
            client.own_headers += reservation.header_lines()
        if reservation.is_demoted:
            self._request.demote()

    def add(self, lease: Lease, reader: Reader, outcome: Outcome) -> None:
        """Takes each attempt, however it ended."""
        failure, usage = outcome.failure, outcome.usage
        has_left = failure is Failure.CLIENT_LEFT
        status = outcome.error.status if outcome.error and outcome.status < 300 else outcome.status
        # An engine that is too busy for a request is our failure, whatever status it chooses for that.
        self._has_failed = (failure is not None and not has_left) or status == 429
        if not self._route.computes or (self._has_failed and not outcome.has_output):
            return
        if status >= 300 and not outcome.has_output:
            self._usage = self._usage or _NO_TOKENS
        elif usage and ((failure is None and not outcome.error) or (reader.finished and usage.output)):
            self._take_reported(reader, usage)
        elif outcome.heard_at or not has_left:  # Otherwise the client left before anything was sent.
            self._add_estimate(lease, reader, usage)

    def settle(self) -> None:
        usage, request = self._usage, self._request
        tokens = usage.prompt - min(usage.cached or 0, usage.prompt) + usage.output if usage else 0
        if self._reservation:
            if usage and not self._has_failed:
                self._reservation.settle(requests=1, tokens=tokens)
            else:
                self._reservation.settle(requests=0, tokens=0)
            if usage and usage.output and not self._facts.max_tokens:
                self._estimates.observe_unlimited_output(usage.output / request.sequences)
        if request.has_queued:
            self._accounts.charge_share(request, tokens - request.cost)
        if usage:
            self._accounts.ledger.add(request.key_name, request.label, usage, self._is_estimated)
            self._record.metered = usage
            self._record.is_estimated = self._is_estimated

    def _expected_tokens(self) -> tuple[int, int]:
        """Gives the tokens that the request says it may take, and a guess at any more."""
        facts, request = self._facts, self._request
        prompt = self._prompt_tokens()
        if self._route.api is Api.POOLING:
            # Its input is not read, and a large body may be text or only an image.
            return 1, max(prompt, request.size // _BYTES_PER_TOKEN)
        output = (facts.max_tokens or max(int(self._estimates.usual_output), USUAL_OUTPUT)) * facts.sequences
        return (prompt + output, 0) if facts.max_tokens else (prompt, output)

    def _prompt_tokens(self) -> int:
        prompt = self._facts.prompt
        return self._estimates.prompt.estimate(prompt) if prompt.plain else self._request.prompt_tokens

    def _take_reported(self, reader: Reader, usage: Usage) -> None:
        """Reported usage covers the whole reply, so it replaces the estimates for earlier attempts."""
        if self._usage is None:
            estimates = self._estimates
            estimates.reports_cached |= bool(usage.cached)
            estimates.output.observe(reader.output_size, usage.output)
            if self._facts.prompt.plain:
                estimates.prompt.observe(self._facts.prompt, usage.prompt)
        self._usage = usage
        self._is_estimated = False

    def _add_estimate(self, lease: Lease, reader: Reader, partial: Usage | None) -> None:
        """`partial` is what the engine had reported when the reply broke off."""
        if earlier := self._usage:
            prompt, output, cached = earlier
        else:
            prompt = partial.prompt if partial else self._prompt_tokens()
            output = 0
            cached = partial.cached if partial else None
            if cached is None and self._estimates.reports_cached:
                cached = int(prompt * lease.cached_tokens / self._request.prompt_tokens)
        output = max(output + self._output_tokens(reader), partial.output if partial else 0)
        facts = self._facts
        if facts.max_tokens:
            output = min(output, facts.max_tokens * facts.sequences)
            # A reply that ran into its limit has just that many tokens, however they were sent. The limit
            # of the model's context ends a reply in the same way, but long before a high `max_tokens`.
            if (
                reader.choices_at_limit == facts.sequences
                and facts.max_tokens * facts.sequences <= 2 * output
            ):
                output = facts.max_tokens * facts.sequences
        self._usage = Usage(prompt, output, cached)
        self._is_estimated = True

    def _output_tokens(self, reader: Reader) -> int:
        if reader.runs_in_background and not reader.finished:
            return max(self._facts.max_tokens or USUAL_OUTPUT, reader.output_tally().events)
        return self._estimates.output.estimate(reader.output_tally())
