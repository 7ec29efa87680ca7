"""Carries out the dispatcher's orders for one request, until its client has a whole reply or an error."""

from collections.abc import Awaitable, Mapping
from functools import partial

from llmproxy.contract import (
    CLIENT_LEFT,
    Abort,
    Arrival,
    Outcome,
    Progress,
    Refuse,
    Report,
    Result,
    Send,
    Target,
)
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api, Route
from llmproxy.relay.attempt import Attempt
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.editor import BodyEditor
from llmproxy.relay.endings import endings_for
from llmproxy.relay.intake import Body
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.resources import Resources, Upstream
from llmproxy.relay.resume.buffers import ResumeBuffer
from llmproxy.relay.resume.resume import Resumer, is_cut
from llmproxy.relay.sending import Sender
from llmproxy.relay.sink import Sink
from llmproxy.relay.split.legs import Legs
from llmproxy.relay.turn import OpenTurn
from llmproxy.relay.usage_filter import WithoutUsage


class RelayedRequest:
    """A request as its relay has it. Whoever calls `serve` calls `close`, however that ends."""

    def __init__(
        self,
        resources: Resources,
        client: Downstream,
        route: Route,
        body: Body,
        arrival: Arrival,
        turn: OpenTurn | None,
    ) -> None:
        self._resources = resources
        self._dispatcher = resources.dispatcher
        self._client = client
        self._route = route
        self._body = body
        self._arrival = arrival
        self._turn = turn
        self._number = arrival.number
        self._facts = arrival.facts
        # These can be large, and the dispatcher has no use for them.
        self._ending_terms, self._facts.ending_terms = self._facts.ending_terms, None
        self._first_headers = client.own_headers
        self._reply = ClientReply(client, route, resources.watchdog)
        self._sink: Sink = self._reply  # It leads to the reply.
        self._editor: BodyEditor | None = None  # It is None while the body passes as it came.
        self._reader: Reader | None = None  # That of the last attempt at the whole reply.
        self._sender: Sender | None = None
        self._prefill_sender: Sender | None = None
        self._may_resume = False
        self._kept: ResumeBuffer | None = None
        self._resumer: Resumer | None = None
        self._unreported: Report | None = None
        self._error = ""
        self._message = ""

    async def serve(self) -> None:
        order = await self._dispatcher.open(self._arrival)
        outcome = None
        while isinstance(order, Send):
            report = await (self._continue(self._resumer, order) if self._resumer else self._attempt(order))
            outcome = report.outcome
            if not _needs_a_decision(report):
                self._unreported = report
                break
            order = await self._dispatcher.next(self._number, report)
        else:
            if isinstance(order, Refuse):
                self._client.own_headers = self._first_headers + order.reply_headers
                raise order.error()
            outcome = order.outcome or outcome
        assert outcome is not None
        if self._resumer:
            outcome = self._resumer.conclude()
        if self._turn:
            await self._turn.conclude(outcome, self._facts.model)
        self._conclude(outcome)

    def close(self, error: Refused | None) -> None:
        if error:
            self._error, self._message = error.code, error.message
            self._reply.fail(error)
        report = self._unreported or self._abandoned()
        self._reply.close()
        if self._kept:
            self._kept.release()
        # These refer back to the request, and a cycle would wait for the collector.
        self._sender = self._prefill_sender = self._resumer = None
        result = Result(self._client.sent_status or CLIENT_LEFT, self._error, self._message)
        self._dispatcher.close(self._number, report, result)

    # What the dispatcher tells meanwhile.

    def held(self, pool: str, reply_headers: str) -> None:
        self._enter_pool(self._resources.upstreams[pool], reply_headers)
        self._reply.start_heartbeats()

    def abort(self, abort: Abort) -> None:
        sender = self._prefill_sender if abort.is_prefill else self._sender
        if sender and sender.attempt:
            sender.attempt.abort(abort)

    # What attempts tell.

    def first_token(self, attempt: Attempt, at: float) -> None:
        if not self._is_prefill(attempt):
            self._dispatcher.first_token(self._number, at)

    def progress(self, attempt: Attempt, at: float) -> None:
        deadlines = attempt.deadlines
        progress = Progress(
            self._number,
            self._is_prefill(attempt),
            at,
            attempt.heard_at,
            deadlines.streams,
            deadlines.has_output,
            self._reply.can_start_over,
            self._kept is not None and self._kept.body is not None,
        )
        self._resources.report_progress(progress)

    # The steps.

    async def _attempt(self, send: Send) -> Report:
        """Makes one attempt at the whole reply."""
        facts, reply = self._facts, self._reply
        upstream = self._resources.upstreams[send.pool]
        # What a stored response says of its own past is no news of the endpoint that returns it.
        reader = self._reader = reader_for(self._route.api if self._route.computes else Api.OTHER)
        sender = self._sender = self._new_sender(upstream, send.target, send)
        self._begin_attempt(upstream, send)
        if send.prompt_count:
            counted = partial(self._dispatcher.prompt_counted, send.prompt_count)
            self._resources.tasks.start(sender.count_tokens(await self._edited(), counted))
        if send.prefill and (split := upstream.settings.split):
            self._prefill_sender = self._new_sender(upstream, send.prefill.target, None, send.may_give_way)
            prefilled = partial(self._dispatcher.prefilled, self._number)
            legs = Legs(
                split, self._route.api, facts, send.prefill, self._prefill_sender, self._edited, prefilled
            )
            outcome = await legs.run(sender, reader, self._sink, reply, self._resources.clock)
        elif self._editor:
            outcome = await sender.send(
                sender.message(await self._edited()), reader, self._sink, facts.stream
            )
        else:
            message = sender.message(self._body.data, is_changed=self._body.is_changed)
            outcome = await sender.send(message, reader, self._sink, facts.stream)
        report = Report(outcome, reader.reading(), reply.can_start_over)
        can_be_cut = facts.stream and self._route.generates and not reply.can_start_over
        if can_be_cut and is_cut(outcome, reader):
            resumed = partial(self._dispatcher.resumed, self._number)
            self._resumer = Resumer(reader, outcome, send.target, reply, self._sink, resumed)
            self._unreported = report  # The client may leave meanwhile.
            cut = await self._resumer.begin(
                upstream.settings.resume, self._route.api, self._kept, self._editor
            )
            self._unreported = None
            return report._replace(cut=cut)
        return report

    def _continue(self, resumer: Resumer, send: Send) -> Awaitable[Report]:
        self._sender = self._new_sender(self._resources.upstreams[send.pool], send.target, send)
        return resumer.attempt(self._sender)

    def _new_sender(
        self, upstream: Upstream, target: Target, send: Send | None, may_give_way: bool = False
    ) -> Sender:
        """A prefill has no `send` of its own, and nobody sees its ending."""
        endings = None
        if send and target.vllm_checkpoint:
            endings = endings_for(self._route, self._ending_terms, send, self._resources.token_texts)
        must_be_read = self._facts.stream or self._route.creates_response
        return Sender(
            self._resources,
            upstream,
            target,
            self._client,
            self._arrival.line.id,
            must_be_read,
            send.may_give_way if send else may_give_way,
            endings,
            self,
        )

    def _begin_attempt(self, upstream: Upstream, send: Send) -> None:
        reply, settings, edits = self._reply, upstream.settings, send.edits
        self._enter_pool(upstream, send.reply_headers)
        self._may_resume = self._facts.stream and self._route.generates and settings.resume.enabled
        reply.discard()
        reply.attempt_headers, reply.content_headers = send.attempt_headers, send.content_headers
        reply.on_delivery = self._delivery_begins
        if self._facts.stream:
            reply.start_heartbeats()
        # The parameters of a transfer name a host for the engine to contact, so only ours may pass.
        drops_transfers = settings.split is not None and self._facts.has_foreign_parameters
        self._editor = None
        if edits or drops_transfers or send.prefill:
            self._editor = BodyEditor(
                self._client,
                self._facts,
                self._resources.parsers,
                self._body.key_name,
                edits,
                drops_transfers,
            )
        self._sink = WithoutUsage(reply) if edits and "stream_options" in edits.members else reply
        if self._turn:
            self._sink = self._turn.sink(self._sink)

    def _enter_pool(self, upstream: Upstream, reply_headers: str) -> None:
        self._client.own_headers = self._first_headers + reply_headers
        self._reply.heartbeat_interval = upstream.settings.timeouts.commit
        self._reply.not_returned = upstream.not_returned

    async def _edited(self, members: Mapping[str, object] | None = None) -> bytes:
        return await self._editor.edit(self._body.data, members) if self._editor else self._body.data

    def _delivery_begins(self) -> None:
        body, reader = self._body.data, self._reader
        assert reader is not None
        if not (self._turn and self._turn.needs_body):
            self._body.drop()
        if self._may_resume:
            reader.transcript.is_wanted = True
            self._kept = self._resources.resume_buffers.keep(self._body.key_name, body, reader.transcript)
        self._tell_of_response()

    def _tell_of_response(self) -> None:
        if self._route.creates_response and self._facts.stores and self._reader and self._reader.id:
            self._dispatcher.stored(self._number, self._reader.id)

    def _conclude(self, outcome: Outcome) -> None:
        reply = self._reply
        if outcome.failure and (not reply.can_start_over or (outcome.is_whole and outcome.status < 500)):
            self._error = outcome.failure
        if outcome.is_whole:
            if not reply.can_start_over and not self._facts.stream:
                self._tell_of_response()  # A body too large to hold gives its id only at its end.
            reply.finish()
        elif outcome.failure is Failure.CLIENT_LEFT:
            self._client.cut()
        elif reply.can_start_over:
            raise _error_for(outcome)
        else:
            reply.fail(_error_for(outcome))
        self._message = reply.error_message or (outcome.error.message if outcome.error else "")
        is_error = outcome.error is not None or self._message != ""
        if is_error and not self._error and self._facts.stream and self._client.sent_status == 200:
            self._error = "upstream_error"  # Its status would make it pass for a good reply.

    def _abandoned(self) -> Report | None:
        """Gives the report of an attempt that was cancelled."""
        if not (self._sender and self._sender.abandoned and self._reader):
            return None
        reading = self._resumer.reading() if self._resumer else self._reader.reading()
        return Report(self._sender.abandoned, reading, self._reply.can_start_over)

    def _is_prefill(self, attempt: Attempt) -> bool:
        return self._sender is None or attempt is not self._sender.attempt


def _needs_a_decision(report: Report) -> bool:
    outcome = report.outcome
    if outcome.is_success or outcome.failure is Failure.CLIENT_LEFT:
        return report.cut is not None
    return report.can_start_over or report.cut is not None


def _error_for(outcome: Outcome) -> Refused:
    """The error that a client gets for an attempt which left no whole reply to pass on."""
    if outcome.failure is Failure.TIMEOUT:
        return Refused(504, "upstream_timeout", f"The back end was silent for too long: {outcome.detail}.")
    if outcome.failure is Failure.EXHAUSTED:
        message = "The proxy cannot open another connection now."
        return Refused(503, "out_of_descriptors", message, retry_after=1)
    message = f"The back end failed: {outcome.detail}."
    return Refused(502, f"upstream_{outcome.failure}", message, retry_after=1)
