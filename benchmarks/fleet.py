"""A fleet of simulated servers in one process, which costs less CPU than a process for each."""

import asyncio
import gc
import json
import sys
from dataclasses import asdict, dataclass
from typing import Literal

import uvloop

from benchmarks.processes import HOST, Testbed, url_of
from llmproxy.sim.server import SimServer, SimSettings

# Large events keep the CPU low enough for several fleets to run side by side.
_TOKENS_PER_EVENT = 32


@dataclass(frozen=True)
class ServerSpec:
    speed: float = SimSettings.speed
    kv_tokens: int = SimSettings.kv_tokens
    offload_tokens: int = SimSettings.offload_tokens
    tokens_per_event: int = _TOKENS_PER_EVENT
    ranks: int = SimSettings.ranks
    hide_ranks: bool = False
    kv_events: bool = False
    kv_connector: Literal["nixl"] | None = None
    location: str = SimSettings.location


async def start_fleet(testbed: Testbed, servers: list[ServerSpec]) -> list[str]:
    ports = [testbed.port() for _ in servers]
    plan = json.dumps({port: asdict(server) for port, server in zip(ports, servers, strict=True)})
    program = testbed.start("the fleet", sys.executable, "-m", "benchmarks.fleet", plan)
    await program.until_listening(ports[-1])
    return [url_of(port) for port in ports]


async def _serve(plan: str) -> None:
    for port, spec in json.loads(plan).items():
        settings = SimSettings(**spec)
        await SimServer(settings).start(HOST, int(port))
    gc.freeze()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
