"""Measures the time from an endpoint turning ready to the arrival there of the requests that waited for it.

The proxy is the real command with its default polling. The endpoint is a stand-in in this process, so that
both moments are read from one clock. Exits with 1 if a round missed the target, 2 if a request failed.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from enum import Enum
from pathlib import Path
from statistics import median

import aiohttp
from aiohttp import web

from benchmarks.chats import build_chat
from benchmarks.processes import (
    HOST,
    RESULTS,
    BenchmarkError,
    Program,
    Testbed,
    above_zero,
    progress,
    publish,
    run_benchmark,
    url_of,
)
from benchmarks.report import table
from llmproxy.planning.replay.client import new_session
from llmproxy.sim.settings import SimSettings

_TARGET_MS = 250


class ReadySignal(Enum):
    """How the endpoint shows that it has turned ready."""

    PORT = "its port opens"
    HEALTH = "`/health` turns from 503 to 200"
    ROUTE = "`/is_sleeping` turns false"
    GAUGE = "its sleep gauge turns to awake"


class _Endpoint:
    """Goes down when told to, but comes up only when the benchmark says so."""

    def __init__(self, sign: ReadySignal, port: int, hook_port: int) -> None:
        self.sign = sign
        self.port = port
        self.hook_port = hook_port
        self.arrivals: list[float] = []
        self._ready = asyncio.Event()
        self._server = self._new_runner()
        self._hooks = self._new_runner()

    async def start(self) -> None:
        await self._listen(self._hooks, self.hook_port)
        if self.sign is not ReadySignal.PORT:
            await self._listen(self._server, self.port)

    async def turn_ready(self) -> float:
        self.arrivals = []
        now = time.monotonic()
        if self.sign is ReadySignal.PORT:
            await self._listen(self._server, self.port)
        self._ready.set()
        return now

    async def close(self) -> None:
        await self._hooks.cleanup()
        await self._server.cleanup()

    def _new_runner(self) -> web.ServerRunner:
        return web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.1)

    async def _listen(self, runner: web.ServerRunner, port: int) -> None:
        await runner.setup()
        await web.TCPSite(runner, HOST, port, backlog=4096).start()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        ready = self._ready.is_set()
        match request.path:
            case "/v1/chat/completions":
                self.arrivals.append(time.monotonic())
                return web.json_response({}, status=200 if ready else 500)
            case "/health":
                return web.Response(status=503 if self.sign is ReadySignal.HEALTH and not ready else 200)
            case "/v1/models":
                return web.json_response({"data": [{"id": SimSettings.model}]})
            case "/is_sleeping":
                return web.json_response({"is_sleeping": not ready})
            case "/metrics":
                awake = int(ready or self.sign is not ReadySignal.GAUGE)
                names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
                page = "".join(f"vllm:{name} 0\n" for name in names)
                return web.Response(text=f'{page}vllm:engine_sleep_state{{sleep_state="awake"}} {awake}\n')
            case "/wake_up":
                await self._ready.wait()
            case "/down" | "/sleep":
                self._ready.clear()
                if self.sign is ReadySignal.PORT:
                    await self._server.cleanup()
        return web.Response()


def _start_proxy(testbed: Testbed, endpoint: _Endpoint, port: int) -> Program:
    hooks = url_of(endpoint.hook_port)
    webhook = {"type": "webhook", "up": f"{hooks}/up", "down": f"{hooks}/down"}
    activator = "vllm-sleep" if endpoint.sign is ReadySignal.ROUTE else webhook
    pool = {
        "discovery": [{"type": "static", "endpoints": [url_of(endpoint.port)]}],
        "pre_schedule": {"type": "scale-from-zero", "idle": "100ms", "activator": activator},
    }
    config = testbed.folder() / "llmproxy.yaml"
    config.write_text(json.dumps({"pools": {"default": pool}, "models": {SimSettings.model: {}}}))
    return testbed.start(
        "llmproxy", sys.executable, "-m", "llmproxy", "serve", "--config", config, "--port", port
    )


async def _round(
    http: aiohttp.ClientSession, proxy: Program, url: str, endpoint: _Endpoint, waiters: int, delay: float
) -> tuple[float, float]:
    """Gives the milliseconds until the first waiter arrived, and the last."""

    async def shows(line: str) -> bool:
        async with http.get(f"{url}/metrics") as reply:
            return line in await reply.text()

    async def ask() -> int:
        body = build_chat([("user", "Awake?")], max_tokens=1, stream=False).body
        async with http.post(f"{url}/v1/chat/completions", data=body) as reply:
            await reply.read()
            return reply.status

    await proxy.until(lambda: shows('phase="asleep"'))
    asked = asyncio.gather(*(ask() for _ in range(waiters)))
    await proxy.until(lambda: shows(f'llmproxy_queued_requests{{pool="default"}} {waiters}.0'))
    # The delay makes the moment fall anywhere between two probes.
    await asyncio.sleep(delay)
    ready_at = await endpoint.turn_ready()
    if set(statuses := await asked) != {200}:
        raise proxy.failure(f"answered with {sorted(set(statuses))}")
    return (min(endpoint.arrivals) - ready_at) * 1000, (max(endpoint.arrivals) - ready_at) * 1000


async def _measure(sign: ReadySignal, args: argparse.Namespace) -> list[tuple[float, float]]:
    rng = random.Random(args.seed)
    with Testbed() as testbed:
        endpoint = _Endpoint(sign, testbed.port(), testbed.port())
        port = testbed.port()
        await endpoint.start()
        try:
            proxy = _start_proxy(testbed, endpoint, port)
            async with new_session(60) as http:
                return [
                    await _round(http, proxy, url_of(port), endpoint, args.waiters, rng.uniform(0, 0.3))
                    for _ in range(args.rounds)
                ]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchmarkError(f"a request got no answer: {error!r}") from None
        finally:
            await endpoint.close()


async def main(args: argparse.Namespace) -> int:
    rows = []
    worst = 0.0
    for sign in ReadySignal:
        progress(f"Waking an endpoint {args.rounds} times: {sign.value}")
        first, last = zip(*await _measure(sign, args), strict=True)
        rows.append(
            [sign.value, *(f"{ms:.0f}" for ms in (median(first), max(first), median(last), max(last)))]
        )
        worst = max(worst, *last)
    head = ["The endpoint turns ready as", "First, median", "First, worst", "Last, median", "Last, worst"]
    publish(
        args.output / "wake.md",
        f"Milliseconds from a stand-in endpoint turning ready to the arrival of the first and the last of "
        f"{args.waiters} waiting requests, over {args.rounds} rounds.\n\n{table(head, rows)}\n"
        f"The target of {_TARGET_MS} ms is {'met' if worst < _TARGET_MS else 'missed'}.\n",
    )
    return 0 if worst < _TARGET_MS else 1


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wake", description=__doc__)
    add = parser.add_argument
    add("--waiters", type=above_zero(int), default=100, help="requests in each round (default: %(default)s)")
    add("--rounds", type=above_zero(int), default=20, help="default: %(default)s")
    add("--seed", type=int, default=1)
    add("--output", type=Path, default=RESULTS, help="folder for wake.md")
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
