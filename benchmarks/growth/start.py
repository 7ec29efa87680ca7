"""From the start of the process to the first 200 on `/health`."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from benchmarks.growth.rig import SMALL_FLEET, Figure, Rig
from benchmarks.processes import find_program, url_of
from llmproxy.planning.replay.report import percentile

_STARTS = 5
_POLL_SECONDS = 0.005
_TIMEOUT_SECONDS = 60


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(SMALL_FLEET * rig.scale)
    bytecode = rig.folder()
    # An installed package comes with its bytecode. Here a first start, which does not count, writes it.
    _, *starts = [await _start(rig, endpoints, bytecode) for _ in range(1 + _STARTS)]
    return [
        Figure(f"to ready, median of {_STARTS}", percentile(starts, 0.5), "s", 1.5),
        Figure("slowest", max(starts), "s"),
    ]


async def _start(rig: Rig, endpoints: list[str], bytecode: Path) -> float:
    port = rig.port()
    env = [find_program("env"), "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPYCACHEPREFIX={bytecode}"]
    flags = ["--config", rig.config_file(endpoints, port)]
    started = time.monotonic()
    proxy = rig.start(
        "llmproxy", *env, sys.executable, "-m", "llmproxy", "serve", *flags, cores=rig.proxy_cores
    )
    while not await _is_healthy(url_of(port)):
        proxy.check_running()
        if time.monotonic() - started > _TIMEOUT_SECONDS:
            raise proxy.failure(f"was not ready within {_TIMEOUT_SECONDS} s")
        await asyncio.sleep(_POLL_SECONDS)
    seconds = time.monotonic() - started
    proxy.kill()
    return seconds


async def _is_healthy(url: str) -> bool:
    with suppress(OSError, aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health", timeout=aiohttp.ClientTimeout(5)) as reply:
            return reply.status == 200
    return False
