"""What it costs to poll a large fleet that serves vLLM's real metrics page, with no requests."""

import asyncio

from benchmarks.growth.rig import LARGE_FLEET, CpuMeter, Figure, Rig, get_json
from benchmarks.processes import ROOT

_RECORDING = ROOT / "tests" / "recordings" / "vllm" / "metrics_busy.http"
_SETTLE_SECONDS = 1


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    seconds *= rig.scale  # A larger fleet is polled less often.
    endpoints = await rig.back_end(LARGE_FLEET * rig.scale, "--metrics", _RECORDING)
    proxy = await rig.proxy(endpoints)
    await asyncio.sleep(_SETTLE_SECONDS)
    before = await get_json(f"{endpoints[0]}/served")
    cpu = CpuMeter(proxy.program)
    await asyncio.sleep(seconds)
    after = await get_json(f"{endpoints[0]}/served")
    share = cpu.percent()
    scrapes = after["scrapes"] - before["scrapes"]
    if not scrapes or "cannot read /metrics" in proxy.program.log.read_text():
        raise proxy.program.failure("did not read the metrics pages; a longer --duration may help")
    return [
        Figure(f"{len(endpoints):,} endpoints with a 58 KB page", share, "% of a core", 15),
        Figure("pages read", scrapes / seconds, "a second"),
    ]
