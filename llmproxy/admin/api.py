"""The routes under /api, and /metrics."""

import asyncio
import re
import time
from collections.abc import Mapping
from itertools import islice
from typing import Any

import orjson
from aiohttp import web

from llmproxy import __version__
from llmproxy.admin import decisions, fleet
from llmproxy.admin.dry_run import dry_run
from llmproxy.admin.failures import KEPT_FAILURES, Failures, choose_failures
from llmproxy.admin.history import History
from llmproxy.admin.usage import usage_report
from llmproxy.admission.queue import WaitQueue
from llmproxy.fleet.pool import Pool
from llmproxy.gateway.server import Gateway
from llmproxy.gateway.workers import Workers
from llmproxy.protocol.body import read_body
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.routes import find_route
from llmproxy.telemetry import metrics
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import RECENT_REQUESTS

_LISTED_DECISIONS = 50
_LISTED_FAILURES = 100
_FAILURES_ON_DASHBOARD = 20
_LONGEST_PROBLEM = 2000
_COMPLETION_PREFIX = re.compile(r"^(?:chatcmpl|cmpl|embd)-")
# Each holds a body of up to limits.max_body.
_DRY_RUNS_AT_ONCE = 2


class Api:
    def __init__(self, gateway: Gateway, recorder: Recorder, queue: WaitQueue) -> None:
        self._gateway, self._recorder, self._queue = gateway, recorder, queue
        self.pools: Mapping[str, Pool] = {}
        self.history = History(lambda: (endpoint for _, endpoint in fleet.members(self.pools.values())))
        self.failures = Failures()
        self.workers = Workers()
        self._dry_runs = asyncio.Semaphore(_DRY_RUNS_AT_ONCE)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._metrics),
            web.get("/api/endpoints", self._endpoints),
            web.post("/api/{action:drain|restore}", self._hold),
            web.get("/api/decisions", self._decisions),
            web.get("/api/decisions/{id:.*}", self._decision),
            web.post("/api/explain", self._explain),
            web.get("/api/usage", self._usage),
            web.get("/api/keys", self._keys),
            web.get("/dashboard/state", self._dashboard_state),
        ]

    async def _metrics(self, _: web.Request) -> web.Response:
        page = await self._recorder.render_metrics()
        return web.Response(body=page, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _endpoints(self, _: web.Request) -> web.Response:
        return _json(self._fleet())

    async def _hold(self, request: web.Request) -> web.Response:
        if not (name := request.query.get("endpoint")):
            raise Refused(400, "endpoint_required", "Name the endpoint, as in ?endpoint=NAME.")
        pool, endpoint = fleet.find_endpoint(self.pools, name, request.query.get("pool", ""))
        fleet.set_drained(pool, endpoint, request.match_info["action"] == "drain")
        return _json(fleet.describe_endpoint(pool, endpoint, self.history))

    async def _decisions(self, request: web.Request) -> web.Response:
        only_failed = _is_on("failed", request.query)
        return _json({"decisions": self._failed(_LISTED_FAILURES) if only_failed else self._latest()})

    async def _decision(self, request: web.Request) -> web.Response:
        # A client may choose an id, such as `..`, that no URL's path can carry.
        request_id = request.match_info["id"] or request.query.get("id", "")
        # vLLM makes a completion's id from our request id, and an SDK shows that one more readily.
        recent, bare = self._recorder.recent, _COMPLETION_PREFIX.sub("", request_id)
        if (
            record := recent.get(request_id)
            or recent.get(bare)
            or self.failures.get(request_id)
            or self.failures.get(bare)
        ):
            return _json(decisions.explain(record))
        message = (
            f"The request {quoted(request_id)} is not among this proxy's last {RECENT_REQUESTS}, "
            f"nor among the {KEPT_FAILURES} failures that it keeps."
        )
        raise Refused(404, "decision_not_found", message)

    async def _usage(self, request: web.Request) -> web.Response:
        return _json(await usage_report(self._gateway.accounts, request.query))

    async def _keys(self, _: web.Request) -> web.Response:
        return _json({"keys": self._gateway.accounts.describe_keys()})

    async def _explain(self, request: web.Request) -> web.Response:
        path = request.query.get("path", "/v1/chat/completions")
        if (route := find_route(path)) is None:
            raise Refused(400, "unknown_route", f"{quoted(path)} is not an inference route.")
        async with self._dry_runs:
            content_type = request.headers.get("Content-Type", "")
            facts = await self.workers.run("", read_body, await self._body(request), content_type, route)
        key_name = request.query.get("key_name", "")
        return _json(await dry_run(self._gateway.resolver, route, request.headers, facts, key_name))

    async def _body(self, request: web.Request) -> bytes:
        config = self._gateway.resolver.routing.config
        limit, timeout = config.limits.max_body, config.timeouts.request
        try:
            async with asyncio.timeout(timeout):
                return await request.clone(client_max_size=limit).read()
        except web.HTTPRequestEntityTooLarge:
            message = f"The request's body is larger than {limit} bytes (limits.max_body)."
            raise Refused(413, "body_too_large", message) from None
        except TimeoutError:
            raise Refused(408, "request_timeout", f"The request was not sent within {timeout:g} s.") from None
        except web.RequestPayloadError:
            raise Refused(400, "invalid_http", "The request's body is not framed correctly.") from None

    async def _dashboard_state(self, _: web.Request) -> web.Response:
        """All that the page polls for. It ships with the page, so its shape is no promise."""
        return _json(
            {
                **self._fleet(),
                "version": __version__,
                "time": time.time(),
                "draining": self._gateway.draining,
                "history": list(self.history.points),
                "decisions": self._latest(),
                "failures": self._failed(_FAILURES_ON_DASHBOARD),
                "keys": self._gateway.accounts.describe_keys(),
            }
        )

    def _fleet(self) -> dict[str, Any]:
        pools = self.pools.values()
        return {
            "pools": [fleet.describe_pool(pool, self._queue.waiting[pool]) for pool in pools],
            "endpoints": [fleet.describe_endpoint(*member, self.history) for member in fleet.members(pools)],
            "problems": self._problems(),
        }

    def _problems(self) -> list[str]:
        """Gives what is wrong with the proxy as a whole, in sentences."""
        problems = []
        if error := self._recorder.counts.reload_error:
            problems.append(
                "The last reload was rejected, so the old config is still in force, with all of its keys: "
                + printable(error[:_LONGEST_PROBLEM])
            )
        if lockout := self._gateway.keyring.lockout:
            problems.append(lockout)
        return problems

    def _latest(self) -> list[dict[str, Any]]:
        latest = islice(self._recorder.recent.newest_first(), _LISTED_DECISIONS)
        return [decisions.summarize(record) for record in latest]

    def _failed(self, limit: int) -> list[dict[str, Any]]:
        return choose_failures(map(decisions.summarize, self.failures.latest(limit)), limit)


def _is_on(name: str, query: Mapping[str, str]) -> bool:
    value = query.get(name, "0")
    if value.lower() not in ("", "1", "true", "0", "false"):
        raise Refused(400, "invalid_query", f"`{name}` cannot be {quoted(value)}; write {name}=1.")
    return value.lower() not in ("0", "false")


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")
