"""Makes the attempts that continue a cut stream, on the endpoints that the dispatcher chooses."""

from collections.abc import Awaitable, Callable
from functools import partial

from llmproxy.config.schema import Resume
from llmproxy.contract import Cut, Outcome, Report, Target
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.replies.reader import Reader, Reading
from llmproxy.protocol.resume import CONTINUATIONS
from llmproxy.protocol.resume.continuation import Continuation
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.seam import OtherOverlap
from llmproxy.protocol.resume.terms import read_terms
from llmproxy.protocol.routes import Api
from llmproxy.relay.editor import BodyEditor
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.resume.buffers import ResumeBuffer
from llmproxy.relay.resume.sinks import Collector, Splicer
from llmproxy.relay.sending import Sender
from llmproxy.relay.sink import Sink

_LOCAL_ENDING = Outcome(None, "", 200, True, True, 0.0, None, None)
_SAMPLES = 4  # How often one server may try to write the end of the delivered text again.


def is_cut(outcome: Outcome, reader: Reader) -> bool:
    """Whether a stream that has delivered output lacks its end."""
    if outcome.failure is None:
        # A proxy in front of an engine may end a cut stream properly. But some servers end every stream so,
        # and therefore `Resumer` makes an error of it only if the engine is a known one.
        return not reader.may_end_here
    return outcome.failure is not Failure.CLIENT_LEFT and reader.has_output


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

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def ask(self, path: str, body: bytes) -> Json:
        collector = Collector()
        outcome = await _on_live_connection(partial(self._sender.ask, path, body, collector))
        if collector.refusal:
            raise collector.refusal
        if outcome.failure:
            raise _AttemptFailed(outcome)
        if outcome.status >= 300 or (answer := collector.answer) is None:
            obstacle = Obstacle.NO_ENDPOINT if outcome.status == 429 else Obstacle.UNSUPPORTED
            raise NotResumable(obstacle, f"the server answered {path} with status {outcome.status}")
        return answer


class Resumer:
    """Continues one request's stream, from its first cut on."""

    def __init__(
        self,
        first: Reader,
        cut: Outcome,
        target: Target,
        reply: ClientReply,
        sink: Sink,
        on_splice: Callable[[], None],
    ) -> None:
        """`first` has read the attempt that was cut. `sink` leads to the reply."""
        self._first = first
        self._reply = reply
        self._sink = sink
        self._on_splice = on_splice
        self._continuation: Continuation | None = None
        was_read = first.transcript.first and first.output_tally().events
        lacks_finish = cut.failure is None and target.is_known_engine and was_read
        # The client's reply ends with this if no attempt follows.
        self._ending = _unfinished(cut) if lacks_finish else cut
        self._is_over = False

    async def begin(
        self, config: Resume, api: Api, kept: ResumeBuffer | None, editor: BodyEditor | None
    ) -> Cut | None:
        """Gives None if the stream needs no server to end it."""
        transcript = self._first.transcript
        try:
            if kept is None:
                raise NotResumable(Obstacle.DISABLED, "resuming is off for this pool")
            if editor:
                await kept.edit(editor.edit)
            terms = await kept.apply(read_terms, api, config.allow)
            if not transcript.is_whole:
                raise NotResumable(Obstacle.MEMORY, "the reply was too large to keep")
            kept.output = continuation = self._continuation = CONTINUATIONS[api](kept, terms, self._first)
        except NotResumable as refusal:
            return Cut(has_progressed=True, lacks_only_closing=False, refusal=_plain(refusal))
        transcript.forget()
        return self._after_cut(continuation)

    async def attempt(self, sender: Sender) -> Report:
        continuation = self._continuation
        assert continuation is not None
        splicer = Splicer(continuation, self._sink, self._splice_begins)
        refusal = None
        try:
            outcome = await self._continue(continuation, splicer, sender)
        except _AttemptFailed as failed:
            outcome = failed.outcome
        except NotResumable as raised:
            refusal = _plain(raised)
            outcome = _LOCAL_ENDING._replace(failure=Failure.REJECTED, detail=raised.detail, has_output=False)
        cut = None
        if outcome.failure in (None, Failure.CLIENT_LEFT):
            self._ending, self._is_over = outcome, True
        elif refusal or not splicer.has_delivered:
            cut = Cut(splicer.has_delivered, continuation.is_finished, refusal)
        else:
            self._ending = outcome._replace(is_whole=False)  # The events of its failure were not kept.
            cut = self._after_cut(continuation)
        return Report(outcome, self.reading(), False, cut)

    def reading(self) -> Reading:
        """Its tally is of what the client has had, from all servers."""
        reading = self._first.reading()
        return reading._replace(tally=self._continuation.output_tally()) if self._continuation else reading

    def conclude(self) -> Outcome:
        """The reply ends as it would with no resuming, unless it lacks only its last events."""
        if self._is_over or not (self._continuation and self._continuation.is_finished):
            return self._ending
        Splicer(self._continuation, self._sink, self._splice_begins).close()
        return _LOCAL_ENDING

    def _after_cut(self, continuation: Continuation) -> Cut | None:
        return Cut(True, continuation.is_finished, None) if continuation.needs_server else None

    async def _continue(self, continuation: Continuation, splicer: Splicer, sender: Sender) -> Outcome:
        body = await continuation.prepare(_Questions(sender))
        if body is None:
            splicer.close()
            return _LOCAL_ENDING._replace(usage=continuation.whole_usage(None))

        def send() -> Awaitable[Outcome]:
            splicer.expect_stream()
            message = sender.message(body, path=continuation.path)
            return sender.send(message, reader_for(continuation.api), splicer, True)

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

    def _splice_begins(self) -> None:
        """Until now the client could still be given the failure's own events."""
        self._reply.discard()
        self._on_splice()
        self._ending = self._ending._replace(failure=self._ending.failure or Failure.RESET, is_whole=False)


def _unfinished(outcome: Outcome) -> Outcome:
    detail = "the reply ended with no finish reason"
    return outcome._replace(failure=Failure.RESET, detail=detail, is_whole=False)


def _plain(refusal: NotResumable) -> NotResumable:
    """A copy has no traceback, which would keep the request in memory, and can be pickled."""
    return NotResumable(refusal.obstacle, refusal.detail)
