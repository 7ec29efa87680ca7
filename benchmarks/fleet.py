"""A fleet of simulated servers in one process, which costs less CPU than a process for each."""

import asyncio
import gc
import sys

import uvloop

from benchmarks.processes import HOST, Testbed, url_of
from llmproxy.sim.server import SimServer, SimSettings


async def start_fleet(testbed: Testbed, speeds: list[float]) -> list[str]:
    ports = [testbed.port() for _ in speeds]
    servers = (f"{port}:{speed}" for port, speed in zip(ports, speeds, strict=True))
    await testbed.start("the fleet", sys.executable, "-m", "benchmarks.fleet", *servers).until_listening(
        ports[-1]
    )
    return [url_of(port) for port in ports]


async def _serve(servers: list[str]) -> None:
    for port, speed in (server.split(":") for server in servers):
        await SimServer(SimSettings(speed=float(speed), block_size=64, tokens_per_event=32)).start(
            HOST, int(port)
        )
    gc.freeze()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1:]))
