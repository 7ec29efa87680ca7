"""Sends one rank's KV events over ZeroMQ. Only this module needs the `events` extra."""

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from llmproxy.config.values import Address
from llmproxy.sim.bodies import Body
from llmproxy.sim.settings import SimSettings

_HIGH_WATER_MARK = 100_000
_TOPIC = b""
_END_OF_REPLAY = b"\xff" * 8


class Publisher:
    def __init__(self, settings: SimSettings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        # This is also the sequence number of the next batch.
        self.batches = 0
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=settings.kv_replay_batches)
        self._to_drop = 0
        self._replays_dropped = True
        self._subscribed = False
        self._context = zmq.Context()
        # To a subscriber an XPUB socket is a PUB socket, but it also tells its owner of subscriptions.
        self._live = self._context.socket(zmq.XPUB)
        self._replay = zmq.asyncio.Socket(self._context, zmq.ROUTER)
        self._replaying: asyncio.Task[None] | None = None
        self.port = 0
        self.replay_port: int | None = None

    def start(self, host: str) -> None:
        self.port = self._bind(self._live, host, self._settings.kv_events_port)
        if self._settings.kv_replay_batches:
            self.replay_port = self._bind(self._replay, host, self._settings.kv_replay_port)
            self._replaying = asyncio.create_task(self._serve_replays())

    async def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
            with suppress(asyncio.CancelledError):
                await self._replaying
        self._live.close(linger=0)
        self._replay.close(linger=0)
        # The ports are free again only when this returns.
        await asyncio.to_thread(self._context.term)

    def source(self) -> Body:
        """A vLLM that binds lists `*` as its host, and so does this, though it binds to one host only."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{self.port}",
            "replay_endpoint": f"tcp://*:{self.replay_port}" if self.replay_port else None,
            "buffer_steps": self._settings.kv_replay_batches,
            "hwm": _HIGH_WATER_MARK,
            "max_queue_size": _HIGH_WATER_MARK,
            "topic": _TOPIC.decode(),
        }

    @property
    def has_subscriber(self) -> bool:
        """A batch that leaves before a subscription arrives is lost, so a test waits for this."""
        while self._live.poll(0):
            self._subscribed = self._live.recv().startswith(b"\x01")
        return self._subscribed

    def drop(self, batches: int, *, replayable: bool = True) -> None:
        """Loses the next batches on their way to subscribers. They still take their sequence numbers."""
        self._to_drop = batches
        self._replays_dropped = replayable

    def publish(self, events: list[Body]) -> None:
        as_maps = self._settings.kv_events_form == "map"
        encoded = events if as_maps else [_as_array(event) for event in events]
        payload = msgspec.msgpack.encode([time.time(), encoded, self._rank])
        number = self.batches
        self.batches += 1
        self._buffer.append((number, payload))
        if not self._to_drop:
            self._live.send_multipart([_TOPIC, number.to_bytes(8), payload])
            return
        self._to_drop -= 1
        if not self._replays_dropped:
            # A real buffer loses its oldest batches first, so it never has a hole.
            self._buffer.clear()

    async def _serve_replays(self) -> None:
        # The servers that sent arrays also sent no topic in a replay.
        topic = [_TOPIC] if self._settings.kv_events_form == "map" else []
        while True:
            frames = await self._replay.recv_multipart()
            if len(frames) != 3:
                continue
            head = [frames[0], b"", *topic]
            start = int.from_bytes(frames[2])
            for number, payload in [batch for batch in self._buffer if batch[0] >= start]:
                await self._replay.send_multipart([*head, number.to_bytes(8), payload])
            await self._replay.send_multipart([*head, _END_OF_REPLAY, b""])

    def _bind(self, target: zmq.SyncSocket | zmq.asyncio.Socket, host: str, first_port: int) -> int:
        """As in vLLM, a port that is given rises by the rank."""
        port = first_port + self._rank if first_port else 0
        target.set(zmq.SNDHWM, _HIGH_WATER_MARK)
        target.set(zmq.IPV6, ":" in host)
        # ZeroMQ would take a host's name for that of an interface.
        address = Address(host if ":" in host else socket.gethostbyname(host), port)
        try:
            target.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, str(error)) from error
        return int(target.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def _as_array(event: Body) -> list[object]:
    return [value for name, value in event.items() if name != "session_id"]
