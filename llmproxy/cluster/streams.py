"""How replicas tell each other things: they append messages to streams in the store, and read them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from llmproxy.cluster.store import Command, Store, StoreDown
from llmproxy.waiting import TimeSlice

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


class Stream(NamedTuple):
    """A log of messages, which all replicas read in one order."""

    name: str
    # The latest messages are kept, up to this size in all. With 0 a few hundred are.
    kept_bytes: int = 0
    # No request waits for these messages, so a reader may let them gather for a moment.
    is_batched: bool = False
    # A message replaces the earlier ones of its sender, so it is no loss to miss those.
    is_snapshot: bool = False

    def append_commands(self, store: Store, data: bytes) -> list[Command]:
        key = store.key(self.name)
        if self.kept_bytes:
            return [("EVAL", _APPEND_SCRIPT, 2, key, f"{key}:size", store.replica_id, data, self.kept_bytes)]
        return [
            ("XADD", key, "MAXLEN", "~", _KEPT_MESSAGES, "*", "from", store.replica_id, "data", data),
            ("EXPIRE", key, _SHORT_STREAM_TTL),
        ]


class Message(NamedTuple):
    stream: Stream
    sender: str
    data: bytes
    is_history: bool  # It was appended before we began to read.


class Reader:
    """Reads some streams: first all that the store still holds, then each message as it comes.

    `receive` gets our own messages too, and raises ValueError for one that it cannot read. `on_gap` is called
    when messages were trimmed before we had read them.
    """

    def __init__(
        self,
        store: Store,
        streams: Sequence[Stream],
        receive: Callable[[Message], None],
        on_gap: Callable[[], None] | None = None,
    ) -> None:
        self.caught_up = asyncio.Event()  # It is set once the history has been delivered.
        self._store = store
        self._streams = {store.key(stream.name).encode(): stream for stream in streams}
        self._receive = receive
        self._on_gap = on_gap
        self._is_batched = all(stream.is_batched for stream in streams)
        self._cursors = dict.fromkeys(self._streams, _STREAM_START)
        self._data_losses = store.data_losses

    async def read_forever(self) -> None:
        while True:
            await self._store.until_up()
            with suppress(StoreDown):
                has_more = await self._read_page()
                if not has_more:
                    self.caught_up.set()
                    if self._is_batched:
                        await asyncio.sleep(_BATCH_DELAY)

    async def _read_page(self) -> bool:
        """Delivers a page of each stream. Gives True if more messages may be waiting."""
        if self._data_losses != self._store.data_losses:
            # Ids begin with the time, so a new server with an earlier clock gives ids behind our cursors.
            self._data_losses = self._store.data_losses
            self._cursors = dict.fromkeys(self._cursors, _STREAM_START)
        cursors = self._cursors
        block: Command = ("BLOCK", int(_BLOCK_FOR * 1000)) if self.caught_up.is_set() else ()
        command = ("XREAD", "COUNT", _PAGE_SIZE, *block, "STREAMS", *cursors, *cursors.values())
        [reply] = await self._store.run(command, blocks_for=_BLOCK_FOR)
        pages: dict[bytes, list[_Entry]] = {key: page for key, page in reply or () if page}
        for key, page in pages.items():
            if self._on_gap and len(page) == _PAGE_SIZE and await self._was_trimmed(key):
                self._on_gap()
            cursors[key] = page[-1][0]
            await self._deliver(self._streams[key], page)
        return any(len(page) == _PAGE_SIZE for page in pages.values())

    async def _was_trimmed(self, key: bytes) -> bool:
        cursor = self._cursors[key]
        if cursor == _STREAM_START or self._streams[key].is_snapshot:
            return False
        [found] = await self._store.run(("XRANGE", key, cursor, cursor))
        return not found

    async def _deliver(self, stream: Stream, page: list[_Entry]) -> None:
        is_history = not self.caught_up.is_set()
        time_slice = TimeSlice()
        for _, fields in page:
            sender = fields.get(b"from", b"").decode(errors="replace")
            with self._store.ignoring_unreadable():
                self._receive(Message(stream, sender, fields.get(b"data", b""), is_history))
            await time_slice.yield_if_used_up()
