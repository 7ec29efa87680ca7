"""The client-facing listener: which path gets what, and how every request ends."""

import asyncio
import logging
from urllib.parse import unquote

import orjson

from llmproxy.gateway.call import SHUTTING_DOWN, Call, Shared
from llmproxy.gateway.cors import cors_headers
from llmproxy.gateway.downstream import Downstream, HttpServer
from llmproxy.gateway.ids import REQUEST_ID
from llmproxy.gateway.resolve import Resolver
from llmproxy.gateway.routing import Routing
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.routes import find_route
from llmproxy.state.sessions import Sessions
from llmproxy.tasks import Tasks
from llmproxy.telemetry import metrics
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import CLIENT_LEFT, RequestRecord

log = logging.getLogger(__name__)

_JSON = "application/json"
_MODELS = "/v1/models"
_PROBES = ("/health", "/livez", "/metrics")
_LOGGED_PATH = 200


class Gateway:
    resolver: Resolver

    def __init__(self, sessions: Sessions, recorder: Recorder) -> None:
        self._shared, self._recorder = Shared(sessions), recorder
        self.keyring = self._shared.keyring
        self.server = HttpServer(self._handle)
        self.ready = asyncio.Event()  # discovery and the first poll were tried
        self.draining = False
        # Once False the listener stays open only for `/livez`, so that a long drain is not killed.
        self.accepting = True
        self._running: set[Downstream] = set()
        self._tasks = Tasks()
        self._tasks.keep_running(self._shared.watchdog.run)

    def route_by(self, routing: Routing) -> None:
        self.resolver = Resolver(routing, self._shared.sessions)
        self.keyring.configure(routing.config.auth)
        self._shared.intake.configure(routing.config)
        self.server.request_timeout = routing.config.timeouts.request

    @property
    def busy(self) -> bool:
        return bool(self._running) or self.server.has_unsent_bytes()

    async def close(self) -> None:
        """Whatever still runs ends with an error that its client can see."""
        handlers = [task for client in self._running if (task := client.task)]
        for task in handlers:
            task.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
        await self.server.shutdown(timeout=0.1)
        await self._tasks.close()
        self._shared.workers.close()

    async def _handle(self, client: Downstream) -> None:
        routing, path = self.resolver.routing, client.path
        if self.draining:
            client.keep_alive = False
        route = find_route(path)
        if not route and path in _PROBES and await self._probe(client):
            return
        given = client.headers.get("X-Request-Id")
        request_id = given if given and REQUEST_ID.fullmatch(given) else next(self._shared.ids)
        record = RequestRecord(request_id, client.method, path[:_LOGGED_PATH])
        client.own_headers = f"X-Request-Id: {request_id}\r\n"
        if routing.traces:
            record.traceparent = client.headers.get("traceparent", "")[:_LOGGED_PATH]
        if routing.allows_origins:
            client.own_headers += cors_headers(routing.config, client.headers, client.method == "OPTIONS")
        self._running.add(client)
        try:
            if not self.ready.is_set():
                await self.ready.wait()
            if not self.accepting:
                raise Refused(*SHUTTING_DOWN)
            if route and client.method in route.methods:
                self._recorder.recent.add(record)
                await Call(self._shared, self.resolver, client, route, record).serve()
            else:
                self._answer_locally(client, route.methods if route else ())
        except Refused as error:
            _fail(client, record, error)
        except asyncio.CancelledError:
            if client.connected or (self.draining and record.error):
                _fail(client, record, Refused(*SHUTTING_DOWN))
            raise
        except Exception:
            log.exception("Request %s failed", record.id)
            _fail(client, record, Refused(500, "internal_error", "The proxy failed; see its log."))
        finally:
            self._running.discard(client)
            record.status = client.sent_status or CLIENT_LEFT
            self._recorder.ended(record)

    def _answer_locally(self, client: Downstream, methods: tuple[str, ...]) -> None:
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
        """False when this is no probe after all."""
        path, hidden = client.path, not self.resolver.routing.config.expose.metrics
        if client.method not in ("GET", "HEAD") or (path == "/metrics" and hidden):
            return False
        if path == "/metrics":
            client.send(200, metrics.CONTENT_TYPE, await self._recorder.page.render())
        elif path == "/livez" or (self.ready.is_set() and not self.draining):
            client.send(200, _JSON, b'{"status":"ok"}')
        else:
            client.send(503, _JSON, orjson.dumps({"status": "draining" if self.draining else "starting"}))
        return True


def _base_url_hint(path: str) -> str:
    if path == "/models" or find_route("/v1" + path):
        return " An OpenAI base_url ends in /v1."
    return " An Anthropic base_url does not end in /v1." if path.startswith("/v1/v1/messages") else ""


def _fail(client: Downstream, record: RequestRecord, error: Refused) -> None:
    record.error = error.code
    if client.sent_status:
        client.cut(b"")
    else:
        client.refuse(error)
