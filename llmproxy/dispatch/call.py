"""The life of one inference request, from its arrival to its record."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from llmproxy.contract import Outcome

from llmproxy.admission.pairing import Pairing
from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey
from llmproxy.dispatch.amendments import Amendments, amendments_for, lacks_usage, restrictions
from llmproxy.dispatch.attribution import say_who_answers
from llmproxy.dispatch.fallbacks import Fallbacks, is_unavailable
from llmproxy.dispatch.judge import Judge, explain, private_failure
from llmproxy.dispatch.meter import Meter
from llmproxy.dispatch.resolve import NOT_STORED, Resolver
from llmproxy.dispatch.retries import Retries
from llmproxy.dispatch.routing import Destination
from llmproxy.dispatch.services import Shared
from llmproxy.dispatch.split import Legs
from llmproxy.fleet.catalog import Resolution
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.body import BodyFacts, read_body
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.ids import new_id, session_id
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api, Route
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.editor import BodyEditor
from llmproxy.relay.endings import Endings
from llmproxy.relay.forwarding import Forwarded
from llmproxy.relay.headers import OF_OUR_ACCOUNT
from llmproxy.relay.intake import Body
from llmproxy.relay.query import implied_model, model_in
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.resume.buffers import Kept
from llmproxy.relay.resume.resume import Resume, as_cut
from llmproxy.relay.sending import Sender
from llmproxy.relay.sink import Sink
from llmproxy.relay.split.bodies import Bodies
from llmproxy.relay.split.legs import DecodeSide
from llmproxy.state.sessions import Binding, state_key
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.separation import cache_of, salt_for


class Call:
    # Each of these is set by its step of `serve`.
    _facts: BodyFacts
    _editor: BodyEditor
    _ticket: Ticket
    _fallbacks: Fallbacks | None
    _amendments: Amendments | None
    _meter: Meter
    _destination: Destination
    _sender: Sender
    _legs: Legs | None  # Only a pool with `split` has them.
    _lease: Lease
    _reader: Reader

    def __init__(
        self,
        shared: Shared,
        resolver: Resolver,
        client: Downstream,
        reply: ClientReply,
        route: Route,
        record: RequestRecord,
    ) -> None:
        self._shared = shared
        self._resolver = resolver
        self._routing = resolver.routing
        self._client = client
        self._reply = reply
        self._sink: Sink = reply
        self._route = route
        self._record = record
        self._body = Body(shared.intake, client)
        self._judge = Judge()
        self._key: ClientKey | None = None
        self._retries: Retries | None = None
        self._kept: Kept | None = None

    async def serve(self) -> None:
        try:
            self._authenticate()
            await self._read_body()
            await self._resolve_model()
            try:
                if self._key:
                    await self._meter.reserve(self._key, self._client)
                while True:
                    lease = await self._admit()  # This also filters, scores and picks.
                    try:
                        outcome = await self._attempt(lease)
                    except Refused as refusal:  # A pool that must split has no prefill server.
                        fallbacks = self._fallbacks if is_unavailable(refusal) else None
                        if fallbacks and await self._fall_back(fallbacks.take(is_down=True)):
                            continue
                        raise
                    if not await self._may_start_over(lease, outcome):
                        break
                if self._can_be_cut and not self._reply.can_start_over:
                    outcome = await self._resume_if_cut(lease, outcome)
                self._conclude(outcome)
            finally:
                self._settle()
        finally:
            self._release()

    def _authenticate(self) -> None:
        if key := self._shared.keyring.authenticate(self._client.headers):
            self._record.key_name = key.name
            self._shared.keyring.enter(key)
            self._key = key

    async def _read_body(self) -> None:
        body, workers, key_name = self._body, self._shared.workers, self._record.key_name
        await body.read(key_name)
        content_type = self._client.headers.get("Content-Type", "")
        self._facts = await workers.run(key_name, read_body, body.data, content_type, self._route)
        if self._client.method == "GET" and not body.data:
            self._facts.model = model_in(self._client.query)
            if not (self._facts.model or self._route.stored_response):
                self._facts.model = implied_model(self._routing.catalog, self._key)
        self._record.requested_model = self._facts.model
        self._editor = BodyEditor(body, self._client, self._facts, workers, key_name)

    async def _resolve_model(self) -> None:
        routing, headers, facts, record = self._routing, self._client.headers, self._facts, self._record
        session_header = routing.config.sessions.header
        given = session_id(headers, session_header)
        session = given or new_id()
        await self._resolver.catch_up(record.key_name, self._route, facts, given)
        self._ticket = self._resolver.resolve(
            record, self._route, headers, facts, self._key, session, not given
        )
        self._fallbacks = self._resolver.fallbacks(self._ticket.request, facts, self._key)
        self._client.own_headers += f"{session_header}: {session}\r\n"
        request = self._ticket.request
        if not self._fallbacks:
            facts.prompt.blocks = ()  # The request has its own, and these would be held until the reply ends.
        changes = restrictions(routing.config, self._route, facts, self._key)
        if request.model != facts.model:
            changes["model"] = request.model
        self._amendments = amendments_for(routing.config, self._route, facts, self._key)
        await self._edit(changes)
        if facts.has_media_ids and (cache := cache_of(routing.config.auth, self._key)):
            await self._editor.rename_media(partial(salt_for, cache))
        self._meter = Meter(self._shared.accounts, self._route, facts, request, record)
        await self._enter_pool()

    async def _edit(self, changes: dict[str, object]) -> None:
        """Makes these changes and those that the request's pool needs, in one pass."""
        if amendments := self._amendments:
            destination = self._routing.destinations[self._ticket.request.pool.name]
            changes |= amendments.changes_for(destination.is_external)
            self._sink = amendments.sink_for(self._reply)
        if changes:
            await self._editor.set_members(changes)

    async def _enter_pool(self) -> None:
        ticket, stream = self._ticket, self._facts.stream
        ticket.request.size = len(self._body.data)
        destination = self._destination = self._routing.destinations[ticket.request.pool.name]
        destination.budget.deposit(self._routing.config.retries.budget)
        self._retries = None
        self._reply.heartbeat_interval = destination.timeouts.commit
        if destination.is_external:
            self._reply.not_returned |= OF_OUR_ACCOUNT
        if stream:
            ticket.on_hold = self._reply.start_heartbeats
        must_be_read = stream or self._route.creates_response
        forwarded = Forwarded(self._client, self._record.id, self._key, must_be_read, destination.is_external)
        terms = self._facts.ending_terms
        has_ending = (terms or self._route.stored_response) and not destination.is_external
        self._sender = Sender(
            destination,
            forwarded,
            self._shared.watchdog,
            self._shared.pacer,
            self._has_somewhere_to_go,
            self._first_token,
            Endings(terms, self._shared.token_texts) if has_ending else None,
        )
        self._legs = self._new_legs(destination.pairing) if destination.pairing else None
        if self._legs:
            await self._legs.bodies.enter_pool()

    async def _admit(self) -> Lease:
        while self._fallbacks:
            try:
                return await self._admit_before_fallback(self._fallbacks)
            except Refused as refusal:
                if not (is_unavailable(refusal) and await self._fall_back(self._fallbacks.take())):
                    raise
        return await self._destination.gate.enter(self._ticket)

    async def _admit_before_fallback(self, fallbacks: Fallbacks) -> Lease:
        if not fallbacks.is_better_elsewhere:
            try:
                async with fallbacks.until_due():
                    return await self._destination.gate.enter(self._ticket)
            except TimeoutError:
                if self._ticket.lease:
                    return self._ticket.lease  # Its turn came in the same instant.
        raise Refused(503, "no_endpoint", "No endpoint can serve the model now.", retry_after=2)

    async def _attempt(self, lease: Lease) -> Outcome:
        """Makes one attempt at the whole reply."""
        self._begin_attempt(lease)
        if self._facts.stream:
            self._reply.start_heartbeats()
        if self._key and self._may_calibrate:
            self._meter.calibrate(self._shared.calibration, self._sender, lease, self._body.data)
        sending: Awaitable[Outcome]
        if self._legs:
            begin, send = partial(self._begin_attempt, lease), partial(self._send, lease)
            sending = self._legs.attempt(
                DecodeSide(lease, self._reply, self._sink, begin, send, self._fallbacks)
            )
        else:
            sending = self._send(lease, None, self._sink)
        return await self._judged(lease, sending, lambda each: self._meter.add(lease, self._reader, each))

    def _begin_attempt(self, lease: Lease, prefill_endpoint: str = "") -> None:
        # What a stored response says of its own past is no news of the endpoint that returns it.
        self._reader = reader_for(self._route.api if self._route.computes else Api.OTHER)
        self._reply.discard()
        self._reply.on_delivery = self._delivery_begins
        if self._routing.config.expose.endpoint_header:
            say_who_answers(self._reply, lease, self._ticket.request.model, prefill_endpoint, self._fallbacks)

    def _send(self, lease: Lease, edited: bytes | None, sink: Sink) -> Awaitable[Outcome]:
        """It is no coroutine, because that would hold the body until the reply has ended."""
        body = self._body
        message = self._sender.message(lease, edited or body.data, bool(edited) or body.is_changed)
        return self._sender.send(lease, message, self._reader, sink, self._facts.stream, self._fallbacks)

    async def _judged(
        self, lease: Lease, attempt: Awaitable[Outcome], meter: Callable[[Outcome], None]
    ) -> Outcome:
        """Runs an attempt, and meters and judges it however it ends."""
        self._lease = lease
        outcome = None
        try:
            outcome = await attempt
            return outcome
        finally:
            if outcome := outcome or self._sender.abandoned:
                meter(outcome)
                self._learn_from(lease, outcome)

    async def _may_start_over(self, lease: Lease, outcome: Outcome) -> bool:
        """Until its first token a request is retried, or falls back."""
        if self._reply.can_start_over:
            if (outcome.failure or outcome.status >= 400) and not self._retries:
                self._retries = self._new_retries()
            if (self._retries and self._retries.grant(lease, outcome)) or (
                self._fallbacks and await self._fall_back(await self._fallbacks.after(lease, outcome))
            ):
                self._reply.discard()
                return True
        if self._retries:
            self._retries.settle(outcome)
        return False

    async def _resume_if_cut(self, lease: Lease, outcome: Outcome) -> Outcome:
        """After its first token a stream can only be continued. Gives what the client's reply ends with."""
        if not (cut := as_cut(outcome, self._reader, self._route.api)):
            return outcome
        resume = self._new_resume()
        latest = cut
        while next_lease := await resume.next_lease(lease, latest):
            lease = next_lease
            latest = await self._judged(
                lease,
                resume.attempt(self._sender, lease),
                lambda each: self._meter.add_continuation(each, resume.output_tally()),
            )
        self._meter.take_ending(resume.ending)
        return resume.ending

    async def _fall_back(self, fallback: Resolution | None) -> bool:
        if fallback is None:
            return False
        self._ticket = self._resolver.redirect(self._ticket, fallback, self._facts, self._key)
        self._meter.follow(self._ticket.request)
        await self._edit({"model": self._ticket.request.model})
        await self._enter_pool()
        return True

    def _new_retries(self) -> Retries:
        destination = self._destination
        return Retries(
            self._routing.config.retries.attempts, destination.budget, destination.gate, self._ticket
        )

    def _new_legs(self, pairing: Pairing) -> Legs:
        bodies = Bodies(self._route.api, self._facts, self._editor)
        attempts = self._routing.config.retries.attempts
        sender = self._sender.for_prefills()
        return Legs(pairing, attempts, self._ticket, bodies, self._meter, sender, self._shared.clock)

    def _new_resume(self) -> Resume:
        destination = self._destination
        return Resume(
            destination.resume,
            self._route.api,
            self._kept,
            self._reader,
            self._reply,
            self._sink,
            destination.gate,
            self._ticket,
            self._new_retries,
            on_splice=partial(self._record_owner, NOT_STORED),
        )

    @property
    def _can_be_cut(self) -> bool:
        return self._facts.stream and self._route.generates

    @property
    def _may_calibrate(self) -> bool:
        metering = self._routing.config.metering
        if metering.exact or not metering.calibrate or self._destination.is_external:
            return False
        return lacks_usage(self._route, self._facts)

    def _has_somewhere_to_go(self) -> bool:
        if not self._reply.can_start_over and not (self._kept and self._kept.body):
            return False
        may_fall_back = self._fallbacks and self._reply.can_start_over and self._fallbacks.is_better_elsewhere
        return bool(may_fall_back) or self._destination.gate.has_ready(self._ticket)

    def _first_token(self, now: float) -> None:
        if self._route.computes:
            self._lease.first_token(now)
            self._record.attempts[-1].first_token = now - self._lease.started_at
            if self._record.first_token is None:
                self._record.first_token = now - self._record.started
            self._judge.convict_suspect()
            if self._legs:
                self._legs.request_was_served()

    def _delivery_begins(self) -> None:
        body = self._body.data
        self._body.drop()
        if self._can_be_cut and self._destination.resume.enabled:
            self._reader.transcript.is_wanted = True
            self._kept = self._shared.spare.keep(self._record.key_name, body, self._reader.transcript)
        self._record_owner(self._lease.endpoint.name)

    def _record_owner(self, endpoint: str) -> None:
        record, response_id = self._record, self._reader.id
        if response_id and self._route.creates_response and self._facts.stores:
            owner = Binding(record.model, record.pool, record.target, endpoint)
            key = state_key(record.key_name, response_id)
            self._shared.sessions.set_response_owner(key, owner, monotonic(), record.key_name)

    def _learn_from(self, lease: Lease, outcome: Outcome) -> None:
        record, failure, prompt = self._record, outcome.failure, self._facts.prompt
        if failure:
            record.attempts[-1].failure = failure
            if failure is Failure.CLIENT_LEFT and not self._reply.can_start_over:
                record.error = failure
        # A decode server that still waited for its prefill server is not why the client gave up.
        is_excused = failure is Failure.CLIENT_LEFT and lease.awaits_prefill
        if (failure or self._route.computes) and not is_excused:
            self._judge.judge(lease, outcome)
        if outcome.is_success and self._route.computes:
            usage = record.usage = outcome.usage
            lease.completed(usage.output if usage else 0)
            if usage and prompt.plain:
                lease.pool.token_length.observe(prompt.size, usage.prompt)
        elif not outcome.has_output and failure is not Failure.CLIENT_LEFT:
            lease.turned_down()
        lease.release()  # This lets the next waiter pick, so the verdict on health comes first.

    def _conclude(self, outcome: Outcome) -> None:
        if outcome.failure and (
            not self._reply.can_start_over or (outcome.is_whole and outcome.status < 500)
        ):
            self._record.error = outcome.failure
        if refusal := private_failure(self._lease, outcome):
            raise refusal
        if outcome.is_whole:
            if not self._reply.can_start_over and not self._facts.stream:
                # A body too large to hold gives its id only at its end.
                self._record_owner(self._lease.endpoint.name)
            self._reply.finish()
        elif outcome.failure is Failure.CLIENT_LEFT:
            self._client.cut()
        elif self._reply.can_start_over:
            raise explain(outcome)
        else:
            if outcome.failure is Failure.ABORTED:
                self._record_owner(NOT_STORED)  # Its server would give it out as completed.
            self._reply.fail(explain(outcome))
        self._record.message = self._reply.error_message or (outcome.error.message if outcome.error else "")

    def _settle(self) -> None:
        self._meter.settle(self._shared.background, self._destination.connector)
        if self._ticket.lease:
            self._ticket.lease.release()
        del self._sender  # It refers back to the call, and a cycle would wait for the collector.

    def _release(self) -> None:
        self._body.drop()
        if self._kept:
            self._kept.release()
        if self._key:
            self._shared.keyring.leave(self._key)
