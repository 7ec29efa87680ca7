"""One llmproxy in front of a simulated fleet, for benchmarks that compare the settings of a pool."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import aiohttp
import yaml

from benchmarks.fleet import ServerSpec, start_fleet
from benchmarks.lanes import Lane
from benchmarks.processes import HOST, Testbed, url_of
from benchmarks.routers import Config, Replica, Router


@dataclass(frozen=True)
class Setup:
    name: str
    servers: list[ServerSpec]
    # These are the pool's keys, apart from its discovery.
    pool: Config
    # There is one for each server, or none at all.
    labels: tuple[dict[str, str], ...] = ()


@dataclass(frozen=True)
class Pool:
    setup: Setup
    lane: Lane
    admin_url: str

    async def endpoints(self) -> list[dict[str, Any]]:
        """Gives the servers as the proxy sees them."""
        async with aiohttp.request("GET", f"{self.admin_url}/api/endpoints", raise_for_status=True) as reply:
            return list((await reply.json())["endpoints"])


async def start_pool(testbed: Testbed, setup: Setup) -> Pool:
    """Returns once the proxy has found every server ready."""
    urls = await start_fleet(testbed, setup.servers)
    labels = setup.labels or tuple({} for _ in urls)
    endpoints = [{"url": url, "labels": each} for url, each in zip(urls, labels, strict=True)]
    discovery = [{"type": "static", "endpoints": endpoints}]
    path = testbed.folder() / "llmproxy.yaml"
    path.write_text(yaml.safe_dump({"pools": {"default": {**setup.pool, "discovery": discovery}}}))
    port = testbed.port()
    admin_port = testbed.port()
    flags = ["--config", path, "--host", HOST, "--port", port, "--admin", f"{HOST}:{admin_port}"]
    program = testbed.start(setup.name, sys.executable, "-m", "llmproxy", "serve", *flags)
    lane = Lane(Router(setup.name), [Replica(url_of(port), program)], urls, random.Random(0))
    pool = Pool(setup, lane, url_of(admin_port))

    async def all_ready() -> bool:
        return [each["state"] for each in await pool.endpoints()] == ["ready"] * len(urls)

    await program.until(all_ready)
    await program.until_listening(port)
    return pool
