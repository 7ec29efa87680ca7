"""What a fleet's model lists cost at the start and afterwards, and what a server in many pools costs."""

import asyncio
import sys
import time

import aiohttp

from benchmarks.growth.rig import SMALL_FLEET, CpuMeter, Figure, Rig, get_json
from benchmarks.processes import Program, url_of

_ADAPTERS = 200
_FLEETS = (1, 100, 1000)  # The first shows what a start costs without any fleet.
_POOLS = 8
_SETTLE_SECONDS = 1


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(max(_FLEETS), "--adapters", _ADAPTERS)
    costs = []
    for size in _FLEETS:
        started = time.monotonic()
        proxy = await _start(rig, endpoints[:size])
        took = time.monotonic() - started
        costs.append(proxy.cpu_seconds())
        if size < max(_FLEETS):
            proxy.kill()
    bare, small, large = costs
    await asyncio.sleep(_SETTLE_SECONDS)
    cpu = CpuMeter(proxy)
    await asyncio.sleep(seconds)
    polling = cpu.percent()
    proxy.kill()
    alone, shared = [
        await _scrapes(rig, endpoints[:SMALL_FLEET], pools, seconds / 2) for pools in (1, _POOLS)
    ]
    return [
        Figure(f"to ready, 1,000 endpoints with {_ADAPTERS} adapters each", took, "s", 6),
        Figure("CPU that 100 of them add to a start", small - bare, "s"),
        Figure("CPU that 1,000 add", large - bare, "s"),
        Figure("CPU of the start with 1,000, over 100", large / small, "times", 10),
        Figure("polling the 1,000 afterwards", polling, "% of a core", 15),
        Figure(f"scrapes of servers in {_POOLS} pools, over one pool", shared / alone, "times", 1.5),
    ]


async def _start(rig: Rig, endpoints: list[str], **config: object) -> Program:
    """Returns when every endpoint is ready, which it is only once its list has been read."""
    port, admin_port = rig.port(), rig.port()
    path = rig.config_file(
        endpoints, port, admin={"listen": url_of(admin_port).removeprefix("http://")}, **config
    )
    proxy = rig.start(
        "llmproxy", sys.executable, "-m", "llmproxy", "serve", "--config", path, cores=rig.proxy_cores
    )

    async def is_ready() -> bool:
        async with aiohttp.request("GET", f"{url_of(port)}/health", raise_for_status=True):
            listing = await get_json(f"{url_of(admin_port)}/api/endpoints")
        return all(endpoint["state"] == "ready" for endpoint in listing["endpoints"])

    await proxy.until(is_ready)
    return proxy


async def _scrapes(rig: Rig, endpoints: list[str], pools: int, seconds: float) -> int:
    pool = {"discovery": [{"type": "static", "endpoints": endpoints}]}
    proxy = await _start(rig, endpoints, pools={f"pool-{number}": pool for number in range(pools)})
    before = await get_json(f"{endpoints[0]}/served")
    await asyncio.sleep(seconds)
    after = await get_json(f"{endpoints[0]}/served")
    proxy.kill()
    return int(after["scrapes"] - before["scrapes"])
