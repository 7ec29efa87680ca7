"""One inference request, from its arrival to its record."""

import asyncio
from time import monotonic

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey, Timeouts
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.gateway.auth import Keyring
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.headers import NOT_FORWARDED, NOT_FORWARDED_WITH_KEYS, end_to_end
from llmproxy.gateway.ids import session_id, uuids
from llmproxy.gateway.intake import Body, Intake
from llmproxy.gateway.outcomes import explain, judge
from llmproxy.gateway.relay import Relay
from llmproxy.gateway.resolve import Resolver
from llmproxy.gateway.retries import Attempts
from llmproxy.gateway.routing import Destination
from llmproxy.gateway.watchdog import Watchdog
from llmproxy.gateway.workers import Workers, is_costly
from llmproxy.protocol.body import BodyFacts, read_body
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.rewrite import rewrite_model
from llmproxy.protocol.routes import Route
from llmproxy.state.sessions import Binding, Sessions, state_key
from llmproxy.telemetry.records import RequestRecord
from llmproxy.upstream.failure import Failure

SHUTTING_DOWN = (503, "shutting_down", "The proxy is shutting down.", 1)


class Shared:
    """What all calls use, and a reload leaves in place."""

    def __init__(self, sessions: Sessions) -> None:
        self.sessions, self.keyring, self.workers = sessions, Keyring(), Workers()
        self.ids, self.watchdog = uuids(), Watchdog()
        self.intake = Intake(self.watchdog)


class Call:
    stream: bool
    timeouts: Timeouts
    _facts: BodyFacts
    _destination: Destination

    def __init__(
        self, shared: Shared, resolver: Resolver, client: Downstream, route: Route, record: RequestRecord
    ) -> None:
        self.client, self.route = client, route
        self.routing, self.watchdog = resolver.routing, shared.watchdog
        self._shared, self._resolver, self._record = shared, resolver, record
        self._body = Body(shared.intake, client)
        self._key: ClientKey | None = None
        self._ticket: Ticket | None = None
        self._attempts: Attempts | None = None

    async def serve(self) -> None:
        """The life of a request. `admit` also filters, scores and picks; a retry comes back in there."""
        try:
            self._authenticate()
            await self._read_body()
            ticket = await self._resolve_model()
            gate = self._destination.gate
            await gate.pre_schedule(ticket)
            while not await self._relay(await gate.admit(ticket)):
                pass
        finally:
            self._release()

    def _authenticate(self) -> None:
        if key := self._shared.keyring.authenticate(self.client.headers):
            self._record.key_name = key.name
            self._shared.keyring.enter(key)
            self._key = key

    async def _read_body(self) -> None:
        await self._body.read()
        data, content_type = self._body.data, self.client.headers.get("Content-Type", "")
        if is_costly(data):  # `run` would tell too, but at the price of a coroutine for every request
            self._facts = await self._shared.workers.run(read_body, data, content_type, self.route)
        else:
            self._facts = read_body(data, content_type, self.route)
        self.stream = self._facts.stream

    async def _resolve_model(self) -> Ticket:
        shared, routing, given = self._shared, self.routing, self.client.headers
        facts, body = self._facts, self._body
        sent = session_id(given, routing.session_header)
        session = sent or next(shared.ids)
        if shared.sessions.is_shared:
            response = self.route.stored_response or facts.previous_response
            await shared.sessions.recall(self._record.key_name, sent, response)
        ticket = self._resolver.resolve(self._record, self.route, given, facts, self._key, session, not sent)
        self.client.own_headers += f"{routing.session_header}: {session}\r\n"
        request = ticket.request
        facts.prompt.blocks = ()  # the request has its own, and these would be held until the reply ends
        if request.model != facts.model:
            content_type = given.get("Content-Type", "")
            body.data = await shared.workers.run(rewrite_model, body.data, content_type, request.model)
        request.size = len(body.data)
        destination = self._destination = routing.destinations[request.pool.name]
        destination.budget.deposit(routing.retry_share)
        self._ticket, self.timeouts = ticket, destination.timeouts
        return ticket

    async def _relay(self, lease: Lease) -> bool:
        """False when the attempt failed unseen by the client, and another is to follow."""
        endpoint, relay = lease.endpoint, Relay(self, lease)
        try:
            await relay.run(self._destination.connector, endpoint.spec, endpoint.url, self._message(lease))
        except asyncio.CancelledError:
            relay.client_left()
            if relay.committed and relay.failure is Failure.CLIENT_LEFT and self.client.connected:
                relay.cut(Refused(*SHUTTING_DOWN))
            raise
        finally:
            self._learn_from(relay, lease)
            lease.release()  # after the verdict on its health, since this lets the next waiter pick
        if relay.failure is None:
            if self._attempts:
                self._attempts.succeeded()
        elif not relay.committed and relay.failure is not Failure.CLIENT_LEFT:
            if relay.declined or self.grant_retry(relay.failure):
                return False
            raise explain(relay.failure, relay.detail)
        return True

    def _message(self, lease: Lease) -> list[bytes]:
        client, body, connector = self.client, self._body.data, self._destination.connector
        dropped = NOT_FORWARDED_WITH_KEYS if self._key or connector.authorization else NOT_FORWARDED
        # A stored response's id must be readable as it passes.
        accepted = "identity" if self.route.stores else client.headers.get("Accept-Encoding", "identity")
        length = f"Content-Length: {len(body)}\r\n" if body or client.method == "POST" else ""
        own = (
            f"Accept-Encoding: {accepted}\r\nX-Request-Id: {self._record.id}\r\nVia: 1.1 llmproxy\r\n{length}"
        )
        head = connector.head(lease.endpoint.spec, client.method, self.route.path + client.query, own)
        return [head + end_to_end(client.raw_headers, dropped) + b"\r\n", body]

    def grant_retry(self, failure: Failure) -> bool:
        if self._attempts is None:
            assert self._ticket is not None
            way = self._destination
            self._attempts = Attempts(self.routing.config.retries, way.budget, way.gate, self._ticket)
        return self._attempts.grant(failure)

    def has_alternative(self) -> bool:
        assert self._ticket is not None
        return self._destination.gate.has_ready(self._ticket)

    def committing(self, endpoint: Endpoint) -> None:
        self._body.drop()
        if self.routing.names_endpoint:
            self.client.own_headers += f"X-LLMProxy-Endpoint: {endpoint.name}\r\n"

    def first_token(self, now: float) -> None:
        self._record.first_token = now - self._record.started

    def response_created(self, response_id: str) -> None:
        record = self._record
        assert record.endpoint is not None
        owner = Binding(record.model, record.pool, record.target, record.endpoint.name)
        self._shared.sessions.set_response_owner(state_key(record.key_name, response_id), owner, monotonic())

    def _learn_from(self, relay: Relay, lease: Lease) -> None:
        record, failure, prompt = self._record, relay.failure, self._facts.prompt
        if failure:
            record.attempts[-1].failure = failure
            if relay.committed and relay.status < 500:
                record.error = failure
        if (failure or self.route.computes) and not relay.judged:
            judge(lease, relay.status, failure, relay.detail, relay.heard_at, monotonic())
        if failure is None and relay.status < 300 and self.route.computes:
            usage = record.usage = relay.usage()
            lease.completed(usage.output if usage else 0)
            if usage and prompt.plain:
                lease.pool.token_length.observe(prompt.size, usage.prompt)
        elif not relay.first_token_at and failure is not Failure.CLIENT_LEFT:
            lease.turned_down()

    def _release(self) -> None:
        self._body.drop()
        if self._ticket and self._ticket.lease:
            self._ticket.lease.release()
        if self._key:
            self._shared.keyring.leave(self._key)
