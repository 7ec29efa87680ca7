"""One connection to a publisher, which gives its batches in order and says where some are missing."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from enum import Enum, auto

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

# With these, what waits to be read takes a few megabytes. The publisher keeps the rest.
_MAX_QUEUED = 64
_MAX_MESSAGE = 16 * 2**20
_CONNECT_TIMEOUT = 3.0
_REPLAY_TIMEOUT = 2.0
_MAX_SOCKETS = 32_768
# A publisher is silent while its engine is idle, so only ZeroMQ's pings show that it is gone.
_PING_INTERVAL_MS = 2000
_PING_TIMEOUT_MS = 10_000


class Break(Enum):
    GAP = auto()  # Batches were lost, and could not be replayed.
    RESTART = auto()  # The numbers have begun again.


class Subscription:
    def __init__(self, address: str, replay_address: str | None, next_number: int | None) -> None:
        """`next_number` is that of an earlier connection to the same publisher, if there was one."""
        self._address = address
        self._replay_address = replay_address
        self._socket = _open(zmq.SUB)
        self._socket.setsockopt(zmq.SUBSCRIBE, b"")
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, _PING_INTERVAL_MS)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, _PING_TIMEOUT_MS)
        # ZeroMQ reconnects in silence, which would hide a restart. So its monitor is read too.
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._next = next_number

    @property
    def next_number(self) -> int | None:
        return self._next

    async def connect(self) -> None:
        """Raises OSError with the cause."""
        try:
            self._socket.connect(self._address)
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                news = await self._monitor.recv_multipart()
        except zmq.ZMQError as error:
            raise OSError(error.strerror) from None
        except TimeoutError:
            raise OSError(f"no connection in {_CONNECT_TIMEOUT:g} s") from None
        if parse_monitor_message(news)["event"] == zmq.EVENT_DISCONNECTED:
            raise OSError("what listens there is no publisher")

    async def read(self, take: Callable[[bytes | Break], Awaitable[None]]) -> None:
        """Returns when the connection is lost. Raises ValueError for a message that is not a batch."""
        reading = asyncio.create_task(self._read_forever(take))
        lost = asyncio.ensure_future(self._monitor.recv_multipart())
        try:
            await asyncio.wait([reading, lost], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            lost.cancel()

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    async def _read_forever(self, take: Callable[[bytes | Break], Awaitable[None]]) -> None:
        while True:
            number, payload = _numbered(await self._socket.recv_multipart())
            if self._next is not None and number < self._next:
                await take(Break.RESTART)
            elif self._next is not None and number > self._next:
                async with aclosing(self._replay(self._next, number)) as replayed:
                    async for missed in replayed:
                        self._next += 1
                        await take(missed)
                if number > self._next:
                    await take(Break.GAP)
            self._next = number + 1
            await take(payload)

    async def _replay(self, start: int, stop: int) -> AsyncGenerator[bytes, None]:
        """Gives the batches from `start` up to `stop`, for as far as none is missing."""
        if self._replay_address is None:
            return
        with suppress(OSError, zmq.ZMQError), _open(zmq.DEALER) as socket:
            socket.connect(self._replay_address)
            await asyncio.wait_for(socket.send_multipart([b"", start.to_bytes(8)]), _REPLAY_TIMEOUT)
            for wanted in range(start, stop):
                number, payload = _numbered(await asyncio.wait_for(socket.recv_multipart(), _REPLAY_TIMEOUT))
                if number != wanted:
                    return
                yield payload


def _open(kind: int) -> zmq.asyncio.Socket:
    context = zmq.asyncio.Context.instance()
    # Each rank takes three sockets, and the default allows 1,023. It counts only before the first is opened.
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    try:
        socket = context.socket(kind)
    except zmq.ZMQError as error:
        raise OSError(error.strerror) from None
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.IPV6, 1)
    socket.setsockopt(zmq.RCVHWM, _MAX_QUEUED)
    socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE)
    return socket


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    """The frames before the last two differ between versions, and between a replay and the rest."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        raise ValueError("a message has no sequence number")
    return int.from_bytes(frames[-2]), frames[-1]
