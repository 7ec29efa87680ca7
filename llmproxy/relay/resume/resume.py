"""Decides whether a cut stream goes on, and makes the attempts that continue it."""

from collections.abc import Awaitable, Callable
from functools import partial

from llmproxy.admission.gate import Gate
from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import Resume as ResumeConfig
from llmproxy.contract import Outcome
from llmproxy.dispatch.retries import Retries
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.problems import report
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.tally import OutputTally
from llmproxy.protocol.resume import CONTINUATIONS
from llmproxy.protocol.resume.continuation import Continuation
from llmproxy.protocol.resume.obstacles import IDS_ADVICE, NotResumable, Obstacle
from llmproxy.protocol.resume.seam import OtherOverlap
from llmproxy.protocol.resume.terms import read_terms
from llmproxy.protocol.routes import Api
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.resume.buffers import Kept
from llmproxy.relay.resume.sinks import Collector, Splicer
from llmproxy.relay.sending import Sender
from llmproxy.relay.sink import Sink

RESUMED = "resumed"
_LOCAL_ENDING = Outcome(None, "", 200, True, True, 0.0, None, None)
# Another server may do what one refuses, as during a rolling upgrade.
_OF_ONE_SERVER = (
    Obstacle.UNSUPPORTED,
    Obstacle.MISMATCH,
    Obstacle.OTHER_WEIGHTS,
    Obstacle.NO_ENDPOINT,
    Obstacle.NEEDS_FLAG,
)
_MAX_REFUSALS = 3
_SAMPLES = 4  # How often one server may try to write the end of the delivered text again.
_IDS_TOPIC = "resume"  # The monitor withdraws this problem when the server restarts.


def as_cut(outcome: Outcome, reader: Reader, api: Api) -> Outcome | None:
    """If a stream that has delivered output was cut, gives what it ends with unless it is resumed."""
    if outcome.failure is None:
        # A proxy in front of an engine may end a cut stream properly. But some servers end every stream so,
        # and therefore `Resume` makes an error of it only if it knows the engine.
        return None if reader.may_end_here else outcome
    if outcome.failure is Failure.CLIENT_LEFT or not reader.has_output:
        return None
    # No SDK raises at an engine's own ending for an abort, so the client would take the reply for whole.
    return outcome._replace(is_whole=False) if outcome.failure is Failure.ABORTED else outcome


async def _on_live_connection(send: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """llama.cpp closes a connection after a stream. A new one is never stale, so this ends."""
    while (outcome := await send()).failure is Failure.STALE:
        pass
    return outcome


class _AttemptFailed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Questions:
    """Puts a continuation's questions to one endpoint."""

    def __init__(self, sender: Sender, lease: Lease) -> None:
        self._sender = sender
        self._lease = lease

    async def ask(self, path: str, body: bytes) -> Json:
        collector = Collector()
        outcome = await _on_live_connection(partial(self._sender.ask, self._lease, path, body, collector))
        if collector.refusal:
            raise collector.refusal
        if outcome.failure:
            raise _AttemptFailed(outcome)
        if outcome.status >= 300 or (answer := collector.answer) is None:
            obstacle = Obstacle.NO_ENDPOINT if outcome.status == 429 else Obstacle.UNSUPPORTED
            raise NotResumable(obstacle, f"the server answered {path} with status {outcome.status}")
        return answer


class Resume:
    """Makes the attempts that continue one request's stream, from its first cut on."""

    def __init__(
        self,
        config: ResumeConfig,
        api: Api,
        kept: Kept | None,
        first: Reader,
        reply: ClientReply,
        sink: Sink,
        gate: Gate,
        ticket: Ticket,
        new_retries: Callable[[], Retries],
        on_splice: Callable[[], None],
    ) -> None:
        self._config = config
        self._api = api
        self._kept = kept
        self._first = first
        self._reply = reply
        self._sink = sink  # It leads to the reply.
        self._gate = gate
        self._ticket = ticket
        self._new_retries = new_retries
        self._on_splice = on_splice
        self._retries = new_retries()
        self._continuation: Continuation | None = None
        self._cuts = 0
        self._weights: str | None = None
        self._has_delivered = True  # In the last attempt.
        self._refusal: NotResumable | None = None  # It ended the last attempt.
        self._refusals = 0
        self.ending = _LOCAL_ENDING  # What the client's reply ends with, once no attempt follows.

    async def next_lease(self, last: Lease, outcome: Outcome) -> Lease | None:
        """Admits the attempt that follows this judged one, if any does."""
        if self._cuts and outcome.failure in (None, Failure.CLIENT_LEFT):
            self.ending = outcome
            return None
        try:
            if self._refusal:
                self._after_refusal(last, self._refusal)
            elif not self._has_delivered:
                self._after_failure(last, outcome)
            elif not await self._after_cut(last, outcome):
                return None
            return await self._gate.enter(self._ticket)
        except NotResumable as refusal:
            self._give_up(refusal)
        except Refused as error:
            self._give_up(NotResumable(Obstacle.NO_ENDPOINT, error.message))
        return None

    async def attempt(self, sender: Sender, lease: Lease) -> Outcome:
        continuation = self._continuation
        assert continuation is not None
        splicer = Splicer(continuation, self._sink, self._splice_begins)
        self._refusal = None
        try:
            outcome = await self._continue(continuation, splicer, sender, lease)
        except _AttemptFailed as failed:
            outcome = failed.outcome
        except NotResumable as refusal:
            self._refusal = refusal
            outcome = _LOCAL_ENDING._replace(
                failure=Failure.REJECTED, detail=refusal.detail, has_output=False
            )
        self._has_delivered = splicer.has_delivered
        if self._refusal and self._refusal.obstacle is Obstacle.NEEDS_FLAG:
            report(lease.pool, lease.endpoint, _IDS_TOPIC, IDS_ADVICE)
        return outcome

    def output_tally(self) -> OutputTally:
        """Measures what the client has had, from all servers."""
        return (self._continuation or self._first).output_tally()

    def _give_up(self, refusal: NotResumable) -> None:
        """The reply then ends as it would with no resuming, unless it lacked only its last events."""
        if self._continuation and self._continuation.is_finished:
            self._end_locally(self._continuation)
        else:
            self._ticket.record.resumes += (str(refusal.obstacle),)
            self._ticket.record.resume_obstacle = refusal.detail

    def _after_refusal(self, lease: Lease, refusal: NotResumable) -> None:
        self._refusals += 1
        self._ticket.avoid += (lease.endpoint,)
        may_go_on = refusal.obstacle in _OF_ONE_SERVER and self._refusals < _MAX_REFUSALS
        if self._has_delivered or not (may_go_on and self._gate.untried(self._ticket)):
            raise refusal

    def _after_failure(self, lease: Lease, outcome: Outcome) -> None:
        if not self._retries.grant(lease, outcome):
            raise NotResumable(Obstacle.NO_ENDPOINT, f"no endpoint took the stream over: {outcome.detail}")

    async def _after_cut(self, lease: Lease, outcome: Outcome) -> bool:
        ticket = self._ticket
        if self._cuts:
            self.ending = outcome._replace(is_whole=False)  # The events of its failure were not kept.
        else:
            # The engines whose metrics we can read always say why a text has ended.
            was_read = self._first.transcript.first and self._first.output_tally().events
            lacks_finish = outcome.failure is None and lease.endpoint.metrics and was_read
            self.ending = _unfinished(outcome) if lacks_finish else outcome
            self._weights = _weights_on(lease.endpoint, ticket.request.model)
        self._cuts += 1
        self._continuation = self._continuation or await self._begin()
        if not self._continuation.needs_server:
            self._end_locally(self._continuation)
            return False
        if self._cuts > self._config.attempts:
            raise NotResumable(Obstacle.ATTEMPTS, "it was cut more often than resume.attempts allows")
        self._choose_candidates(lease.endpoint)
        ticket.request.is_underway = True
        self._retries = self._new_retries()
        return True

    async def _begin(self) -> Continuation:
        config, kept, transcript = self._config, self._kept, self._first.transcript
        if kept is None:
            raise NotResumable(Obstacle.DISABLED, "resuming is off for this pool")
        terms = await kept.apply(read_terms, self._api, config.allow)
        if not transcript.is_whole:
            raise NotResumable(Obstacle.MEMORY, "the reply was too large to keep")
        kept.output = continuation = CONTINUATIONS[self._api](kept, terms, self._first)
        transcript.forget()
        return continuation

    def _choose_candidates(self, lost: Endpoint) -> None:
        """An endpoint that failed earlier is tried again only if no other is left."""
        ticket = self._ticket
        earlier, ticket.avoid = ticket.avoid, (lost,)
        others = self._gate.untried(ticket)
        if not others:
            raise NotResumable(Obstacle.NO_ENDPOINT, "no other endpoint serves the model")
        alike = [each for each in others if _weights_on(each, ticket.request.model) == self._weights]
        if not alike:
            raise _other_weights()
        preferred = [each for each in alike if each not in earlier] or alike
        ticket.avoid += tuple(each for each in others if each not in preferred)

    async def _continue(
        self, continuation: Continuation, splicer: Splicer, sender: Sender, lease: Lease
    ) -> Outcome:
        if _weights_on(lease.endpoint, self._ticket.request.model) != self._weights:
            raise _other_weights()
        body = await continuation.prepare(_Questions(sender, lease))
        if body is None:
            splicer.close()
            return _LOCAL_ENDING._replace(usage=continuation.whole_usage(None))

        def send() -> Awaitable[Outcome]:
            splicer.expect_stream()
            message = sender.message(lease, body, True, continuation.path)
            return sender.send(lease, message, reader_for(continuation.api), splicer, True)

        for _ in range(_SAMPLES):
            outcome = await _on_live_connection(send)
            if splicer.has_delivered or not isinstance(splicer.refusal, OtherOverlap):
                break
        if splicer.refusal:
            raise splicer.refusal
        if outcome.failure is None and not continuation.is_finished:
            outcome = _unfinished(outcome)
        elif outcome.failure is None:
            splicer.close()
        return outcome._replace(usage=outcome.usage and continuation.whole_usage(outcome.usage))

    def _end_locally(self, continuation: Continuation) -> None:
        Splicer(continuation, self._sink, self._splice_begins).close()
        self.ending = _LOCAL_ENDING

    def _splice_begins(self) -> None:
        """Until now the client could still be given the failure's own events."""
        self._reply.discard()
        self._on_splice()
        self._ticket.record.resumes += (RESUMED,)
        failure = self.ending.failure or Failure.RESET
        self.ending = self.ending._replace(failure=failure, is_whole=False)


def _weights_on(endpoint: Endpoint, model: str) -> str | None:
    """vLLM lists where it loaded a model from, which shows two checkpoints under one name."""
    listed = (endpoint.models or {}).get(model)
    return listed.root if listed else None


def _unfinished(outcome: Outcome) -> Outcome:
    detail = "the reply ended with no finish reason"
    return outcome._replace(failure=Failure.RESET, detail=detail, is_whole=False)


def _other_weights() -> NotResumable:
    return NotResumable(Obstacle.OTHER_WEIGHTS, "the other endpoints list another `root` for the model")
