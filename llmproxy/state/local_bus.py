"""The bus between one machine's workers. Messages are appended to rings in shared memory.

No process relays them, and a batched message wakes nobody. A worker calls `catch_up` before it decides
something, and then knows all that the others have published, as one process would.
"""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from llmproxy.state.bus import Message, Subscription, Topic
from llmproxy.state.ring import Ring, RingBusy, create_ring
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

# Topics are kept in three rings, so that one kind cannot push out another. See `LocalBus._ring_of`.
_CAPACITIES = (16 * 2**20, 8 * 2**20, 16 * 2**20)
_POLL_INTERVAL = 0.1
_HURRIED_INTERVAL = 0.01
_HURRY_LASTS = 0.25
_READ_SIZE = 64 * 1024
_READS_PER_TURN = 8
_MAX_UNSENT = 4096


class Wiring(NamedTuple):
    """The descriptors that the supervisor makes, and that its workers inherit."""

    rings: list[int]
    bells: list[tuple[int, int]]  # A pipe for each process. A byte in it says that a message is waiting.

    @classmethod
    def create(cls, processes: int) -> "Wiring":
        bells = [os.pipe() for _ in range(processes)]
        for bell in bells:
            for end in bell:
                os.set_blocking(end, False)
        return cls([create_ring(capacity) for capacity in _CAPACITIES], bells)

    @property
    def descriptors(self) -> list[int]:
        return [*self.rings, *(end for bell in self.bells for end in bell)]


class _Subscription:
    def __init__(self, receive: Callable[[Message], None], on_gap: Callable[[], None] | None) -> None:
        self.receive = receive
        self.on_gap = on_gap
        self.caught_up = asyncio.Event()
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True


_Followers = dict[bytes, tuple[Topic, _Subscription]]  # by the topic's name


class _Cursor:
    """How far this process has read one ring, and who gets what comes next."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.position = 0
        self.followers: _Followers = {}


class LocalBus:
    """A topic can have one subscription in each process."""

    is_local = True
    up = True

    def __init__(self, wiring: Wiring, slot: int, member: str) -> None:
        """`slot` is this process's place among the wiring's bells."""
        self.member = member
        self._cursors = [_Cursor(Ring(descriptor)) for descriptor in wiring.rings]
        self._bell = wiring.bells[slot][0]
        self._bells = [write_end for _, write_end in wiring.bells]
        self._unsent: deque[tuple[Topic, bytes]] = deque(maxlen=_MAX_UNSENT)
        self._is_delivering = False
        self._hurried_until = 0.0
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._bell, self._answer_bell)
        self._timer: asyncio.Handle = self._loop.call_soon(self._poll)

    async def close(self) -> None:
        self._loop.remove_reader(self._bell)
        self._timer.cancel()
        await self._tasks.close()

    async def until_up(self) -> None:
        pass

    def to_shared_time(self, moment: float) -> int:
        """All processes of a machine have the same monotonic clock."""
        return max(int(moment * 1e6), 0)

    def to_local_time(self, shared_time: int) -> float:
        return shared_time / 1e6

    def max_message(self, topic: Topic) -> int:
        return self._ring_of(topic).ring.max_record - 1024

    async def publish(self, *messages: tuple[Topic, bytes]) -> None:
        for topic, data in messages:
            self.send(topic, data)
        self.catch_up()  # The sender may be waiting for its own message.

    def send(self, topic: Topic, data: bytes, sender: str = "") -> None:
        """Publishes without waiting. The supervisor gives `sender` when it speaks for a dead worker."""
        if len(data) > self.max_message(topic):
            log.warning(
                "A message of %d bytes on %s is too large for the other workers", len(data), topic.name
            )
            return
        self._unsent.append((topic, f"{topic.name}\n{sender or self.member}\n".encode() + data))
        self._send_unsent()

    def follow(
        self,
        topics: Sequence[Topic],
        receive: Callable[[Message], None],
        on_gap: Callable[[], None] | None = None,
    ) -> Subscription:
        subscription = _Subscription(receive, on_gap)
        by_cursor: dict[_Cursor, _Followers] = {}
        for topic in topics:
            by_cursor.setdefault(self._ring_of(topic), {})[topic.name.encode()] = (topic, subscription)
        self._tasks.start(self._join(by_cursor, subscription))
        return subscription

    def catch_up(self, on: Topic | None = None) -> None:
        """Delivers what has been published, or with `on` only what is in that topic's ring.

        A long backlog is delivered over several turns of the loop.
        """
        if self._is_delivering:
            return
        for cursor in [self._ring_of(on)] if on else self._cursors:
            if cursor.followers and cursor.position != cursor.ring.end:
                with suppress(RingBusy):
                    self._read_to_end(cursor)

    def hurry(self) -> None:
        """Reads more often for a moment, because a request is waiting for what the others do."""
        now = monotonic()
        was_hurried = now < self._hurried_until
        self._hurried_until = now + _HURRY_LASTS
        if not was_hurried:
            self._poll_soon()

    def _ring_of(self, topic: Topic) -> _Cursor:
        if not topic.is_batched:
            return self._cursors[2]
        return self._cursors[0 if topic.kept_bytes else 1]

    def _send_unsent(self) -> None:
        while self._unsent:
            topic, record = self._unsent[0]
            try:
                self._ring_of(topic).ring.append(record)
            except RingBusy:
                self.hurry()  # The next poll tries again.
                return
            self._unsent.popleft()
            for bell in () if topic.is_batched else self._bells:
                with suppress(BlockingIOError):  # A full pipe has been rung often enough.
                    os.write(bell, b"!")

    def _answer_bell(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._bell, 65536)
        self.catch_up()

    def _poll(self) -> None:
        interval = _HURRIED_INTERVAL if monotonic() < self._hurried_until else _POLL_INTERVAL
        self._timer = self._loop.call_later(interval, self._poll)
        self._send_unsent()
        self.catch_up()

    def _read_to_end(self, cursor: _Cursor) -> None:
        end = cursor.ring.end
        for _ in range(_READS_PER_TURN):
            self._read(cursor)
            if cursor.position >= end:
                return
        self._poll_soon()

    def _poll_soon(self) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_soon(self._poll)

    def _read(self, cursor: _Cursor) -> None:
        batch = cursor.ring.read(cursor.position, _READ_SIZE)
        cursor.position = batch.next_position
        if batch.has_gap:
            for subscription in {subscription for _, subscription in cursor.followers.values()}:
                if subscription.on_gap and not subscription.is_cancelled:
                    subscription.on_gap()
        self._deliver(batch.records, cursor.followers, is_history=False)

    async def _join(self, by_cursor: dict[_Cursor, _Followers], subscription: _Subscription) -> None:
        for cursor, followers in by_cursor.items():
            await self._replay(cursor, followers)
            cursor.followers.update(followers)
        subscription.caught_up.set()

    async def _replay(self, cursor: _Cursor, followers: _Followers) -> None:
        """Reads for new followers alone, and returns at the very place where the earlier ones are."""
        position = 0
        while True:
            if not cursor.followers:
                cursor.position = cursor.ring.end
            if position < cursor.position:
                with suppress(RingBusy):
                    batch = cursor.ring.read(position, min(cursor.position - position, _READ_SIZE))
                    position = batch.next_position
                    self._deliver(batch.records, followers, is_history=True)
            if position == cursor.position:
                return
            await asyncio.sleep(0)

    def _deliver(self, records: list[bytes], followers: _Followers, is_history: bool) -> None:
        messages: dict[object, tuple[_Subscription, Message]] = {}
        for number, record in enumerate(records):
            name, sender, data = record.split(b"\n", 2)
            if follower := followers.get(name):
                topic, subscription = follower
                key = (name, sender) if topic.is_snapshot else number
                messages[key] = (subscription, Message(topic, sender.decode(), data, is_history))
        self._is_delivering = True
        for subscription, message in messages.values():
            try:
                if not subscription.is_cancelled:
                    subscription.receive(message)
            except Exception:  # The caller may be a request, which must not fail for this.
                log.exception("A message from another worker could not be applied")
        self._is_delivering = False
