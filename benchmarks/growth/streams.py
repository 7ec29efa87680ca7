"""Memory with many open streams: first at a slow pace, then with more events than one core can relay."""

import asyncio
import time
from pathlib import Path

from benchmarks.growth.load import Connection, chat_bodies, connect
from benchmarks.growth.rig import SMALL_FLEET, Figure, Rig, get_json
from benchmarks.processes import BenchmarkError, Program
from llmproxy.sim.streaming import DONE

_STREAMS = 5000
_OPENED_AT_ONCE = 250
_TARGET_MB = 300
_TIMEOUT_SECONDS = 60
_LINES_PER_EVENT = 2
# With work for less of the time than this, the proxy was keeping up, and the flood has shown nothing.
_BUSY_PERCENT = 90


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(SMALL_FLEET, "--event-seconds", 1)
    proxy = await rig.proxy(endpoints)
    idle = _resident_mb(proxy.program)
    try:
        async with asyncio.timeout(seconds + _TIMEOUT_SECONDS):
            replies = await _open_streams(rig, proxy.url)
            paced = await _peak_mb(proxy.program, 1)
            flood = await _flood(proxy.program, endpoints[0], replies, seconds)
    except TimeoutError:
        raise proxy.program.failure("left streams hanging") from None
    return [
        Figure("memory with none open", idle, "MB"),
        Figure(f"memory with {_STREAMS:,} open", paced, "MB", _TARGET_MB),
        *flood,
    ]


async def _open_streams(rig: Rig, url: str) -> dict[Connection, asyncio.Future[None]]:
    bodies = chat_bodies(1000, stream=True)
    replies = {}
    for _ in range(_STREAMS // _OPENED_AT_ONCE):
        batch = await asyncio.gather(*(connect(rig, url) for _ in range(_OPENED_AT_ONCE)))
        replies.update({connection: connection.post(next(bodies)) for connection in batch})
        for connection in batch:
            await connection.begun.wait()
    for reply in replies.values():
        if reply.done():
            raise reply.exception() or BenchmarkError("a stream ended before all were open")
    return replies


async def _flood(
    proxy: Program, back_end: str, replies: dict[Connection, asyncio.Future[None]], seconds: float
) -> list[Figure]:
    # The kernel holds the events meanwhile. Reading them would take half of the back end's core.
    for connection in replies:
        connection.transport.pause_reading()
    before = (await get_json(f"{back_end}/served"))["events"]
    await get_json(f"{back_end}/flood/{seconds}")
    started = time.monotonic()
    busy = _busy_seconds(proxy)
    first_half = await _peak_mb(proxy, seconds / 2)
    second_half = await _peak_mb(proxy, seconds / 2)
    share = 100 * (_busy_seconds(proxy) - busy) / (time.monotonic() - started)
    for connection in replies:
        connection.transport.resume_reading()
    await asyncio.gather(*replies.values(), return_exceptions=True)
    sent = (await get_json(f"{back_end}/served"))["events"]
    whole = [each for each, reply in replies.items() if not reply.exception() and each.ending.endswith(DONE)]
    # The [DONE] of each whole stream is not an event.
    arrived = sum(each.lines // _LINES_PER_EVENT for each in replies) - len(whole)
    return [
        Figure("flood, events sent", (sent - before) / seconds, "a second"),
        Figure("flood, the proxy had work", share, "% of the time", over=_BUSY_PERCENT),
        Figure("flood, peak memory in its first half", first_half, "MB", _TARGET_MB),
        Figure("flood, peak memory in its second half", second_half, "MB", _TARGET_MB),
        Figure(f"events lost or doubled, of {sent:,}", abs(sent - arrived), under=1),
        Figure("streams that did not end whole", len(replies) - len(whole), under=1),
    ]


def _busy_seconds(program: Program) -> float:
    """Counts waiting for a core as well as running, so that a proxy on a shared core does not look idle."""
    running, waiting, _ = Path(f"/proc/{program.process.pid}/schedstat").read_text().split()
    return (int(running) + int(waiting)) / 1e9


def _resident_mb(program: Program) -> float:
    return float(sum(member.memory_info().rss for member in program.family())) / 1e6


async def _peak_mb(program: Program, seconds: float) -> float:
    loop = asyncio.get_running_loop()
    peak = _resident_mb(program)
    deadline = loop.time() + seconds
    while loop.time() < deadline:
        await asyncio.sleep(min(0.2, deadline - loop.time()))
        peak = max(peak, _resident_mb(program))
    return peak
