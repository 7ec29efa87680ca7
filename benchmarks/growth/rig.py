"""What the cases share: the proxy on a core of its own, a back end on the others, and the figures' form."""

import asyncio
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import yaml

from benchmarks.processes import HOST, BenchmarkError, Program, Testbed, url_of
from benchmarks.routers import Config, Replica, Router, start_router

LARGE_FLEET = 256
SMALL_FLEET = 4
KEY = "benchmark"
OTHER_KEY = "benchmark-other"
_NEVER_SPENT = 10**12


def usual_config() -> Config:
    """Holding and resuming are on by default. Keys with a budget turn metering on too."""
    keys = [{"name": key, "key": key, "tokens_per_minute": _NEVER_SPENT} for key in (KEY, OTHER_KEY)]
    return {"auth": {"keys": keys}}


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

    def __init__(self, scale: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            raise BenchmarkError("this run needs two cores: one for the proxy, and one for its load")
        super().__init__()
        self.scale = scale
        self.proxy_cores = cores[-1:]
        os.sched_setaffinity(0, cores[:-1])
        self.callback(os.sched_setaffinity, 0, cores)

    async def back_end(self, endpoints: int, *flags: object) -> list[str]:
        ports = [self.port() for _ in range(endpoints)]
        program = self.start("the back end", sys.executable, "-m", "benchmarks.instant", *ports, *flags)
        await program.until_listening(ports[-1])
        return [url_of(port) for port in ports]

    async def proxy(self, endpoints: list[str], router: str = "balanced", **config: object) -> Replica:
        [replica] = await start_router(
            self, Router(router), endpoints, self.proxy_cores, {**usual_config(), **config}
        )
        return replica

    def config_file(self, endpoints: list[str], port: int = 0, **config: object) -> Path:
        """For a case that starts the proxy by itself."""
        pools = {"default": {"discovery": [{"type": "static", "endpoints": endpoints}]}}
        path = self.folder() / "llmproxy.yaml"
        path.write_text(
            yaml.safe_dump({**usual_config(), "listen": f"{HOST}:{port}", "pools": pools, **config})
        )
        return path

    async def until_memory_passes(self, megabytes: float) -> float:
        """Gives the memory that the case's programs have reached together."""
        while True:
            await asyncio.sleep(0.5)
            # A program may end while it is being measured.
            with suppress(psutil.NoSuchProcess, BenchmarkError):
                running = [program for program in self.programs if program.process.poll() is None]
                if (total := sum(map(resident_mb, running))) > megabytes:
                    return total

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
        self._busy_before = self._busy_seconds()
        self._started = time.monotonic()

    def seconds(self) -> float:
        return self._program.cpu_seconds() - self._before

    def percent(self) -> float:
        return 100 * self.seconds() / (time.monotonic() - self._started)

    def busy_percent(self) -> float:
        """Counts waiting for a core as well as running, so that a shared core does not look idle."""
        return 100 * (self._busy_seconds() - self._busy_before) / (time.monotonic() - self._started)

    def _busy_seconds(self) -> float:
        running, waiting, _ = Path(f"/proc/{self._program.process.pid}/schedstat").read_text().split()
        return (int(running) + int(waiting)) / 1e9


def resident_mb(program: Program) -> float:
    return float(sum(member.memory_info().rss for member in program.family())) / 1e6


async def get_json(url: str) -> Any:
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.json()
