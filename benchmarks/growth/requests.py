"""Whole requests through the proxy: their CPU by the prompt's size, and the latency added at half load."""

import asyncio
import gc
import random
import time
from collections import deque
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import ExitStack

from benchmarks.growth.load import Connection, chat_bodies, connect
from benchmarks.growth.rig import SMALL_FLEET, CpuMeter, Figure, Rig
from benchmarks.processes import BenchmarkError
from llmproxy.planning.replay.report import percentile

_WARM_UP_SECONDS = 0.5
_TIMEOUT_SECONDS = 30
_CONNECTIONS = 32
_CONNECTIONS_FOR_LARGE = 4
_TURNS = 3


async def measure_prompt_size(rig: Rig, seconds: float) -> list[Figure]:
    proxy = await rig.proxy(await rig.back_end(SMALL_FLEET))
    sources = {size: chat_bodies(size) for size in (100_000 * rig.scale, 1_000_000 * rig.scale)}
    costs: dict[int, list[float]] = {size: [] for size in sources}
    for bodies in sources.values():
        await _closed_loop(proxy.url, bodies, _CONNECTIONS_FOR_LARGE, _WARM_UP_SECONDS)
    # The sizes take turns, so that a slow spell of the machine does not fall on one of them.
    for _ in range(_TURNS):
        for size, bodies in sources.items():
            cpu = CpuMeter(proxy.program)
            served = await _closed_loop(proxy.url, bodies, _CONNECTIONS_FOR_LARGE, seconds / _TURNS / 2)
            costs[size].append(cpu.seconds() / served * 1000)
    small, large = (percentile(turns, 0.5) for turns in costs.values())
    return [
        Figure(f"CPU for {100 * rig.scale:,} KB", small, "ms"),
        Figure(f"CPU for {rig.scale} MB", large, "ms"),
        Figure("the larger over the smaller", large / small, "times", 12),
    ]


async def measure_latency(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(SMALL_FLEET * rig.scale)
    proxy = await rig.proxy(endpoints)
    bodies = chat_bodies(1000)
    await _closed_loop(proxy.url, bodies, _CONNECTIONS, _WARM_UP_SECONDS)
    cpu = CpuMeter(proxy.program)
    started = time.monotonic()
    served = await _closed_loop(proxy.url, bodies, _CONNECTIONS, seconds / 2)
    greatest = served / (time.monotonic() - started)
    full_share = cpu.percent()
    direct = await _open_loop(endpoints[0], bodies, greatest / 2, seconds)
    cpu = CpuMeter(proxy.program)
    proxied = await _open_loop(proxy.url, bodies, greatest / 2, seconds)
    return [
        Figure("greatest rate of 1 KB requests", greatest, "a second"),
        Figure("the proxy's load at that rate", full_share, "% of a core"),
        Figure("the proxy's load at half of it", cpu.percent(), "% of a core"),
        Figure("straight to the back end, p99", percentile(direct, 0.99), "ms"),
        Figure("added at half load, p50", percentile(proxied, 0.5) - percentile(direct, 0.5), "ms"),
        Figure("added at half load, p99", percentile(proxied, 0.99) - percentile(direct, 0.99), "ms", 5),
    ]


async def _closed_loop(url: str, bodies: Iterator[bytes], connections: int, seconds: float) -> int:
    """Sends as fast as the replies come, and gives their number."""
    deadline = time.monotonic() + seconds
    served = 0

    async def keep_sending(connection: Connection) -> None:
        nonlocal served
        while time.monotonic() < deadline:
            await connection.post(next(bodies))
            served += 1

    with ExitStack() as owner:
        opened = [await connect(owner, url) for _ in range(connections)]
        await _finish(map(keep_sending, opened), seconds)
    return served


async def _open_loop(url: str, bodies: Iterator[bytes], rate: float, seconds: float) -> list[float]:
    """Sends at Poisson times, waiting for no reply. Gives milliseconds from each sending to its reply's end.

    The loop's timers tick once a millisecond, so the arrivals of one tick leave together.
    """
    latencies: list[float] = []

    async def send() -> None:
        started = time.perf_counter()
        connection = idle.popleft() if idle else await connect(owner, url)
        await connection.post(next(bodies))
        latencies.append((time.perf_counter() - started) * 1000)
        idle.append(connection)

    with ExitStack() as owner:
        # A pause of the client would count as latency.
        gc.disable()
        owner.callback(gc.enable)
        idle = deque([await connect(owner, url) for _ in range(_CONNECTIONS)])
        gaps = random.Random(0)
        due = time.perf_counter()
        sends = []
        for _ in range(max(int(rate * seconds), 1)):
            due += gaps.expovariate(rate)
            if (wait := due - time.perf_counter()) > 0:
                # A sleep under a millisecond would spin on the back end's core.
                await asyncio.sleep(max(wait, 0.001))
            sends.append(asyncio.create_task(send()))
        # Gathering all of them would hold the loop while the last are being timed.
        await _finish([each for each in sends[-1000:] if not each.done()], 0)
        await _finish(sends, 0)
    return latencies


async def _finish(work: Iterable[Awaitable[None]], seconds: float) -> None:
    try:
        await asyncio.wait_for(asyncio.gather(*work), seconds + _TIMEOUT_SECONDS)
    except TimeoutError:
        raise BenchmarkError(f"a request had no reply within {_TIMEOUT_SECONDS} s") from None
