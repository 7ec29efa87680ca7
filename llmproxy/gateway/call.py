"""One inference request, from its arrival to its record."""

import asyncio
from time import monotonic

from aiohttp import web

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey, Timeouts
from llmproxy.fleet.lease import Lease
from llmproxy.gateway import headers
from llmproxy.gateway.auth import Keyring
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.intake import Body, Intake
from llmproxy.gateway.outcomes import explain, judge
from llmproxy.gateway.relay import Relay
from llmproxy.gateway.resolve import Resolver
from llmproxy.gateway.retries import Attempts
from llmproxy.gateway.routing import Destination
from llmproxy.gateway.workers import Workers
from llmproxy.protocol.body import BodyFacts, read_body
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.rewrite import rewrite_model
from llmproxy.protocol.routes import Api, Route
from llmproxy.state.sessions import Binding, Sessions, state_key
from llmproxy.telemetry.records import RequestRecord
from llmproxy.upstream.failure import Failure

SHUTTING_DOWN = (503, "shutting_down", "The proxy is shutting down.", 1)


class Shared:
    """What all calls use, and a reload leaves in place."""

    def __init__(self, sessions: Sessions) -> None:
        self.sessions, self.keyring, self.intake, self.workers = sessions, Keyring(), Intake(), Workers()


class Call:
    stream: bool
    timeouts: Timeouts
    _facts: BodyFacts
    _destination: Destination
    _key: ClientKey | None = None
    _ticket: Ticket | None = None

    def __init__(
        self,
        shared: Shared,
        resolver: Resolver,
        http: web.BaseRequest,
        client: Downstream,
        route: Route,
        record: RequestRecord,
    ) -> None:
        self.client, self.route, self.not_returned = client, route, resolver.routing.not_returned
        self._shared, self._resolver, self._http, self._record = shared, resolver, http, record
        self._config = resolver.routing.config
        self._body = Body(shared.intake, self._config)
        self._content_type = http.headers.get("Content-Type", "")
        self.accept_encoding = http.headers.get("Accept-Encoding", "identity")

    async def serve(self) -> None:
        """The life of a request. `admit` also filters, scores and picks; a retry comes back in there."""
        try:
            self._authenticate()
            await self._read_body()
            ticket = await self._resolve_model()
            gate = self._destination.gate
            await gate.pre_schedule(ticket)
            attempts = Attempts(self._config.retries, self._destination.budget, gate, ticket)
            while not await self._relay(await gate.admit(ticket), attempts):
                pass
        finally:
            self._release()

    def _authenticate(self) -> None:
        if key := self._shared.keyring.authenticate(self._http.headers):
            self._record.key_name = key.name
            self._shared.keyring.enter(key)
            self._key = key

    async def _read_body(self) -> None:
        await self._body.read(self._http, self.client)
        self._facts = await self._shared.workers.run(
            read_body, self._body.data, self._content_type, self.route
        )
        self.stream = self._facts.stream

    async def _resolve_model(self) -> Ticket:
        name, facts, body, given = self._config.sessions.header, self._facts, self._body, self._http.headers
        sent = headers.session_id(given, name)
        session = sent or headers.new_uuid()
        if self._shared.sessions.is_shared:
            response = self.route.stored_response or facts.previous_response
            await self._shared.sessions.recall(self._record.key_name, sent, response)
        ticket = self._resolver.resolve(self._record, self.route, given, facts, self._key, session, not sent)
        self.client.own_headers += f"{name}: {session}\r\n".encode("utf-8", "surrogateescape")
        request = ticket.request
        if request.model != facts.model:
            body.data = await self._shared.workers.run(
                rewrite_model, body.data, self._content_type, request.model
            )
        request.size = len(body.data)
        self._destination = self._resolver.routing.destinations[request.pool.name]
        self._ticket, self.timeouts = ticket, self._destination.timeouts
        return ticket

    async def _relay(self, lease: Lease, attempts: Attempts) -> bool:
        """False when the attempt failed unseen by the client, and another is to follow."""
        endpoint, relay = lease.endpoint, Relay(self, lease, attempts.grant)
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
            attempts.succeeded()
        elif not relay.committed and relay.failure is not Failure.CLIENT_LEFT:
            if relay.declined or attempts.grant(relay.failure):
                return False
            raise explain(relay.failure, relay.detail)
        return True

    def _message(self, lease: Lease) -> list[bytes]:
        http, body, connector = self._http, self._body.data, self._destination.connector
        keyed = self._key or connector.authorization
        lines = headers.end_to_end(
            http.raw_headers, headers.NOT_FORWARDED_WITH_KEYS if keyed else headers.NOT_FORWARDED
        )
        # A stored response's id must be readable as it passes.
        accepted = "identity" if self.route.api is Api.RESPONSES else self.accept_encoding
        own = f"Accept-Encoding: {accepted}\r\nX-Request-Id: {self._record.id}\r\nVia: 1.1 llmproxy\r\n"
        if body or http.method == "POST":
            own += f"Content-Length: {len(body)}\r\n"
        _, mark, query = http.raw_path.partition("?")
        target = self.route.path + mark + query
        return [
            connector.head(
                lease.endpoint.spec, http.method, target, lines + own.encode("utf-8", "surrogateescape")
            ),
            body,
        ]

    def committing(self) -> bytes:
        self._body.drop()
        endpoint = self._record.endpoint
        if endpoint and self._config.expose.endpoint_header:
            return f"X-LLMProxy-Endpoint: {endpoint.name}\r\n".encode()
        return b""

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
        if relay.first_token_at:
            record.first_token = relay.first_token_at - record.started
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
        if self._ticket:
            self._ticket.release()
        if self._key:
            self._shared.keyring.leave(self._key)
