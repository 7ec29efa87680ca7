"""Memory with many open streams: first at a slow pace, then with more events than one core can relay."""

import asyncio
import resource

from benchmarks.growth.load import Connection, chat_bodies, connect
from benchmarks.growth.rig import SMALL_FLEET, CpuMeter, Figure, Rig, get_json, resident_mb
from benchmarks.processes import BenchmarkError, Program
from llmproxy.sim.streaming import DONE

_STREAMS = 5000
_OPENED_AT_ONCE = 250
_SPARE_FILES = 1000
_TARGET_MB = 300
_TIMEOUT_SECONDS = 60
_LINES_PER_EVENT = 2
# With work for less of the time than this, the proxy was keeping up, and the flood has shown nothing.
_BUSY_PERCENT = 90


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    count = _within_file_limit(_STREAMS * rig.scale)
    target = _TARGET_MB * count / _STREAMS
    endpoints = await rig.back_end(SMALL_FLEET * rig.scale, "--event-seconds", rig.scale)
    proxy = await rig.proxy(endpoints)
    idle = resident_mb(proxy.program)
    try:
        async with asyncio.timeout(seconds + _TIMEOUT_SECONDS * rig.scale):
            replies = await open_streams(rig, proxy.url, count)
            paced = await _peak_mb(proxy.program, 1)
            flood = await _flood(proxy.program, endpoints[0], replies, seconds, target)
    except TimeoutError:
        raise proxy.program.failure("left streams hanging") from None
    return [
        Figure("memory with none open", idle, "MB"),
        Figure(f"memory with {count:,} open", paced, "MB", target),
        *flood,
    ]


def _within_file_limit(streams: int) -> int:
    """Each stream takes two of the proxy's descriptors."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(streams, (files - _SPARE_FILES) // 2)


async def open_streams(rig: Rig, url: str, count: int) -> dict[Connection, asyncio.Future[None]]:
    bodies = chat_bodies(1000, stream=True)
    replies: dict[Connection, asyncio.Future[None]] = {}
    while missing := count - len(replies):
        batch = await asyncio.gather(*(connect(rig, url) for _ in range(min(missing, _OPENED_AT_ONCE))))
        replies.update({connection: connection.post(next(bodies)) for connection in batch})
        for connection in batch:
            await connection.begun.wait()
    for reply in replies.values():
        if reply.done():
            raise reply.exception() or BenchmarkError("a stream ended before all were open")
    return replies


async def _flood(
    proxy: Program,
    back_end: str,
    replies: dict[Connection, asyncio.Future[None]],
    seconds: float,
    target: float,
) -> list[Figure]:
    # The kernel holds the events meanwhile. Reading them would take half of the back end's core.
    for connection in replies:
        connection.transport.pause_reading()
    before = (await get_json(f"{back_end}/served"))["events"]
    await get_json(f"{back_end}/flood/{seconds}")
    cpu = CpuMeter(proxy)
    first_half = await _peak_mb(proxy, seconds / 2)
    second_half = await _peak_mb(proxy, seconds / 2)
    share = cpu.busy_percent()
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
        Figure("flood, peak memory in its first half", first_half, "MB", target),
        Figure("flood, peak memory in its second half", second_half, "MB", target),
        Figure(f"events lost or doubled, of {sent:,}", abs(sent - arrived), under=1),
        Figure("streams that did not end whole", len(replies) - len(whole), under=1),
    ]


async def _peak_mb(program: Program, seconds: float) -> float:
    loop = asyncio.get_running_loop()
    peak = resident_mb(program)
    deadline = loop.time() + seconds
    while loop.time() < deadline:
        await asyncio.sleep(min(0.2, deadline - loop.time()))
        peak = max(peak, resident_mb(program))
    return peak
