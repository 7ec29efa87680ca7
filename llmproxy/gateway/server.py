"""The client-facing listener: which path gets what, and how every request ends."""

import asyncio
import logging
from urllib.parse import unquote

import orjson
from aiohttp import web

from llmproxy.gateway.call import SHUTTING_DOWN, Call, Shared
from llmproxy.gateway.cors import cors_headers
from llmproxy.gateway.downstream import Downstream, HttpServer
from llmproxy.gateway.headers import request_id
from llmproxy.gateway.resolve import Resolver
from llmproxy.gateway.routing import Routing
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.routes import find_route
from llmproxy.state.sessions import Sessions
from llmproxy.telemetry import metrics
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import RequestRecord

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_JSON = "application/json"
_MODELS = "/v1/models"
_PROBES = ("/health", "/livez", "/metrics")
_LOGGED_PATH = 200


class Gateway:
    resolver: Resolver

    def __init__(self, sessions: Sessions, recorder: Recorder) -> None:
        self._shared, self._recorder = Shared(sessions), recorder
        self.server = HttpServer(self._handle)
        self.ready = asyncio.Event()  # discovery and the first poll were tried
        self.draining = False
        # Once False the listener stays open only for `/livez`, so that a long drain is not killed.
        self.accepting = True
        self._running: set[asyncio.Task[None]] = set()

    def route_by(self, routing: Routing) -> None:
        self.resolver = Resolver(routing, self._shared.sessions)
        self._shared.keyring.configure(routing.config.auth)
        self.server.request_timeout = routing.config.timeouts.request

    @property
    def busy(self) -> bool:
        return bool(self._running) or self.server.has_unsent_bytes()

    async def close(self) -> None:
        """Whatever still runs ends with an error that its client can see."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self.server.shutdown(timeout=0.1)
        self._shared.workers.close()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        client, config = Downstream(http, keep_alive=not self.draining), self.resolver.routing.config
        path = http.raw_path.partition("?")[0] if http.raw_path[:1] == "/" else http.rel_url.raw_path
        if (
            path in _PROBES
            and http.method in ("GET", "HEAD")
            and (path != "/metrics" or config.expose.metrics)
        ):
            await self._probe(path, client)
            return client
        record = RequestRecord(request_id(http.headers), http.method, path[:_LOGGED_PATH])
        client.own_headers = f"X-Request-Id: {record.id}\r\n".encode()
        if config.tracing:
            record.traceparent = http.headers.get("traceparent", "")[:_LOGGED_PATH]
        if config.cors.origins:
            client.own_headers += cors_headers(config, http.headers, preflight=http.method == "OPTIONS")
        await self._serve(http, client, path, record)
        return client

    async def _serve(
        self, http: web.BaseRequest, client: Downstream, path: str, record: RequestRecord
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            if not self.ready.is_set():
                await self.ready.wait()
            if not self.accepting:
                raise Refused(*SHUTTING_DOWN)
            route = find_route(path)
            if route and http.method in route.methods:
                self._recorder.recent.add(record)
                await Call(self._shared, self.resolver, http, client, route, record).serve()
            else:
                self._answer_locally(http, client, path, route.methods if route else ())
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
            self._running.discard(task)
            record.status = client.sent_status or CLIENT_LEFT
            self._recorder.ended(record)

    def _answer_locally(
        self, http: web.BaseRequest, client: Downstream, path: str, methods: tuple[str, ...]
    ) -> None:
        models = path == _MODELS or path.startswith(_MODELS + "/")
        methods = ("GET", "HEAD") if models else methods
        if not methods:
            hint = "" if path.startswith("/v1/") else " An OpenAI base_url ends in /v1."
            raise Refused(404, "unknown_route", f"There is no route {quoted(path)}.{hint}")
        allow = f"Allow: {', '.join(methods)}\r\n".encode()
        if http.method == "OPTIONS":
            client.send(204, _JSON, b"", allow)
        elif http.method not in methods:
            client.refuse(Refused(405, "method_not_allowed", f"Use {' or '.join(methods)} here."), allow)
        else:
            client.send(200, _JSON, self._models(http, unquote(path[len(_MODELS) + 1 :])))

    def _models(self, http: web.BaseRequest, name: str) -> bytes:
        key, catalog = self._shared.keyring.authenticate(http.headers), self.resolver.routing.catalog
        allowed = key.models if key else None
        entries = catalog.entries(allowed)
        if name and name not in entries:
            raise catalog.not_found(name, allowed)
        return orjson.dumps(entries[name] if name else {"object": "list", "data": list(entries.values())})

    async def _probe(self, path: str, client: Downstream) -> None:
        if path == "/metrics":
            client.send(200, metrics.CONTENT_TYPE, await self._recorder.page.render())
        elif path == "/livez" or (self.ready.is_set() and not self.draining):
            client.send(200, _JSON, b'{"status":"ok"}')
        else:
            client.send(503, _JSON, orjson.dumps({"status": "draining" if self.draining else "starting"}))


def _fail(client: Downstream, record: RequestRecord, error: Refused) -> None:
    record.error = error.code
    if client.sent_status:
        client.cut(b"")
    else:
        client.refuse(error)
