"""The demo's simulated servers, and the pools that name them."""

from dataclasses import dataclass, replace
from typing import Any

from yarl import URL

from llmproxy.fleet.topology import TopologyExtractor
from llmproxy.sim.server import SimServer, SimSettings

MODEL = "demo"
ADAPTER = "demo-lora"
EMBEDDER = "demo-embed"

# The KV cache is small, so that a few dozen users put it to visible use.
_CHAT = SimSettings(model=MODEL, loras=(ADAPTER,), kv_tokens=100_000, tokens_per_event=4, on_sigterm="kill")
_SLOW_CHAT = replace(_CHAT, speed=0.5)
_EMBEDDING = SimSettings(model=EMBEDDER)


@dataclass(frozen=True)
class Server:
    pool: str
    name: str
    zone: str
    node: str
    settings: SimSettings


SERVERS = (
    Server("chat", "sim-1", "eu-1a", "node-1", _CHAT),
    Server("chat", "sim-2", "eu-1a", "node-1", _CHAT),
    Server("chat", "sim-3", "eu-1a", "node-2", _CHAT),
    Server("chat", "sim-4", "eu-1b", "node-3", _CHAT),
    Server("chat", "sim-5", "eu-1b", "node-3", _CHAT),
    Server("chat", "sim-6-slow", "eu-1c", "node-4", _SLOW_CHAT),
    Server("embeddings", "sim-7", "eu-1a", "node-2", _EMBEDDING),
    Server("embeddings", "sim-8", "eu-1a", "node-5", _EMBEDDING),
)


class Fleet:
    def __init__(self) -> None:
        self._urls: dict[Server, URL] = {}
        self._running: dict[Server, SimServer] = {}

    async def start(self, server: Server) -> None:
        """A server that has run before comes back on its port."""
        simulator = self._running[server] = SimServer(server.settings)
        port = self._urls[server].port if server in self._urls else None
        self._urls[server] = URL(await simulator.start(port=port or 0))

    async def kill(self, server: Server) -> None:
        await self._running[server].close()

    async def close(self) -> None:
        for simulator in self._running.values():
            await simulator.close()

    def pools(self) -> dict[str, Any]:
        """Gives the `pools` of a config."""
        pools: dict[str, list[object]] = {}
        for server, url in self._urls.items():
            labels = {TopologyExtractor.zone: server.zone, TopologyExtractor.hostname: server.node}
            pools.setdefault(server.pool, []).append({"url": str(url), "name": server.name, "labels": labels})
        return {name: {"discovery": [{"type": "static", "endpoints": each}]} for name, each in pools.items()}
