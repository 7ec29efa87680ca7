"""The routes under /api, and /metrics."""

import asyncio
import time
from collections.abc import Mapping

import orjson
from aiohttp import web

from llmproxy import __version__
from llmproxy.admin import fleet
from llmproxy.admin.dry_run import dry_run
from llmproxy.admin.key_entries import MAX_ENTRY_BYTES
from llmproxy.admin.operations import Operations
from llmproxy.admin.registrations import MAX_REGISTRATION_BYTES, read_registration
from llmproxy.admin.usage import usage_report
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.protocol.body import read_body
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.routes import find_route
from llmproxy.relay.parser_pool import ParserPool
from llmproxy.telemetry import metrics
from llmproxy.telemetry.recorder import Recorder

_LISTED_DECISIONS = 50
_LISTED_FAILURES = 100
_FAILURES_ON_DASHBOARD = 20
# Each holds a body of up to limits.max_body.
_DRY_RUNS_AT_ONCE = 2
_DRY_RUN = "/api/explain"
KEYS = "/api/keys"


def is_change(request: web.Request) -> bool:
    """Every route counts as one unless it is known only to read, so that a new route is guarded too."""
    has_route = request.match_info.http_exception is None
    return has_route and request.method not in ("GET", "HEAD") and request.path != _DRY_RUN


class Api:
    def __init__(self, dispatcher: Dispatcher, recorder: Recorder, operations: Operations) -> None:
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._operations = operations
        self.workers = ParserPool()
        self._dry_runs = asyncio.Semaphore(_DRY_RUNS_AT_ONCE)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._metrics),
            web.get("/api/endpoints", self._endpoints),
            web.post("/api/endpoints", self._register),
            web.delete("/api/endpoints", self._unregister),
            web.post("/api/{action:drain|restore}", self._hold),
            web.get("/api/decisions", self._decisions),
            web.get("/api/decisions/{id:.*}", self._decision),
            web.post(_DRY_RUN, self._explain),
            web.get("/api/usage", self._usage),
            web.get(KEYS, self._keys),
            web.post(KEYS, self._make_key),
            web.delete(KEYS, self._revoke_key),
            web.get("/dashboard/state", self._dashboard_state),
        ]

    async def _metrics(self, _: web.Request) -> web.Response:
        page = await self._recorder.render_metrics()
        return web.Response(body=page, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _endpoints(self, _: web.Request) -> web.Response:
        return _json(await self._operations.fleet.describe())

    async def _register(self, request: web.Request) -> web.Response:
        body = await self._body(request, MAX_REGISTRATION_BYTES, "the most for a registration")
        pool, spec = read_registration(body, request.query.get("pool", ""))
        return _json(self._operations.with_unsaved(await self._operations.registrations.add(pool, spec)))

    async def _unregister(self, request: web.Request) -> web.Response:
        removed = await self._operations.registrations.remove(*_named_endpoint(request.query))
        # Its drain would lapse in a moment, but the next job on that port may register sooner.
        await self._operations.drains.forget(removed["pool"], removed["url"])
        return _json(self._operations.with_unsaved(removed))

    async def _hold(self, request: web.Request) -> web.Response:
        operations = self._operations
        pool, endpoint = fleet.find_endpoint(operations.pools, *_named_endpoint(request.query))
        await operations.drains.set(pool, endpoint, request.match_info["action"] == "drain")
        return _json(operations.with_unsaved(await operations.fleet.describe_one(pool, endpoint)))

    async def _decisions(self, request: web.Request) -> web.Response:
        requests = self._operations.requests
        if _is_on("failed", request.query):
            listed, coverage = await requests.failed(_LISTED_FAILURES)
        else:
            listed, coverage = await requests.latest(_LISTED_DECISIONS)
        return _json({"decisions": listed, **coverage.fields()})

    async def _decision(self, request: web.Request) -> web.Response:
        # A client may choose an id, such as `..`, that no URL's path can carry.
        request_id = request.match_info["id"] or request.query.get("id", "")
        return _json(await self._operations.requests.explain(request_id))

    async def _usage(self, request: web.Request) -> web.Response:
        return _json(await usage_report(self._dispatcher.services.accounts, request.query))

    async def _keys(self, _: web.Request) -> web.Response:
        return _json(self._describe_keys())

    def _describe_keys(self) -> dict[str, object]:
        return {
            "keys": self._dispatcher.services.accounts.describe_keys(),
            **self._operations.keys.describe(),
        }

    async def _make_key(self, request: web.Request) -> web.Response:
        body = await self._body(request, MAX_ENTRY_BYTES, "the most for a key")
        made = await self._operations.keys.make(body, request.remote or "-")
        await self._dispatcher.catch_up()
        return _json(made)

    async def _revoke_key(self, request: web.Request) -> web.Response:
        if not (name := request.query.get("name")):
            raise Refused(400, "name_required", "Name the key, as in ?name=NAME.")
        return _json(await self._operations.keys.revoke(name, request.remote or "-"))

    async def _explain(self, request: web.Request) -> web.Response:
        path = request.query.get("path", "/v1/chat/completions")
        if (route := find_route(path)) is None:
            raise Refused(400, "unknown_route", f"{quoted(path)} is not an inference route.")
        async with self._dry_runs:
            content_type = request.headers.get("Content-Type", "")
            limit = self._dispatcher.resolver.routing.config.limits.max_body
            body = await self._body(request, limit, "limits.max_body")
            facts = await self.workers.run("", read_body, body, content_type, route)
        key_name = request.query.get("key_name", "")
        return _json(await dry_run(self._dispatcher.resolver, route, request.headers, facts, key_name))

    async def _body(self, request: web.Request, limit: int, limit_name: str) -> bytes:
        timeout = self._dispatcher.resolver.routing.config.timeouts.request
        try:
            async with asyncio.timeout(timeout):
                return await request.clone(client_max_size=limit).read()
        except web.HTTPRequestEntityTooLarge:
            message = f"The request's body is larger than {limit} bytes ({limit_name})."
            raise Refused(413, "body_too_large", message) from None
        except TimeoutError:
            raise Refused(408, "request_timeout", f"The request was not sent within {timeout:g} s.") from None
        except web.RequestPayloadError:
            raise Refused(400, "invalid_http", "The request's body is not framed correctly.") from None

    async def _dashboard_state(self, _: web.Request) -> web.Response:
        """All that the page polls for. It ships with the page, so its shape is no promise."""
        operations = self._operations
        described, latest, failed = await asyncio.gather(
            operations.fleet.describe(),
            operations.requests.latest(_LISTED_DECISIONS),
            operations.requests.failed(_FAILURES_ON_DASHBOARD),
        )
        return _json(
            {
                **described,
                "version": __version__,
                "time": time.time(),
                "history": operations.history.points,
                "decisions": latest.decisions,
                "failures": failed.decisions,
                "batches": self._dispatcher.services.batches.progress(),
                **self._describe_keys(),
            }
        )


def _named_endpoint(query: Mapping[str, str]) -> tuple[str, str]:
    """Gives the endpoint's name or URL, and its pool's name, which may be empty."""
    if not (name := query.get("endpoint")):
        raise Refused(400, "endpoint_required", "Name the endpoint, as in ?endpoint=NAME.")
    return name, query.get("pool", "")


def _is_on(name: str, query: Mapping[str, str]) -> bool:
    value = query.get(name, "0")
    if value.lower() not in ("", "1", "true", "0", "false"):
        raise Refused(400, "invalid_query", f"`{name}` cannot be {quoted(value)}; write {name}=1.")
    return value.lower() not in ("0", "false")


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")
