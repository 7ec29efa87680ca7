"""The client-facing listener: which path gets what, and how every request ends."""

import asyncio
import logging
from urllib.parse import unquote

import orjson
from aiohttp import web

from llmproxy.clock import RunningClock
from llmproxy.config.schema import Auth
from llmproxy.dispatch.call import Call
from llmproxy.dispatch.keyring import key_digest, presented_keys
from llmproxy.dispatch.resolve import Resolver
from llmproxy.dispatch.routing import Routing
from llmproxy.dispatch.services import Shared
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.ids import request_id
from llmproxy.protocol.routes import find_route
from llmproxy.relay.cors import cors_headers
from llmproxy.relay.downstream import AlreadySent, Downstream
from llmproxy.relay.inbound import read_inbound
from llmproxy.relay.listener import Listener
from llmproxy.relay.reply import ClientReply
from llmproxy.state.sessions import Sessions
from llmproxy.tasks import Tasks
from llmproxy.telemetry import metrics
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import CLIENT_LEFT, RequestRecord
from llmproxy.tenants.accounts import Accounts

log = logging.getLogger(__name__)

_JSON = "application/json"
_MODELS = "/v1/models"
_PROBES = ("/health", "/livez", "/metrics")
_LOGGED_PATH = 200


class Gateway:
    resolver: Resolver

    def __init__(
        self, sessions: Sessions, accounts: Accounts, recorder: Recorder, clock: RunningClock
    ) -> None:
        self._shared = Shared(sessions, accounts, clock, recorder.counts.add_tokens)
        self._recorder = recorder
        self.keyring = self._shared.keyring
        self.accounts = accounts
        self.server = Listener(self._handle)
        self.ready = asyncio.Event()  # Discovery and the first poll were tried.
        self.draining = False
        self._running: set[Downstream] = set()
        self._kept = AlreadySent(keep_alive=True)
        self._closing = AlreadySent(keep_alive=False)
        self._tasks = Tasks()
        self._tasks.keep_running(self._shared.watchdog.run)
        self._tasks.keep_running(self._shared.pacer.run)

    def stop_accepting(self) -> None:
        """New connections then get only the probes, so that a long drain is not taken for a hang.

        A request on a connection that was open before is still served, and that connection then closes.
        """
        self.server.accepting = False

    def admit_by(self, auth: Auth) -> None:
        self.keyring.configure(auth)
        self.accounts.configure(auth)

    def route_by(self, routing: Routing) -> None:
        self.resolver = Resolver(routing, self._shared.sessions)
        self.admit_by(routing.config.auth)
        self._shared.intake.configure(routing.config)
        self.server.request_timeout = routing.config.timeouts.request

    @property
    def busy(self) -> bool:
        return bool(self._running) or self.server.has_unsent_bytes()

    async def close(self) -> None:
        """Whatever still runs ends with an error that its client can see."""
        handlers = [client.request.task for client in self._running]
        for task in handlers:
            task.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
        await self.server.shutdown(timeout=0.1)
        await self._tasks.close()
        await self._shared.calibration.close()
        await self._shared.background.close()
        self._shared.workers.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        client = Downstream(request)
        client.connection.begin_request()
        if self.draining:
            client.keep_alive = False
        if not (client.path in _PROBES and await self._probe(client)):
            await self._serve(client)
        if client.hang_up_after_reply:
            client.connection.force_close()
        await client.connection.end_request(client.keep_alive)
        return self._kept if client.keep_alive else self._closing

    async def _serve(self, client: Downstream) -> None:
        """However a request ends, it ends here, with one answer and one record."""
        record = self._new_record(client)
        route, reply = find_route(client.path), None
        self._running.add(client)
        try:
            if not self.ready.is_set():
                await self.ready.wait()
            if not client.connection.opened_in_time:
                raise _shutting_down()
            if route and client.method in route.methods and not _is_websocket_handshake(client):
                self._recorder.recent.add(record)
                client.connection.is_relaying = True
                reply = ClientReply(client, route, self.resolver.routing.not_returned, self._shared.watchdog)
                await Call(self._shared, self.resolver, client, reply, route, record).serve()
            else:
                self._answer_locally(client, route.methods if route else ())
        except Refused as error:
            _fail(client, reply, record, error)
        except asyncio.CancelledError:
            if client.connected:
                _fail(client, reply, record, _shutting_down())
            raise
        except Exception:
            log.exception("Request %s failed", record.id)
            _fail(client, reply, record, Refused(500, "internal_error", "The proxy failed; see its log."))
        finally:
            if reply:
                reply.close()
            self._running.discard(client)
            record.status = client.sent_status or CLIENT_LEFT
            self._recorder.ended(record)

    def _new_record(self, client: Downstream) -> RequestRecord:
        config = self.resolver.routing.config
        record = RequestRecord(request_id(client.headers), client.method, client.path[:_LOGGED_PATH])
        client.own_headers = f"X-Request-Id: {record.id}\r\n"
        if client.speaks_anthropic:
            client.own_headers += f"request-id: {record.id}\r\n"
        if config.tracing:
            record.inbound = read_inbound(client.request)
        if config.cors.origins:
            client.own_headers += cors_headers(config, client.headers, client.method == "OPTIONS")
        return record

    def _answer_locally(self, client: Downstream, methods: tuple[str, ...]) -> None:
        if _is_websocket_handshake(client):
            # At this status, coding agents that prefer a WebSocket fall back to HTTP.
            error = Refused(426, "websocket_not_supported", "This gateway has no WebSockets; use HTTP.")
            client.refuse(error, b"Upgrade: HTTP/1.1\r\nConnection: Upgrade\r\n")
            return
        path = client.path
        models = path == _MODELS or path.startswith(_MODELS + "/")
        methods = ("GET", "HEAD") if models else methods
        if not methods:
            raise Refused(404, "unknown_route", f"There is no route {quoted(path)}.{_base_url_hint(path)}")
        allow = f"Allow: {', '.join(methods)}\r\n".encode()
        if client.method == "OPTIONS":
            client.send(204, _JSON, b"", allow)
        elif client.method not in methods:
            client.refuse(Refused(405, "method_not_allowed", f"Use {' or '.join(methods)} here."), allow)
        else:
            client.send(200, _JSON, self._models(client, unquote(path[len(_MODELS) + 1 :])))

    def _models(self, client: Downstream, name: str) -> bytes:
        key, catalog = self.keyring.authenticate(client.headers), self.resolver.routing.catalog
        allowed = key.models if key else None
        entries = catalog.entries(allowed)
        if name and name not in entries:
            raise catalog.not_found(name, allowed)
        return orjson.dumps(entries[name] if name else {"object": "list", "data": list(entries.values())})

    async def _probe(self, client: Downstream) -> bool:
        """Answers a probe, or gives False if this is no probe after all."""
        path, hidden = client.path, not self.resolver.routing.config.expose.metrics
        if client.method not in ("GET", "HEAD") or (path == "/metrics" and hidden):
            return False
        if path == "/metrics":
            client.send(200, metrics.CONTENT_TYPE, await self._metrics(client))
        elif path == "/livez" or (self.ready.is_set() and not self.draining):
            client.send(200, _JSON, b'{"status":"ok"}')
        else:
            client.send(503, _JSON, orjson.dumps({"status": "draining" if self.draining else "starting"}))
        return True

    async def _metrics(self, client: Downstream) -> bytes:
        """The client keys' names and use are only for a caller who has the admin key."""
        admin_key = self.resolver.routing.config.admin.key
        presented = map(key_digest, presented_keys(client.headers))
        if self.keyring.is_open or (admin_key and key_digest(admin_key.get_secret_value()) in presented):
            return await self._recorder.render_metrics()
        return await self._recorder.render_anonymous_metrics()


def _base_url_hint(path: str) -> str:
    if path == "/models" or find_route("/v1" + path):
        return " An OpenAI base_url ends in /v1."
    return " An Anthropic base_url does not end in /v1." if path.startswith("/v1/v1/messages") else ""


def _is_websocket_handshake(client: Downstream) -> bool:
    return client.offers_websocket and client.method == "GET"


def _shutting_down() -> Refused:
    return Refused(503, "shutting_down", "The proxy is shutting down.", retry_after=1)


def _fail(client: Downstream, reply: ClientReply | None, record: RequestRecord, error: Refused) -> None:
    record.error = error.code
    record.message = error.message
    if reply:
        reply.fail(error)
    else:
        client.refuse(error)
