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
from llmproxy.admin.requests_view import MOST_LISTED, Listing
from llmproxy.admin.served_models import refuse_if_last
from llmproxy.admin.usage import usage_report
from llmproxy.admin.waits import KeyLoad
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.protocol.body import read_body
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.routes import find_route
from llmproxy.relay.parser_pool import ParserPool
from llmproxy.telemetry import metrics
from llmproxy.telemetry.recorder import Recorder

_LISTED_DECISIONS = 50
_LISTED_FAILURES = 100
_FAILURES_ON_DASHBOARD = 30
_LISTED_WAITS = 50
_ENCODED_AT_ONCE = 500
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
        is_drain = request.match_info["action"] == "drain"
        if is_drain and _is_on("unless_last", request.query):
            refuse_if_last(pool, endpoint)
        await operations.drains.set(pool, endpoint, is_drain)
        return _json(operations.with_unsaved(await operations.fleet.describe_one(pool, endpoint)))

    async def _decisions(self, request: web.Request) -> web.Response:
        requests = self._operations.requests
        match [name for name in ("waiting", "failed", "resumed") if _is_on(name, request.query)]:
            case []:
                listing = await requests.latest(_LISTED_DECISIONS)
            case ["waiting"]:
                listing = await requests.waiting(None)
            case ["failed"]:
                listing = await requests.failed(_LISTED_FAILURES)
            case ["resumed"]:
                listing = await requests.resumed(_LISTED_FAILURES)
            case _:
                raise Refused(400, "invalid_query", "Give only one of `waiting`, `failed` and `resumed`.")
        return await _listing_json(listing)

    async def _decision(self, request: web.Request) -> web.Response:
        # A client may choose an id, such as `..`, that no URL's path can carry.
        request_id = request.match_info["id"] or request.query.get("id", "")
        return _json(await self._operations.requests.explain(request_id, request.query.get("ref", "")))

    async def _usage(self, request: web.Request) -> web.Response:
        return _json(await usage_report(self._dispatcher.services.accounts, request.query))

    async def _keys(self, _: web.Request) -> web.Response:
        return _json(await self._describe_keys())

    async def _describe_keys(self) -> dict[str, object]:
        loads = await self._operations.requests.load_by_key()
        last_minute = self._operations.history.last_minute()
        keys = self._dispatcher.services.accounts.describe_keys()
        for key in keys:
            name = key["name"]
            load = loads.get(name, KeyLoad())
            key.update(
                running=load.running,
                waiting=load.waiting,
                refused=last_minute.refused.get(name, {}),
                demoted=last_minute.demoted.get(name, 0) + load.demoted,
            )
        return {"keys": keys, **self._operations.keys.describe()}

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

    async def _dashboard_state(self, request: web.Request) -> web.Response:
        """All that the page polls for. It ships with the page, so its shape is no promise."""
        operations = self._operations
        requests = operations.requests
        waiting_limit = MOST_LISTED if _is_on("all_waiting", request.query) else _LISTED_WAITS
        described, keys, latest, waiting, failed, resumed = await asyncio.gather(
            operations.fleet.describe(),
            self._describe_keys(),
            requests.latest(_LISTED_DECISIONS),
            requests.waiting(waiting_limit),
            requests.failure_groups(_FAILURES_ON_DASHBOARD),
            requests.resumed(_LISTED_DECISIONS),
        )
        return _json(
            {
                **described,
                "version": __version__,
                "time": time.time(),
                "history": operations.history.points,
                "decisions": latest.decisions,
                "waiting": waiting.decisions,
                "waiting_limit": waiting_limit,
                "failures": failed.decisions,
                "resumed": resumed.decisions,
                "batches": self._dispatcher.services.batches.progress(),
                **keys,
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


async def _listing_json(listing: Listing) -> web.Response:
    """Tens of thousands of requests may wait, and encoding them all at once would hold up the streams."""
    parts = []
    for start in range(0, len(listing.decisions), _ENCODED_AT_ONCE):
        parts.append(orjson.dumps(listing.decisions[start : start + _ENCODED_AT_ONCE])[1:-1])
        await asyncio.sleep(0)
    rest = orjson.dumps(listing.coverage.fields())[1:]
    return web.Response(
        body=b'{"decisions":[%b],%b' % (b",".join(parts), rest), content_type="application/json"
    )


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")
