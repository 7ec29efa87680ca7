"""What it costs to follow the KV events of a fleet whose caches are full and churning.

The feeds run in this process, on real sockets. Every server sends a burst at the same moment.
"""

import asyncio
import random
import time
from collections import deque
from collections.abc import Iterator

import msgspec
import psutil
import zmq

from benchmarks.growth.rig import Figure, Rig
from benchmarks.processes import HOST
from llmproxy.app.tuning import tune_collector
from llmproxy.config.schema import PoolConfig
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.mirror.contract import tag_of
from llmproxy.fleet.pool import Pool
from llmproxy.kv_events.feed import Feed
from llmproxy.kv_events.loop_share import LoopShare
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.prompt_blocks import hash_blocks

_SERVERS = 64
_CACHE_TOKENS = 2**20
_PROMPT_TOKENS = 8192
_CHUNK_TOKENS = 2048
_BLOCK_TOKENS = 16
_FILLS = 2
_PROMPTS_IN_A_BURST = 4
_TOKEN_IDS = msgspec.Raw(msgspec.msgpack.encode(list(range(1000, 1000 + _CHUNK_TOKENS))))


class _Server:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.socket = context.socket(zmq.XPUB)
        self.port = self.socket.bind_to_random_port(f"tcp://{HOST}")
        self._number = 0
        self._cached: deque[int] = deque()  # Each prompt is kept as the seed of its hashes.

    def publish(self, tag: str) -> None:
        self._cached.append(random.getrandbits(64))
        is_full = len(self._cached) * _PROMPT_TOKENS > _CACHE_TOKENS
        evicted = _hashes(self._cached.popleft()) if is_full else []
        for events in _batches(_hashes(self._cached[-1]), evicted, tag):
            self.socket.send_multipart(
                [b"", self._number.to_bytes(8), msgspec.msgpack.encode([0.0, events, 0])]
            )
            self._number += 1


def _hashes(seed: int) -> list[int]:
    draw = random.Random(seed)
    return [draw.getrandbits(64) for _ in range(_PROMPT_TOKENS // _BLOCK_TOKENS)]


def _batches(hashes: list[int], evicted: list[int], tag: str) -> Iterator[list[dict[str, object]]]:
    """As vLLM sends them: a batch for each chunk, with one event for each evicted block."""
    step = _CHUNK_TOKENS // _BLOCK_TOKENS
    for start in range(0, len(hashes), step):
        removals: list[dict[str, object]] = [
            {"type": "BlockRemoved", "block_hashes": [key], "medium": "GPU"}
            for key in evicted[::-1][start : start + step]
        ]
        store: dict[str, object] = {
            "type": "BlockStored",
            "block_hashes": hashes[start : start + step],
            "parent_block_hash": hashes[start - 1] if start else None,
            "token_ids": _TOKEN_IDS,
            "block_size": _BLOCK_TOKENS,
            "medium": "GPU",
            "session_id": tag,
        }
        yield [*removals, store]


async def _until_read(pool: Pool, last_prompts: dict[Endpoint, list[int]]) -> float:
    """Gives the longest turn of the loop meanwhile."""
    longest = 0.0
    for endpoint, blocks in last_prompts.items():
        assert endpoint.mirror is not None
        while not (hit := endpoint.mirror.find(blocks, 0)) or hit.tokens < _PROMPT_TOKENS:
            started = time.perf_counter()
            await asyncio.sleep(0)
            longest = max(longest, time.perf_counter() - started)
        pool.cache.scraped(endpoint, time.monotonic())
    return longest


async def measure(rig: Rig, _seconds: float) -> list[Figure]:
    config = PoolConfig.model_validate({"discovery": ["static"]})
    pool = Pool("default", config)
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    rig.callback(context.destroy, linger=0)
    share = LoopShare()
    servers, reading = [], []
    for number in range(_SERVERS * rig.scale):
        server = _Server(context, Endpoint(EndpointSpec(HOST, number, str(number)), config, pool.pace))
        server.endpoint.cache_tokens = _CACHE_TOKENS
        feed = Feed(server.endpoint, f"tcp://{HOST}:{server.port}", None, share)
        connected = asyncio.Event()
        reading.append(asyncio.create_task(feed.run(connected.set)))
        await connected.wait()
        await asyncio.to_thread(server.socket.recv)  # The subscription has arrived.
        servers.append(server)
    tune_collector()
    memory_before = psutil.Process().memory_info().rss
    bursts = _CACHE_TOKENS // _PROMPT_TOKENS // _PROMPTS_IN_A_BURST
    longest_turn = cpu_seconds = 0.0
    try:
        for burst in range(_FILLS * bursts):
            last_prompts = {}
            for server in servers * _PROMPTS_IN_A_BURST:
                blocks = last_prompts[server.endpoint] = hash_blocks([random.randbytes(4 * _PROMPT_TOKENS)])[
                    ::-1
                ]
                pool.cache.record_prompt(server.endpoint, blocks, _PROMPT_TOKENS, time.monotonic())
                server.publish(tag_of(blocks))
            started = time.thread_time()
            longest_turn = max(longest_turn, await _until_read(pool, last_prompts))
            cpu_seconds += time.thread_time() - started if burst >= bursts else 0
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
    memory = psutil.Process().memory_info().rss - memory_before
    tokens = len(servers) * _CACHE_TOKENS * (_FILLS - 1)
    return [
        Figure(
            f"memory for {len(servers)} servers of a million cached tokens",
            memory / 1e6,
            "MB",
            512 * rig.scale,
        ),
        Figure("CPU for a million tokens stored and as many evicted", cpu_seconds / tokens * 1e9, "ms"),
        Figure("longest turn of the loop in a burst from all", longest_turn * 1e3, "ms", 50),
    ]
