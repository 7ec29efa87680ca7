"""Counts one request: it reserves an estimate on arrival, follows the attempts, and settles once."""

from functools import partial

from llmproxy.config.schema import ClientKey
from llmproxy.contract import Outcome
from llmproxy.dispatch.background import Background, Ending, Followed
from llmproxy.dispatch.calibration import MAX_BODY, Calibration, PromptCount
from llmproxy.dispatch.services import CatchUp
from llmproxy.fleet.generation import Generated
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.facts import Usage
from llmproxy.protocol.replies.reader import Reading
from llmproxy.protocol.replies.tally import OutputTally
from llmproxy.protocol.routes import Api, Route
from llmproxy.scheduling.request import USUAL_OUTPUT, Request
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.accounts import Accounts
from llmproxy.tenants.reservation import Reservation
from llmproxy.upstream.connector import Connector

_NO_TOKENS = Usage(0, 0, None)
_NOTHING_MADE = Generated(0, is_queued=False)
_TOKENS_PER_AUDIO_SECOND = 25  # Audio models take from 12 to 100.
# With a tool or reasoning parser vLLM sends nothing until a character is whole, which may take four tokens.
_MOST_TOKENS_PER_EVENT = 4
_MOST_EVENTS_PER_TOKEN = 2  # A tool parser may send a call's name and its arguments apart.
# A stream's events count its tokens better than the engine's pace does, unless they fall this far short.
_HIDDEN_FACTOR = 1.25
_HIDDEN_TOKENS = 16


class Meter:
    _count: PromptCount | None = None  # Few requests have their prompts counted by the engine.
    _running_on: tuple[str, Lease] | None = None  # A background response's id, and where it runs.

    def __init__(
        self, accounts: Accounts, route: Route, facts: BodyFacts, request: Request, record: RequestRecord
    ) -> None:
        self._accounts = accounts
        self._route = route
        self._facts = facts
        self._record = record
        self._reservation: Reservation | None = None
        self._usage: Usage | None = None  # None until an engine has worked on the request, or refused it.
        self._is_estimated = False
        self._has_failed = False  # The last attempt failed, and not by the client's doing.
        self.follow(request)

    def follow(self, request: Request) -> None:
        """A fallback has a tokenizer of its own, but is counted under the model that the client asked for."""
        self._request = request
        self._prefill: Usage | None = None  # What the prefill server reported, if the attempt is split.
        self._estimates = self._accounts.estimates_for(request)

    async def reserve(self, key: ClientKey, catch_up: CatchUp | None) -> None:
        """Refuses or demotes a request that is over its key's limits."""
        reservation = self._reservation = self._accounts.reservation_for(key)
        if reservation is None:
            return
        tokens, guessed_tokens = self._expected_tokens() if self._route.computes else (0, 0)
        if catch_up and not reservation.has_room_for(tokens + guessed_tokens):
            await catch_up()  # What stands in its way may have ended on another worker.
        await (reservation.take(tokens, guessed_tokens) if self._route.computes else reservation.take_place())
        if reservation.is_demoted:
            self._request.demote()
            self._record.is_demoted = True

    def header_lines(self) -> str:
        return self._reservation.header_lines() if self._reservation else ""

    def calibrate(self, calibration: Calibration, lease: Lease) -> int:
        """For an attempt whose reply will report no usage, gives the number of the count to ask for, or 0."""
        prompt = self._facts.prompt
        self._count = PromptCount(self._estimates, self._request.key_name, prompt, lease.pool.clock())
        # Other servers have no `/tokenize`, or mean something else by it.
        can_count = prompt.plain and self._request.size <= MAX_BODY and lease.endpoint.vllm_model
        return calibration.begin_if_due(self._count) if can_count else 0

    def take_prefill(self, usage: Usage | None) -> None:
        """A prefill leg is not charged for. It tells the prompt's size, and how much of it was cached."""
        self._prefill = usage

    def add(self, lease: Lease, reading: Reading, outcome: Outcome, is_prefill: bool = False) -> None:
        """Takes an attempt at the whole reply, however it ended. It replaces those before it."""
        failure, usage, error = outcome.failure, outcome.usage, outcome.error
        has_left = failure is Failure.CLIENT_LEFT
        status = outcome.reported_status
        # An engine that is too busy for a request is our failure, whatever status it chooses for that.
        self._has_failed = (failure is not None and not has_left) or status == 429
        if not self._route.computes:
            return
        runs_on = reading.runs_in_background and not reading.finished
        self._running_on = (reading.id, lease) if runs_on else None
        made = _NOTHING_MADE
        if failure and not (runs_on or is_prefill or reading.finished):
            made = self._made_until(failure, lease, lease.pool.clock())
        if self._has_failed and not (outcome.has_output or made.tokens >= 1 or runs_on):
            return
        is_whole = failure is None and not error and (reading.may_end_here or not outcome.has_output)
        if (status >= 300 or made.is_queued) and not outcome.has_output:
            self._usage = _NO_TOKENS
        elif usage and not runs_on and (is_whole or (reading.finished and usage.output)):
            self._usage = self._with_prefills_hit(usage)
            self._is_estimated = False
            self._estimates.observe(self._request.key_name, self._facts.prompt, reading.tally, usage)
            if not lease.engine.generation.is_counted:
                self._estimates.observe_pace(
                    usage.output / lease.sequences, lease.pool.clock() - lease.started_at
                )
        elif outcome.heard_at or not has_left:  # Otherwise the client left before anything was sent.
            self._usage = self._estimate(lease, reading, usage, made.tokens)
            self._is_estimated = True

    def add_continuation(self, outcome: Outcome, delivered: OutputTally) -> None:
        """Takes an attempt at the rest of a cut stream. Its usage and `delivered` cover the whole reply."""
        self.take_ending(has_failed=outcome.failure not in (None, Failure.CLIENT_LEFT))
        if outcome.usage and outcome.failure is None:
            # The continuation finds the prompt cached because this same request has computed it.
            hit = (self._usage and self._usage.cached) or 0
            cached = None if outcome.usage.cached is None else min(hit, outcome.usage.prompt)
            self._usage = outcome.usage._replace(cached=cached)
            self._is_estimated = False
        elif self._usage and self._is_estimated:
            output = max(self._usage.output, self._estimates.output.estimate(delivered))
            self._usage = self._usage._replace(output=min(output, self._facts.max_tokens or output))

    def take_ending(self, has_failed: bool) -> None:
        """A resumed stream that lacked only its last events ends well, though its last attempt failed."""
        self._has_failed = has_failed

    def settle(self, background: Background, connector: Connector) -> None:
        """A background response keeps its reservation, and is settled when it ends."""
        if not self._running_on:
            self._settle()
            return
        response_id, lease = self._running_on
        estimate = partial(self._made_in_background, lease)
        response = Followed(response_id, self._record, lease, connector, estimate, self._settle_background)
        if not background.follow(response):
            self._settle_background(Ending(None, self._facts.max_tokens, runs_on=True))
        elif self._reservation:
            self._reservation.leave_place()  # Otherwise its client might have none left to retrieve it.

    def _settle_background(self, ending: Ending) -> None:
        assert self._usage is not None, "it has the prompt, and the output that was streamed"
        self._has_failed = ending.has_failed
        if ending.has_failed:
            self._usage = self._usage if self._usage.output else None
        elif ending.usage:
            self._usage, self._is_estimated = ending.usage, False
        else:
            output = max(round(ending.output), self._usual_output() if ending.runs_on else 0)
            self._usage = self._usage._replace(output=max(self._usage.output, self._within_limit(output)))
        self._settle()

    def _settle(self) -> None:
        usage, request = self._usage, self._request
        if self._reservation or request.has_queued:
            self._charge(usage)
        if usage:
            self._accounts.ledger.add(request.key_name, request.label, usage, self._is_estimated)
            self._record.metered = usage
            self._record.is_estimated = self._is_estimated

    def _charge(self, usage: Usage | None) -> None:
        request = self._request
        tokens = usage.prompt - min(usage.cached or 0, usage.prompt) + usage.output if usage else 0
        if request.has_queued:
            self._accounts.charge_share(request, tokens - request.cost)
        if not self._reservation:
            return
        # A failure costs nothing, unless its output was sent, or was still being made when time ran out.
        if usage and (usage.output or not self._has_failed):
            self._reservation.settle(requests=1, tokens=tokens)
        else:
            self._reservation.settle(requests=0, tokens=0)
        if usage and usage.output and not self._facts.max_tokens:
            self._estimates.observe_unlimited_output(usage.output / request.sequences)

    def _expected_tokens(self) -> tuple[int, int]:
        """Gives the tokens that the request says it may take, and a guess at any more."""
        facts = self._facts
        prompt = self._prompt_tokens()
        if self._route.api is Api.POOLING:
            return 1, prompt  # The engine may truncate its input.
        output = (facts.max_tokens or self._usual_output()) * facts.sequences
        return (prompt + output, 0) if facts.max_tokens else (prompt, output)

    def _usual_output(self) -> int:
        return max(int(self._estimates.usual_output), USUAL_OUTPUT)

    def _within_limit(self, output: int) -> int:
        return min(output, self._facts.max_tokens * self._facts.sequences or output)

    def _made_until(self, failure: Failure, lease: Lease, now: float) -> Generated:
        """Gives what the engine made for an attempt that was given up, whether or not any of it was sent."""
        if self._route.api is Api.POOLING or lease.awaits_prefill:
            return _NOTHING_MADE
        if failure in (Failure.CLIENT_LEFT, Failure.TIMEOUT) and lease.engine.generation.is_counted:
            return _counted(lease, now)
        # Without counters, a timeout or a silent stream may as well mean that the server hangs.
        if failure is Failure.CLIENT_LEFT and not self._facts.stream:
            return Generated(self._estimates.output_after(now - lease.started_at) * lease.sequences, False)
        return _NOTHING_MADE

    def _made_in_background(self, lease: Lease, now: float) -> float:
        if lease.engine.generation.is_counted:
            return _counted(lease, now).tokens
        return self._estimates.output_after(now - lease.started_at)

    def _with_prefills_hit(self, usage: Usage) -> Usage:
        """A decode server may report all that was transferred as cached, though it was computed just now."""
        if self._prefill is None or usage.cached is None:
            return usage
        return usage._replace(cached=min(usage.cached, self._prefill.cached or 0))

    def _prompt_tokens(self) -> int:
        if self._prefill:
            return self._prefill.prompt
        if self._count and self._count.tokens:
            return self._count.tokens
        if self._facts.prompt.plain:
            return self._estimates.prompt_tokens(self._request.key_name, self._facts.prompt)
        return self._request.prompt_tokens

    def _estimate(self, lease: Lease, reading: Reading, reported: Usage | None, made: float) -> Usage:
        """`reported` is what the engine had said when the reply broke off. `made` follows from its pace."""
        prompt = reading.audio_seconds * _TOKENS_PER_AUDIO_SECOND or self._prompt_tokens()
        prompt, output, cached = reported or (prompt, 0, None)
        if self._prefill:
            cached = self._prefill.cached
        elif cached is None and self._estimates.reports_cached:
            cached = int(prompt * lease.cached_tokens / self._request.prompt_tokens)
        output = max(output, self._output_tokens(reading))
        if not output or made > output * _HIDDEN_FACTOR + _HIDDEN_TOKENS:
            output = max(output, self._within_limit(int(made)))
        return Usage(prompt, output, cached)

    def _output_tokens(self, reading: Reading) -> int:
        facts = self._facts
        limit = facts.max_tokens * facts.sequences
        tally = reading.tally
        output = self._estimates.output.estimate(tally)
        if tally.events > _MOST_EVENTS_PER_TOKEN * limit:
            limit = 0  # The engine has not kept to it, so it says nothing about the output.
        # A reply that ran into its limit has just that many tokens, however they were sent. The limit of
        # the model's context ends a reply in the same way, but long before a high `max_tokens`.
        if reading.choices_at_limit == facts.sequences and 0 < limit <= _MOST_TOKENS_PER_EVENT * output:
            return limit
        return min(output, limit or output)


def _counted(lease: Lease, now: float) -> Generated:
    engine = lease.engine
    prefill_seconds = (lease.prompt_tokens - lease.cached_tokens) * engine.prefill.pace.seconds_per_token
    return engine.generation.generated(lease, prefill_seconds, now)
