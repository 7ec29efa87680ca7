"""The bus between replicas. Each topic is a stream in the store."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from llmproxy.state.bus import Message, Subscription, Topic
from llmproxy.state.store import Command, Store, StoreDown
from llmproxy.state.timeslice import TimeSlice
from llmproxy.tasks import Tasks

_KEPT_MESSAGES = 256
_SHORT_STREAM_TTL = 60
# A page is smaller than a full stream. So if unread messages were trimmed, the next page is full.
_PAGE_SIZE = 64
_BLOCK_FOR = 0.5
# This wait after each read lets messages gather, so that a busy replica reads them in batches.
_BATCH_DELAY = 0.002
_STREAM_START = b"0-0"
# Appends a message, and trims the stream to a number of bytes. The store itself can only cap a stream by
# count, and one message may be a thousand times the size of another.
_APPEND_SCRIPT = """
local stream = KEYS[1]
local counter = KEYS[2]
if redis.call('EXISTS', stream) == 0 then redis.call('DEL', counter) end
redis.call('XADD', stream, '*', 'from', ARGV[1], 'data', ARGV[2])
local size = redis.call('INCRBY', counter, #ARGV[2])
local length = redis.call('XLEN', stream)
while size > tonumber(ARGV[3]) and length > 1 do
  local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][2]
  size = redis.call('DECRBY', counter, #oldest[#oldest])
  length = length - 1
  redis.call('XTRIM', stream, 'MAXLEN', length)
end
redis.call('EXPIRE', stream, 3600)
redis.call('EXPIRE', counter, 3600)
"""

_Entry = tuple[bytes, dict[bytes, bytes]]  # its id in the stream, and its fields


class StoreBus:
    is_local = False

    def __init__(self, store: Store) -> None:
        self.store = store
        self.member = store.replica_id
        self.to_shared_time = store.to_shared_time
        self.to_local_time = store.to_local_time
        self._tasks = Tasks()

    @property
    def up(self) -> bool:
        return self.store.up

    async def until_up(self) -> None:
        await self.store.until_up()

    async def publish(self, *messages: tuple[Topic, bytes], after: Sequence[Command] = ()) -> None:
        """The commands in `after` run first, in the same round trip."""
        commands = list(after)
        for topic, data in messages:
            commands += self._append_commands(topic, data)
        await self.store.run(*commands)

    def follow(
        self,
        topics: Sequence[Topic],
        receive: Callable[[Message], None],
        on_gap: Callable[[], None] | None = None,
    ) -> Subscription:
        return _Reader(self.store, topics, receive, on_gap, self._tasks)

    async def close(self) -> None:
        """Ends all subscriptions. Publishing works until the store is closed."""
        await self._tasks.close()

    def _append_commands(self, topic: Topic, data: bytes) -> list[Command]:
        stream = self.store.key(topic.name)
        if topic.kept_bytes:
            keys = (stream, f"{stream}:size")
            return [("EVAL", _APPEND_SCRIPT, 2, *keys, self.member, data, topic.kept_bytes)]
        return [
            ("XADD", stream, "MAXLEN", "~", _KEPT_MESSAGES, "*", "from", self.member, "data", data),
            ("EXPIRE", stream, _SHORT_STREAM_TTL),
        ]


class _Reader:
    """Reads some streams: first all that the store still holds, then each message as it comes."""

    def __init__(
        self,
        store: Store,
        topics: Sequence[Topic],
        receive: Callable[[Message], None],
        on_gap: Callable[[], None] | None,
        tasks: Tasks,
    ) -> None:
        self.caught_up = asyncio.Event()
        self._store = store
        self._topics = {store.key(topic.name).encode(): topic for topic in topics}
        self._receive = receive
        self._on_gap = on_gap
        self._is_batched = all(topic.is_batched for topic in topics)
        self._cursors = dict.fromkeys(self._topics, _STREAM_START)
        self._must_rewind = False
        self._is_cancelled = False
        store.on_data_loss.append(self._rewind)
        self._task = tasks.keep_running(self._read_forever)

    def cancel(self) -> None:
        if not self._is_cancelled:
            self._is_cancelled = True
            self._store.on_data_loss.remove(self._rewind)
            self._task.cancel()

    async def _read_forever(self) -> None:
        while not self._is_cancelled:
            await self._store.until_up()
            with suppress(StoreDown):
                has_more = await self._read_page()
                if not has_more:
                    self.caught_up.set()
                    if self._is_batched:
                        await asyncio.sleep(_BATCH_DELAY)

    def _rewind(self) -> None:
        """Ids begin with the time, so a new server with an earlier clock gives ids behind our cursors.

        The cursors are reset before the next read, because one that is under way would overwrite them.
        """
        self._must_rewind = True

    async def _read_page(self) -> bool:
        """Delivers a page of each stream. Gives True if more messages may be waiting."""
        if self._must_rewind:
            self._must_rewind = False
            self._cursors = dict.fromkeys(self._cursors, _STREAM_START)
        cursors = self._cursors
        block: Command = ("BLOCK", int(_BLOCK_FOR * 1000)) if self.caught_up.is_set() else ()
        command = ("XREAD", "COUNT", _PAGE_SIZE, *block, "STREAMS", *cursors, *cursors.values())
        [reply] = await self._store.run(command, blocks_for=_BLOCK_FOR)
        pages: dict[bytes, list[_Entry]] = {stream: page for stream, page in reply or () if page}
        for stream, page in pages.items():
            if self._on_gap and len(page) == _PAGE_SIZE and await self._was_trimmed(stream):
                self._on_gap()
            cursors[stream] = page[-1][0]
            await self._deliver(self._topics[stream], page)
        return any(len(page) == _PAGE_SIZE for page in pages.values())

    async def _was_trimmed(self, stream: bytes) -> bool:
        cursor = self._cursors[stream]
        if cursor == _STREAM_START or self._topics[stream].is_snapshot:
            return False
        [found] = await self._store.run(("XRANGE", stream, cursor, cursor))
        return not found

    async def _deliver(self, topic: Topic, page: list[_Entry]) -> None:
        is_history = not self.caught_up.is_set()
        time_slice = TimeSlice()
        for _, fields in page:
            sender = fields.get(b"from", b"").decode(errors="replace")
            self._receive(Message(topic, sender, fields.get(b"data", b""), is_history))
            await time_slice.yield_if_used_up()
