"""One whole decision, from a body's bytes to its lease, among endpoints whose prefix indexes are full."""

import asyncio
import json
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import orjson
import uvloop

from benchmarks.growth.load import chat_bodies
from benchmarks.growth.rig import LARGE_FLEET, Figure, Rig
from benchmarks.processes import BenchmarkError
from llmproxy.app.plan import load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.app.tuning import tune_collector
from llmproxy.config.loading import ConfigSource
from llmproxy.dispatch.resolve import Resolver
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool
from llmproxy.planning.replay.report import percentile
from llmproxy.protocol.body import read_body
from llmproxy.protocol.prompt import blocks_for_model
from llmproxy.protocol.routes import Api, Route
from llmproxy.sim.settings import SimSettings
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.records import RequestRecord

_PROMPT_BYTES = 100_000
_IN_FLIGHT_EACH = 2
_TARGET_MS = 1.5
_CHAT = Route("/v1/chat/completions", Api.CHAT)
_JSON = "application/json"


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    config = rig.config_file(await rig.back_end(LARGE_FLEET * rig.scale))
    return await rig.run_in_subprocess(__name__, seconds / 2, config)


def _fill(pool: Pool, bodies: Iterator[bytes]) -> None:
    """Every index gets the system prompt, so none of them can be passed over at its first block."""
    for endpoint in pool.endpoints:
        before = -1
        while endpoint.prefixes.size > before:
            before = endpoint.prefixes.size
            prompt = read_body(next(bodies), _JSON, _CHAT).prompt
            blocks = blocks_for_model(prompt, SimSettings.model)
            pool.cache.record_peers_prompt(endpoint, blocks, time.monotonic())


async def _decide(resolver: Resolver, body: bytes) -> tuple[RequestRecord, Lease]:
    """The steps between the body and the relay. Nothing in them yields to the loop."""
    record = RequestRecord("benchmark", "POST", _CHAT.path)
    ticket = resolver.resolve(record, _CHAT, {}, read_body(body, _JSON, _CHAT), None, str(uuid.uuid4()), True)
    gate = resolver.routing.destinations[record.pool].gate
    await gate.pre_schedule(ticket)
    return record, await gate.admit(ticket)


async def _time_decisions(
    resolver: Resolver, bodies: Iterator[bytes], seconds: float, endpoints: int
) -> list[Figure]:
    target = _TARGET_MS * endpoints / LARGE_FLEET
    whole = []
    without_parse = []
    running = deque[Lease]()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        body = next(bodies)
        started = time.thread_time()
        record, lease = await _decide(resolver, body)
        decided = time.thread_time()
        orjson.loads(body)
        parse = time.thread_time() - decided
        whole.append((decided - started) * 1000)
        without_parse.append((decided - started - parse) * 1000)
        if len(record.attempts[0].decision.trail[-1][1]) != endpoints:
            raise BenchmarkError("not every endpoint was scored")
        lease.first_token(time.monotonic())  # Prompts that are never computed would look like overload.
        running.append(lease)
        if len(running) > _IN_FLIGHT_EACH * endpoints:
            running.popleft().release()
    return [
        Figure(f"CPU for 100 KB, {endpoints:,} endpoints, p50", percentile(whole, 0.5), "ms", target),
        Figure("p50 without the JSON parse", percentile(without_parse, 0.5), "ms", target),
        Figure("p99", percentile(whole, 0.99), "ms"),
    ]


async def _main(seconds: float, config: Path) -> list[Figure]:
    plan = load_plan(ConfigSource(config))
    tune_collector()
    proxy = Proxy(plan, Logs(sys.stderr))
    bodies = chat_bodies(_PROMPT_BYTES)
    await proxy.start()
    try:
        await proxy.dispatcher.ready.wait()
        [pool] = proxy.pools
        while not all(endpoint.metrics for endpoint in pool.endpoints):
            await asyncio.sleep(0.1)
        _fill(pool, bodies)
        blocks = Figure("blocks in the indexes", sum(len(endpoint.prefixes) for endpoint in pool.endpoints))
        return [
            *await _time_decisions(proxy.dispatcher.resolver, bodies, seconds, len(pool.endpoints)),
            blocks,
        ]
    finally:
        await proxy.close()


if __name__ == "__main__":
    print(json.dumps(uvloop.run(_main(float(sys.argv[1]), Path(sys.argv[2])))))
