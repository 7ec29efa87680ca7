"""The demo's simulated servers, and the pools that name them."""

from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from llmproxy.fleet.topology import TopologyExtractor
from llmproxy.sim.server import SimServer, SimSettings

MODEL = "demo"
ADAPTER = "demo-lora"
EMBEDDER = "demo-embed"

# The KV cache is small, so that a few dozen users put it to visible use.
_CHAT = SimSettings(model=MODEL, loras=(ADAPTER,), kv_tokens=100_000, tokens_per_event=4)
_SLOW_CHAT = replace(_CHAT, speed=0.5)
_EMBEDDING = SimSettings(model=EMBEDDER)


class Server(NamedTuple):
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


async def start_fleet(stack: AsyncExitStack) -> dict[str, Any]:
    """Gives the `pools` of a config. The servers stop with `stack`."""
    pools: dict[str, list[object]] = {}
    for pool, name, zone, node, settings in SERVERS:
        server = SimServer(settings)
        url = await server.start()
        stack.push_async_callback(server.close)
        labels = {TopologyExtractor.zone: zone, TopologyExtractor.hostname: node}
        pools.setdefault(pool, []).append({"url": url, "name": name, "labels": labels})
    return {name: {"discovery": [{"type": "static", "endpoints": each}]} for name, each in pools.items()}
