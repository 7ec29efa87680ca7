"""A relay: which path gets what, and how the relay stops."""

import asyncio
import logging
from itertools import count
from time import monotonic

from aiohttp import web

from llmproxy.clock import RunningClock
from llmproxy.contract import CLIENT_LEFT, Abort, Arrival, Page, RequestLine, Result, Settings
from llmproxy.protocol.batch_calls import find_address
from llmproxy.protocol.body import BodyFacts, read_body
from llmproxy.protocol.errors import Refused, internal_error, quoted, shutting_down
from llmproxy.protocol.ids import request_id
from llmproxy.protocol.keys import authenticate
from llmproxy.protocol.routes import MODELS_PATH, Api, Route, find_route
from llmproxy.relay.batches import BatchRequest
from llmproxy.relay.conversations import answer_from_storage, open_turn
from llmproxy.relay.cors import cors_headers
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.inbound import read_inbound
from llmproxy.relay.intake import Body
from llmproxy.relay.listener import AlreadySent, Listener
from llmproxy.relay.query import model_in
from llmproxy.relay.request import RelayedRequest
from llmproxy.relay.resources import Resources

log = logging.getLogger(__name__)

_PROBES = ("/health", "/livez", "/metrics")
_LOGGED_PATH = 200
_DRAIN_CHECK_INTERVAL = 0.05


class Relay:
    def __init__(self, clock: RunningClock) -> None:
        self.listener = Listener(self._handle)
        self.resources = Resources(clock)
        self._is_draining = False
        self._numbers = count(1)
        self._clients: set[Downstream] = set()
        self._requests: dict[int, RelayedRequest] = {}
        self._kept = AlreadySent(keep_alive=True)
        self._closing = AlreadySent(keep_alive=False)

    def configure(self, settings: Settings) -> None:
        self.resources.configure(settings)
        self.listener.request_timeout = settings.timeouts.request

    def held(self, number: int, pool: str, reply_headers: str) -> None:
        if request := self._requests.get(number):
            request.held(pool, reply_headers)

    def abort(self, number: int, abort: Abort) -> None:
        if request := self._requests.get(number):
            request.abort(abort)

    async def drain(self, grace: bool) -> None:
        """Returns when all requests have ended. With `grace`, load balancers first get time to notice.

        After that new connections get only the probes, so that a long drain is not taken for a hang. A
        request on a connection that was open before is still served, and that connection then closes.
        """
        self._is_draining = True
        timeouts = self.resources.settings.timeouts
        ends_at = monotonic() + timeouts.drain
        await asyncio.sleep(min(timeouts.grace, timeouts.drain) if grace else 0)
        self.listener.accepting = False
        while (self._clients or self.listener.has_unsent_bytes()) and monotonic() < ends_at:
            await asyncio.sleep(_DRAIN_CHECK_INTERVAL)

    async def close(self) -> None:
        """Whatever still runs ends with an error that its client can see."""
        self._is_draining = True
        handlers = [client.request.task for client in self._clients]
        for task in handlers:
            task.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
        await self.listener.shutdown(timeout=0.1)
        await self.resources.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        client = Downstream(request)
        connection = client.connection
        connection.begin_request()
        if self._is_draining:
            client.keep_alive = False
        route = find_route(client.path)
        if route is None and self._is_probe(client):
            await self._answer_probe(client)
        else:
            self._clients.add(client)
            try:
                await self._serve(client, route)
            finally:
                self._clients.discard(client)
        if client.hang_up_after_reply:
            connection.force_close()
        await connection.end_request(client.keep_alive)
        return self._kept if client.keep_alive else self._closing

    async def _serve(self, client: Downstream, route: Route | None) -> None:
        """However a request ends, it ends with one answer and one record."""
        resources = self.resources
        line, key_name = self._begin(client), ""
        body = request = error = turn = None
        try:
            if not client.connection.opened_in_time:
                raise shutting_down()
            if route is None or client.method not in route.methods or client.is_websocket_handshake:
                if (address := find_address(client.path)) is None:
                    await self._answer_locally(client, route.methods if route else ())
                elif client.method == "OPTIONS":
                    await self._answer_locally(client, ("GET", "POST", "DELETE"))
                else:
                    if (key_names := resources.settings.key_names) is not None:
                        key_name = authenticate(key_names, client.headers)
                    await BatchRequest(resources, client, address, key_name).serve()
                return
            if (key_names := resources.settings.key_names) is not None:
                key_name = authenticate(key_names, client.headers)
            client.connection.is_relaying = True
            body = Body(resources.intake, client, key_name)
            await body.read()
            if resources.settings.keeps_responses and route.api is Api.RESPONSES:
                if not route.stored_response:
                    turn = await open_turn(resources, client, route, body)
                elif await answer_from_storage(resources, client, route, key_name):
                    return
            facts = await self._read_facts(client, route, body)
            arrival = Arrival(next(self._numbers), line, client.path, client.headers, facts, len(body.data))
            request = RelayedRequest(resources, client, route, body, arrival, turn)
            self._requests[arrival.number] = request
            await request.serve()
        except Refused as refusal:
            error = refusal.with_traceback(None)
        except asyncio.CancelledError:
            error = shutting_down() if client.connected else None
            raise
        except Exception:
            log.exception("Request %s failed", line.id)
            error = internal_error()
        finally:
            if body:
                body.drop()
            if request:
                del self._requests[arrival.number]
                request.close(error)
            else:
                self._end_unopened(client, line, key_name, error)

    async def _read_facts(self, client: Downstream, route: Route, body: Body) -> BodyFacts:
        content_type = client.headers.get("Content-Type", "")
        facts = await self.resources.parsers.run(body.key_name, read_body, body.data, content_type, route)
        if client.method == "GET" and not body.data:
            facts.model = model_in(client.query)
        return facts

    def _end_unopened(
        self, client: Downstream, line: RequestLine, key_name: str, error: Refused | None
    ) -> None:
        if error:
            client.refuse(error)
        status = client.sent_status or CLIENT_LEFT
        result = Result(status, error.code, error.message) if error else Result(status)
        self.resources.dispatcher.log(line, key_name, result)

    def _begin(self, client: Downstream) -> RequestLine:
        settings = self.resources.settings
        name = request_id(client.headers)
        client.own_headers = f"X-Request-Id: {name}\r\n"
        if client.speaks_anthropic:
            client.own_headers += f"request-id: {name}\r\n"
        if settings.cors_origins:
            client.own_headers += cors_headers(settings, client.headers, client.method == "OPTIONS")
        inbound = read_inbound(client.request) if settings.is_traced else None
        path, address = client.path[:_LOGGED_PATH], client.connection.client_address
        return RequestLine(name, client.method, path, address, monotonic(), inbound)

    async def _answer_locally(self, client: Downstream, methods: tuple[str, ...]) -> None:
        if client.is_websocket_handshake:
            # At this status, coding agents that prefer a WebSocket fall back to HTTP.
            error = Refused(426, "websocket_not_supported", "This gateway has no WebSockets; use HTTP.")
            client.refuse(error, b"Upgrade: HTTP/1.1\r\nConnection: Upgrade\r\n")
            return
        path = client.path
        if path == MODELS_PATH or path.startswith(MODELS_PATH + "/"):
            methods = ("GET", "HEAD")
        if not methods:
            raise Refused(404, "unknown_route", f"There is no route {quoted(path)}.{_base_url_hint(path)}")
        allow = f"Allow: {', '.join(methods)}\r\n".encode()
        if client.method == "OPTIONS":
            client.send(204, "application/json", b"", allow)
        elif client.method not in methods:
            client.refuse(Refused(405, "method_not_allowed", f"Use {' or '.join(methods)} here."), allow)
        else:
            await self._send_page(client)

    def _is_probe(self, client: Downstream) -> bool:
        is_hidden = client.path == "/metrics" and not self.resources.settings.exposes_metrics
        return client.path in _PROBES and client.method in ("GET", "HEAD") and not is_hidden

    async def _answer_probe(self, client: Downstream) -> None:
        """The dispatcher answers even `/livez`, because a gateway whose dispatcher hangs is not alive."""
        try:
            await self._send_page(client)
        except Refused as error:
            client.refuse(error)

    async def _send_page(self, client: Downstream) -> None:
        page = await self.resources.dispatcher.page(client.path, client.headers)
        if not isinstance(page, Page):
            raise page.error()
        client.send(*page)


def _base_url_hint(path: str) -> str:
    if path == "/models" or find_route("/v1" + path):
        return " An OpenAI base_url ends in /v1."
    return " An Anthropic base_url does not end in /v1." if path.startswith("/v1/v1/messages") else ""
