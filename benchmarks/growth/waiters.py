"""The CPU that it takes to empty the wait queue, at its default length and at ten times that."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from benchmarks.growth.load import chat_bodies
from benchmarks.growth.rig import KEY, OTHER_KEY, SMALL_FLEET, Figure, Rig
from llmproxy.admission.ticket import Ticket
from llmproxy.app.plan import load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.app.tuning import tune_collector
from llmproxy.config.loading import ConfigSource
from llmproxy.protocol.body import read_body
from llmproxy.protocol.routes import Api, Route
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.records import RequestRecord

_LENGTHS = (4096, 40_960)
# Linear growth gives 1. The longer queue no longer fits the processor's caches, which adds a little.
_TARGET_RATIO = 2.5
_CHAT = Route("/v1/chat/completions", Api.CHAT)

# It fills the queue with these requests, and gives the CPU seconds that emptying it took.
Scenario = Callable[[Proxy, list[Ticket]], Awaitable[float]]


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(SMALL_FLEET)
    pool = {"discovery": [{"type": "static", "endpoints": endpoints}], "max_in_flight": 1}
    queue = {"max_requests": max(_LENGTHS), "timeout": "10m"}
    return await rig.run_in_subprocess(
        __name__, rig.config_file(endpoints, pools={"default": pool}, queue=queue)
    )


def _tickets(proxy: Proxy, count: int) -> list[Ticket]:
    facts = read_body(next(chat_bodies(1000)), "application/json", _CHAT)
    tickets = []
    for number in range(count):
        record = RequestRecord(str(number), "POST", _CHAT.path)
        record.key_name = (KEY, OTHER_KEY)[number % 2]
        tickets.append(proxy.dispatcher.resolver.resolve(record, _CHAT, {}, facts, None, str(number), True))
    return tickets


async def _served(proxy: Proxy, tickets: list[Ticket]) -> float:
    """Each request that ends lets the next one go."""
    gate = proxy.dispatcher.resolver.routing.destinations["default"].gate
    may_end = asyncio.Event()

    async def call(ticket: Ticket) -> None:
        lease = await gate.enter(ticket)
        await may_end.wait()
        lease.release()

    calls = [asyncio.create_task(call(ticket)) for ticket in tickets]
    await asyncio.sleep(0)
    started = time.thread_time()
    may_end.set()
    await asyncio.gather(*calls)
    return time.thread_time() - started


async def _hold(proxy: Proxy, tickets: list[Ticket], is_over: Callable[[], bool]) -> list[asyncio.Task[bool]]:
    def attempt() -> str | None:
        return None if is_over() else "cache"

    calls = [asyncio.create_task(proxy.queue.hold(each.request, attempt, "cache", 600)) for each in tickets]
    await asyncio.sleep(0)
    return calls


async def _released(proxy: Proxy, tickets: list[Ticket]) -> float:
    """The reason for holding ends, for all at once."""
    over = asyncio.Event()
    calls = await _hold(proxy, tickets, over.is_set)
    started = time.thread_time()
    over.set()
    proxy.queue.advance(tickets[0].request.pool)
    await asyncio.gather(*calls)
    return time.thread_time() - started


async def _abandoned(proxy: Proxy, tickets: list[Ticket]) -> float:
    """The clients of held requests hang up, the newest first."""
    calls = await _hold(proxy, tickets, lambda: False)
    started = time.thread_time()
    for call in reversed(calls):
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    return time.thread_time() - started


async def _main(config: Path) -> list[Figure]:
    proxy = Proxy(load_plan(ConfigSource(config)), Logs(sys.stderr))
    tune_collector()
    await proxy.start()
    scenarios: dict[str, Scenario] = {"served": _served, "released": _released, "abandoned": _abandoned}
    figures = []
    try:
        await proxy.dispatcher.ready.wait()
        for name, scenario in scenarios.items():
            short, long = [await scenario(proxy, _tickets(proxy, count)) / count for count in _LENGTHS]
            figures += [
                Figure(f"{name}, CPU for each of {_LENGTHS[0]:,}", short * 1e6, "µs"),
                Figure(f"{name}, each of {_LENGTHS[1]:,} over that", long / short, "times", _TARGET_RATIO),
            ]
    finally:
        await proxy.close()
    return figures


if __name__ == "__main__":
    print(json.dumps(uvloop.run(_main(Path(sys.argv[1])))))
