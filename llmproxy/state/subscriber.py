"""Reads the other replicas' messages: first all that the store still holds, then each as it comes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from llmproxy.state import wire
from llmproxy.state.peers import Peers
from llmproxy.state.sessions import Sessions
from llmproxy.state.store import FORMAT, Command, Store, StoreDown
from llmproxy.state.timeslice import TimeSlice

log = logging.getLogger(__name__)

# A page is smaller than a full stream. So if unread messages were trimmed, the next page is full.
_PAGE_SIZE = 64
_BLOCK_FOR = 0.5
# This wait after each read lets messages gather, so that a busy replica reads them in batches.
_BATCH_DELAY = 0.002
_STREAM_START = b"0-0"

_Message = tuple[bytes, dict[bytes, bytes]]  # its id in the stream, and its fields


class Subscriber:
    def __init__(self, store: Store, sessions: Sessions, peers: Peers, on_gap: Callable[[], None]) -> None:
        """`on_gap` is called when events may have been trimmed from the stream before we read them."""
        self._store = store
        self._sessions = sessions
        self._peers = peers
        self._on_gap = on_gap
        self.unreadable = 0  # messages that were ignored
        self.caught_up = asyncio.Event()
        self._own_id = store.replica_id.encode()
        self._load_stream = store.key("load").encode()
        self._event_stream = store.key("events").encode()
        self._cursors = {self._load_stream: _STREAM_START, self._event_stream: _STREAM_START}
        self._must_rewind = False
        store.on_data_loss.append(self._rewind)

    async def run(self) -> None:
        while True:
            await self._store.until_up()
            with suppress(StoreDown):
                has_more = await self._read_page()
                if not has_more:
                    self.caught_up.set()
                    await asyncio.sleep(_BATCH_DELAY)

    def _rewind(self) -> None:
        """Ids begin with the time, so a new server with an earlier clock gives ids behind our cursors.

        The cursors are reset before the next read, because one that is under way would overwrite them.
        """
        self._must_rewind = True

    async def _read_page(self) -> bool:
        """Applies a page of each stream. Gives True if more messages may be waiting."""
        if self._must_rewind:
            self._must_rewind = False
            self._cursors = dict.fromkeys(self._cursors, _STREAM_START)
        cursors = self._cursors
        block: Command = ("BLOCK", int(_BLOCK_FOR * 1000)) if self.caught_up.is_set() else ()
        command = ("XREAD", "COUNT", _PAGE_SIZE, *block, "STREAMS", *cursors, *cursors.values())
        [reply] = await self._store.run(command, blocks_for=_BLOCK_FOR)
        pages: dict[bytes, list[_Message]] = dict(reply or ())
        load = pages.get(self._load_stream, [])
        events = pages.get(self._event_stream, [])
        if len(events) == _PAGE_SIZE and await self._was_trimmed(cursors[self._event_stream]):
            self._on_gap()
        cursors.update({stream: page[-1][0] for stream, page in pages.items() if page})
        self._apply_load(load)
        await self._apply_events(events)
        return _PAGE_SIZE in (len(load), len(events))

    async def _was_trimmed(self, event_id: bytes) -> bool:
        if event_id == _STREAM_START:
            return False
        [found] = await self._store.run(("XRANGE", self._event_stream, event_id, event_id))
        return not found

    def _apply_load(self, messages: list[_Message]) -> None:
        # A message holds all of its sender's load, so only the latest of each sender is read.
        senders: set[bytes] = set()
        for _, fields in reversed(messages):
            sender = fields.get(b"from", b"")
            if sender == self._own_id or sender in senders:
                continue
            try:
                message = wire.read_load(fields.get(b"data", b""))
            except ValueError:
                self._count_unreadable()
                continue
            senders.add(sender)
            if message.leaving:
                self._peers.forget(sender)
            else:
                self._peers.record_load(sender, message.load, self._store.to_local_time(message.at))
        if senders:
            self._peers.apply_load()

    async def _apply_events(self, messages: list[_Message]) -> None:
        time_slice = TimeSlice()
        for _, fields in messages:
            if fields.get(b"from") == self._own_id:
                continue
            try:
                entries, prefix_events = wire.read_events(fields.get(b"data", b""), self._store)
            except ValueError:
                self._count_unreadable()
                continue
            for entry in entries:
                self._sessions.merge(entry)
            for event in prefix_events:
                self._peers.apply_prefix_event(event)
            await time_slice.yield_if_used_up()

    def _count_unreadable(self) -> None:
        if not self.unreadable:
            log.warning("The store holds messages that are not of format %d; they are ignored", FORMAT)
        self.unreadable += 1
