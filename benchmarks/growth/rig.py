"""What the cases share: the proxy on a core of its own, a back end on the others, and the figures' form."""

import asyncio
import json
import os
import sys
import time
from typing import Any, NamedTuple

import aiohttp

from benchmarks.processes import BenchmarkError, Program, Testbed, url_of
from benchmarks.routers import Replica, Router, start_router

LARGE_FLEET = 256
SMALL_FLEET = 4


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = ""
    # A figure with neither bound only explains the others.
    under: float | None = None
    over: float | None = None

    @property
    def missed(self) -> bool:
        too_high = self.under is not None and self.value >= self.under
        return too_high or (self.over is not None and self.value <= self.over)

    def cells(self) -> list[str]:
        digits = 0 if isinstance(self.value, int) or self.value >= 100 else 2
        measured = f"{self.value:,.{digits}f} {self.unit}".strip()
        if self.under is None and self.over is None:
            return [measured, "", ""]
        target = f"over {self.over:g}" if self.under is None else f"under {self.under:g}"
        return [measured, f"{target} {self.unit}".strip(), "NO" if self.missed else "yes"]


class Rig(Testbed):
    """While it is open, this process keeps off the proxy's core too."""

    def __init__(self) -> None:
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            raise BenchmarkError("this run needs two cores: one for the proxy, and one for its load")
        super().__init__()
        self.proxy_cores = cores[-1:]
        os.sched_setaffinity(0, cores[:-1])
        self.callback(os.sched_setaffinity, 0, cores)

    async def back_end(self, endpoints: int, *flags: object) -> list[str]:
        ports = [self.port() for _ in range(endpoints)]
        program = self.start("the back end", sys.executable, "-m", "benchmarks.instant", *ports, *flags)
        await program.until_listening(ports[-1])
        return [url_of(port) for port in ports]

    async def proxy(self, endpoints: list[str]) -> Replica:
        [replica] = await start_router(self, Router("balanced"), endpoints, cores=self.proxy_cores)
        return replica

    async def run_in_subprocess(self, module: str, *words: object) -> list[Figure]:
        """Runs an in-process case with a heap of its own, on the proxy's core."""
        program = self.start(module, sys.executable, "-m", module, *words, cores=self.proxy_cores)
        while program.process.poll() is None:
            await asyncio.sleep(0.1)
        if program.process.returncode:
            raise program.failure("failed")
        return [Figure(*fields) for fields in json.loads(program.log.read_text().splitlines()[-1])]


class CpuMeter:
    """Measures a program's user and system time since this was made."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._before = program.cpu_seconds()
        self._started = time.monotonic()

    def seconds(self) -> float:
        return self._program.cpu_seconds() - self._before

    def percent(self) -> float:
        return 100 * self.seconds() / (time.monotonic() - self._started)


async def get_json(url: str) -> Any:
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.json()
