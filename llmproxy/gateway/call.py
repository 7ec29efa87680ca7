"""The life of one inference request, from its arrival to its record."""

import asyncio

from llmproxy.admission.ticket import Ticket
from llmproxy.clock import RunningClock
from llmproxy.config.schema import ClientKey
from llmproxy.fleet.lease import Lease
from llmproxy.gateway.amendments import WithoutUsage, amendments, must_ask_for_usage
from llmproxy.gateway.attempt import Attempt, Outcome
from llmproxy.gateway.auth import Keyring, may_raise_priority
from llmproxy.gateway.deadlines import Deadlines
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.forwarding import Forwarded
from llmproxy.gateway.ids import new_id, session_id
from llmproxy.gateway.intake import Body, Intake
from llmproxy.gateway.judge import Judge, explain
from llmproxy.gateway.meter import Meter
from llmproxy.gateway.reply import ClientReply
from llmproxy.gateway.resolve import Resolver
from llmproxy.gateway.retries import Retries
from llmproxy.gateway.routing import Destination
from llmproxy.gateway.watchdog import Watchdog
from llmproxy.gateway.workers import Workers
from llmproxy.protocol.body import BodyFacts, read_body
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.rewrite import edit_members, rewrite_model
from llmproxy.protocol.routes import Api, Route
from llmproxy.state.sessions import Binding, Sessions
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.accounts import Accounts
from llmproxy.upstream.failure import Failure


class Shared:
    """What all calls use, and a reload leaves in place."""

    def __init__(self, sessions: Sessions, accounts: Accounts, clock: RunningClock) -> None:
        self.sessions = sessions
        self.accounts = accounts
        self.keyring = Keyring()
        self.workers = Workers()
        self.watchdog = Watchdog(clock)
        self.intake = Intake(self.watchdog)


class Call:
    # Each of these is set by its step of `serve`.
    _facts: BodyFacts
    _ticket: Ticket
    _destination: Destination
    _meter: Meter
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
        self._route = route
        self._record = record
        self._body = Body(shared.intake, client)
        self._judge = Judge()
        self._key: ClientKey | None = None

    async def serve(self) -> None:
        try:
            self._authenticate()
            await self._read_body()
            await self._resolve_model()
            await self._reserve()
            gate, ticket = self._destination.gate, self._ticket
            await gate.pre_schedule(ticket)
            retries = Retries(self._routing.config.retries.attempts, self._destination.budget, gate, ticket)
            while True:
                lease = await gate.admit(ticket)  # This also filters, scores and picks.
                outcome = await self._attempt(lease)
                if not (self._reply.can_start_over and retries.grant(lease, outcome)):
                    break
                self._reply.discard()
            retries.settle(outcome)
            self._conclude(outcome)
        finally:
            self._release()

    def _authenticate(self) -> None:
        if key := self._shared.keyring.authenticate(self._client.headers):
            self._record.key_name = key.name
            self._shared.keyring.enter(key)
            self._key = key

    async def _read_body(self) -> None:
        await self._body.read()
        content_type = self._client.headers.get("Content-Type", "")
        self._facts = await self._shared.workers.run(read_body, self._body.data, content_type, self._route)

    async def _resolve_model(self) -> None:
        routing, headers, facts, record = self._routing, self._client.headers, self._facts, self._record
        session_header = routing.config.sessions.header
        given = session_id(headers, session_header)
        session = given or new_id()
        if self._shared.sessions.is_shared:
            response = self._route.stored_response or facts.previous_response
            await self._shared.sessions.recall(record.key_name, given, response)
        self._ticket = self._resolver.resolve(
            record, self._route, headers, facts, self._key, session, not given
        )
        self._client.own_headers += f"{session_header}: {session}\r\n"
        request, body, workers = self._ticket.request, self._body, self._shared.workers
        facts.prompt.blocks = ()  # The request has its own, and these would be held until the reply ends.
        if request.model != facts.model:
            content_type = headers.get("Content-Type", "")
            body.replace(await workers.run(rewrite_model, body.data, content_type, request.model))
        if facts.chosen_id and await self._resolver.owners.is_taken(facts.chosen_id, record.key_name):
            # The engine would overwrite the other key's response. This one gets a fresh id instead.
            body.replace(await workers.run(edit_members, body.data, {"request_id": None}))
        if (facts.priority or 0) < 0 and not may_raise_priority(self._key):
            body.replace(await workers.run(edit_members, body.data, {"priority": 0}))
        if members := amendments(routing.config, self._route, facts, self._key):
            body.replace(await workers.run(edit_members, body.data, members))
        request.size = len(body.data)
        self._destination = routing.destinations[request.pool.name]
        self._destination.budget.deposit(routing.config.retries.budget)
        self._reply.heartbeat_interval = self._destination.timeouts.commit
        if facts.stream:
            self._ticket.on_hold = self._reply.start_heartbeats

    async def _reserve(self) -> None:
        self._meter = Meter(
            self._shared.accounts, self._route, self._facts, self._ticket.request, self._record
        )
        if self._key:
            await self._meter.reserve(self._key, self._client)

    async def _attempt(self, lease: Lease) -> Outcome:
        """Makes one attempt and judges it, however it ends."""
        destination, reply, route, stream = self._destination, self._reply, self._route, self._facts.stream
        self._lease = lease
        # What a stored response says of its own past is no news of the endpoint that returns it.
        self._reader = reader_for(route.api if route.computes else Api.OTHER)
        reply.on_delivery = self._delivery_begins
        if self._routing.config.expose.endpoint_header:
            reply.attempt_headers = f"X-LLMProxy-Endpoint: {lease.endpoint.name}\r\n"
        if stream:
            reply.start_heartbeats()
        deadlines = Deadlines(destination.timeouts, stream, self._has_somewhere_to_go)
        sink = WithoutUsage(reply) if must_ask_for_usage(self._routing.config, route, self._facts) else reply
        attempt = Attempt(lease, self._reader, sink, deadlines, self._shared.watchdog, self._first_token)
        forwarded = Forwarded(self._client, self._record.id, self._key, stream or route.creates_response)
        message = forwarded.message(
            destination.connector, lease.endpoint.spec, self._body.data, self._body.is_changed
        )
        try:
            outcome = await attempt.run(destination.connector, message)
        except asyncio.CancelledError:
            self._learn_from(lease, attempt.abandon())
            raise
        self._learn_from(lease, outcome)
        return outcome

    def _has_somewhere_to_go(self) -> bool:
        return self._destination.gate.has_ready(self._ticket)

    def _first_token(self, now: float) -> None:
        if self._route.computes:
            self._lease.first_token(now)
            self._record.first_token = now - self._record.started
            self._judge.convict_suspect()

    def _delivery_begins(self) -> None:
        self._body.drop()
        self._record_owner()

    def _record_owner(self) -> None:
        record, response_id = self._record, self._reader.id
        if response_id and self._route.creates_response and self._facts.stores:
            owner = Binding(record.model, record.pool, record.target, self._lease.endpoint.name)
            self._resolver.owners.record(
                response_id, record.key_name, owner, response_id == self._facts.chosen_id
            )

    def _learn_from(self, lease: Lease, outcome: Outcome) -> None:
        record, failure, prompt = self._record, outcome.failure, self._facts.prompt
        self._meter.add(lease, self._reader, outcome)
        if failure:
            record.attempts[-1].failure = failure
            if not self._reply.can_start_over:
                record.error = failure
        if failure or self._route.computes:
            self._judge.judge(lease, outcome)
        if failure is None and outcome.status < 300 and not outcome.error and self._route.computes:
            usage = record.usage = outcome.usage
            lease.completed(usage.output if usage else 0)
            if usage and prompt.plain:
                lease.pool.token_length.observe(prompt.size, usage.prompt)
        elif not outcome.has_output and failure is not Failure.CLIENT_LEFT:
            lease.turned_down()
        lease.release()  # This lets the next waiter pick, so the verdict on health comes first.

    def _conclude(self, outcome: Outcome) -> None:
        if outcome.is_whole:
            if outcome.failure and outcome.status < 500:
                self._record.error = outcome.failure
            if not self._reply.can_start_over and not self._facts.stream:
                self._record_owner()  # A body too large to hold gives its id only at its end.
            self._reply.finish()
        elif outcome.failure is Failure.CLIENT_LEFT:
            self._client.cut()
        elif self._reply.can_start_over:
            raise explain(outcome)
        else:
            self._reply.fail(explain(outcome))

    def _release(self) -> None:
        self._body.drop()
        if hasattr(self, "_meter"):
            self._meter.settle()
        if hasattr(self, "_ticket") and self._ticket.lease:
            self._ticket.lease.release()
        if self._key:
            self._shared.keyring.leave(self._key)
