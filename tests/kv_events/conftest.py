import asyncio
from contextlib import suppress

import msgspec
import pytest
import zmq
import zmq.asyncio

from llmproxy.fleet.mirror.mirror import Mirror
from llmproxy.kv_events.feed import Feed
from tests.support.backend import answer
from tests.support.waiting import eventually


class Publisher:
    """A publisher that a test scripts batch by batch."""

    def __init__(self):
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._replay = self._context.socket(zmq.ROUTER)
        self.port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self.replay_port = self._replay.bind_to_random_port("tcp://127.0.0.1")
        self.number = 0
        self.kept = {}
        self.replay_head = [b""]  # Older servers send no topic.
        self._replaying = asyncio.create_task(self._serve_replays())

    def source(self, replay=True):
        replay_endpoint = f"tcp://*:{self.replay_port}" if replay else None
        return {"endpoint": f"tcp://*:{self.port}", "replay_endpoint": replay_endpoint}

    async def drop_connections(self):
        self._socket.close(linger=0)
        self._socket = self._context.socket(zmq.XPUB)

        def is_bound():
            with suppress(zmq.ZMQError):
                return self._socket.bind(f"tcp://127.0.0.1:{self.port}")

        await eventually(is_bound)

    async def until_subscribed(self):
        while await self._socket.recv() != b"\1":
            pass

    async def send(self, *events, lost=False):
        await self.send_payload(msgspec.msgpack.encode([1.5, events, 0]), lost)

    async def send_payload(self, payload, lost=False):
        self.kept[self.number] = payload
        if not lost:
            await self._socket.send_multipart([b"", self.number.to_bytes(8), payload])
        self.number += 1

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            batches = [(n, payload) for n, payload in self.kept.items() if n >= int.from_bytes(start)]
            for number, payload in [*batches, (2**64 - 1, b"")]:
                await self._replay.send_multipart(
                    [client, b"", *self.replay_head, number.to_bytes(8), payload]
                )

    def close(self):
        self._replaying.cancel()
        self._context.destroy(linger=0)


@pytest.fixture
async def publisher():
    started = []

    def start():
        started.append(Publisher())
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def applied(monkeypatch):
    """The events that any mirror has taken."""
    events = []
    apply = Mirror.apply

    def record(mirror, event, now):
        apply(mirror, event, now)
        events.append(event)

    monkeypatch.setattr(Mirror, "apply", record)
    return events


@pytest.fixture
def batches_read(monkeypatch):
    """The batches that any feed has applied in full."""
    batches = []
    take = Feed._take

    async def record(feed, batch):
        await take(feed, batch)
        batches.append(batch)

    monkeypatch.setattr(Feed, "_take", record)
    return batches


@pytest.fixture
def followed(backend, proxy, publisher):
    """Gives a proxy, its one server, and that server's publisher, once the proxy has subscribed."""

    async def start(replay=True, **options):
        events = publisher()
        server = await backend("a", **{"script": answer, **options})
        server.pages["/kv_event_sources"] = lambda received: received.reply({"0": events.source(replay)})
        gateway = await proxy(server)
        await events.until_subscribed()
        await eventually(lambda: gateway.endpoint("a").cache_source == "events")
        return gateway, server, events

    return start
