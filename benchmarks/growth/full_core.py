"""What new requests and probes wait for while streams fill the proxy's core, beside nginx."""

import asyncio
import math
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack

import aiohttp

from benchmarks.growth.load import Connection, chat_bodies, connect
from benchmarks.growth.rig import SMALL_FLEET, CpuMeter, Figure, Rig, get_json
from benchmarks.growth.streams import open_streams
from llmproxy.planning.replay.report import percentile

_STREAMS = 1200
_EVENTS_PER_SECOND = 60_000
_LEAST_EVENTS = 55_000
_SETTLE_SECONDS = 1
_NEWCOMER_SECONDS = 0.1
_READ_SECONDS = 0.5
_LAG_BUCKET = re.compile(r'llmproxy_event_loop_lag_seconds_bucket\{le="(.+?)"\} (\S+)')


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    figures = await _measure(rig, "balanced", seconds)
    if shutil.which("nginx"):
        peer = await _measure(rig, "nginx", seconds)
        figures += [Figure(f"nginx, {figure.what}", figure.value, figure.unit) for figure in peer]
    return figures


async def _measure(rig: Rig, router: str, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(SMALL_FLEET, "--event-seconds", _STREAMS / _EVENTS_PER_SECOND)
    back_end = rig.programs[-1]
    proxy = await rig.proxy(endpoints, router)
    streams = await open_streams(rig, proxy.url, _STREAMS)
    reading = asyncio.create_task(_read_now_and_then(streams))
    rig.callback(reading.cancel)
    await asyncio.sleep(_SETTLE_SECONDS)
    # nginx has no probe of its own, so it passes on the back end's.
    probe = f"{proxy.url}/health" if router == "nginx" else f"{proxy.url}/livez"

    lag_before = await _lag_counts(proxy.url)
    sent_before = (await get_json(f"{endpoints[0]}/served"))["events"]
    started = time.monotonic()
    cpu = CpuMeter(proxy.program)
    first_tokens, direct, probes = await asyncio.gather(
        _time_repeatedly(lambda: _first_token(proxy.url), seconds),
        _time_repeatedly(lambda: _first_token(endpoints[0]), seconds),
        _time_repeatedly(lambda: _get(probe), seconds),
    )
    sent = (await get_json(f"{endpoints[0]}/served"))["events"] - sent_before
    figures = [
        Figure(
            f"events on {_STREAMS:,} streams",
            sent / (time.monotonic() - started),
            "a second",
            over=_LEAST_EVENTS,
        ),
        Figure("the router had work", cpu.busy_percent(), "% of the time"),
        Figure("first token straight from the back end, p50", percentile(direct, 0.5), "ms"),
        Figure("first token, p50", percentile(first_tokens, 0.5), "ms", 300),
        Figure("first token, slowest", max(first_tokens), "ms"),
        Figure("probe, slowest", max(probes), "ms", 500),
    ]
    if lag_before:
        figures += _lag_figures(lag_before, await _lag_counts(proxy.url))
    reading.cancel()
    for connection in streams:
        connection.close()
    proxy.program.kill()
    back_end.kill()
    return figures


async def _read_now_and_then(streams: Iterable[Connection]) -> None:
    """Reading each event as it came would take the core that the back end needs."""
    while True:
        for connection in streams:
            connection.transport.pause_reading()
        await asyncio.sleep(_READ_SECONDS)
        for connection in streams:
            connection.transport.resume_reading()
            await asyncio.sleep(0)


async def _time_repeatedly(step: Callable[[], Awaitable[object]], seconds: float) -> list[float]:
    """Begins a step at fixed times, however long the earlier ones take. Gives each one's milliseconds."""

    async def timed(delay: float) -> float:
        await asyncio.sleep(delay)
        started = time.monotonic()
        await step()
        return (time.monotonic() - started) * 1000

    steps = range(math.ceil(seconds / _NEWCOMER_SECONDS))
    return await asyncio.gather(*(timed(number * _NEWCOMER_SECONDS) for number in steps))


async def _first_token(url: str) -> None:
    with ExitStack() as owner:
        connection = await connect(owner, url)
        reply = connection.post(next(chat_bodies(1000, stream=True)))
        await connection.begun.wait()
        await asyncio.sleep(0)
        if reply.done():
            reply.result()  # A refusal is no token.


async def _get(url: str) -> str:
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.text()


async def _lag_counts(url: str) -> dict[float, float]:
    """The proxy's own histogram, as how many timers were late by at most so many seconds."""
    return {float(bound): float(count) for bound, count in _LAG_BUCKET.findall(await _get(f"{url}/metrics"))}


def _lag_figures(before: dict[float, float], after: dict[float, float]) -> list[Figure]:
    counts = {bound: after[bound] - before[bound] for bound in after}
    worst = min(bound for bound, count in counts.items() if count == counts[math.inf])
    return [
        Figure("loop lag, at most", worst * 1000, "ms"),
        Figure("timers over 250 ms late", int(counts[math.inf] - counts[0.25]), under=1),
    ]
