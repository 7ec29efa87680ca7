"""Reads the other replicas' messages: first all that the store still holds, then each as it comes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from llmproxy.state import wire
from llmproxy.state.peers import Peers, Turns
from llmproxy.state.sessions import Sessions
from llmproxy.state.store import FORMAT, Command, Store, StoreDown

log = logging.getLogger(__name__)

_PAGE = 64  # fewer than a full stream holds, so messages can only have been missed before a full page
_BLOCK = 0.5
_PAUSE = 0.002
_START = b"0-0"

_Message = tuple[bytes, dict[bytes, bytes]]


class Follower:
    def __init__(self, store: Store, sessions: Sessions, peers: Peers, on_gap: Callable[[], None]) -> None:
        self._store, self._sessions, self._peers, self._on_gap = store, sessions, peers, on_gap
        self.ignored = 0
        self.caught_up = asyncio.Event()
        self._own_id = store.replica_id.encode()
        self._load, self._events = store.key("load").encode(), store.key("events").encode()
        self._cursors = {self._load: _START, self._events: _START}
        self._rewind = False
        store.on_loss.append(self._note_loss)

    async def run(self) -> None:
        while True:
            await self._store.until_up()
            with suppress(StoreDown):
                if not await self._read():
                    self.caught_up.set()
                    await asyncio.sleep(_PAUSE)

    async def _read(self) -> bool:
        """True when more is waiting."""
        if self._rewind:
            # Ids begin with the time, so a new server with an earlier clock gives ids behind our cursors.
            self._rewind, self._cursors = False, dict.fromkeys(self._cursors, _START)
        cursors, before = self._cursors, self._cursors[self._events]
        block: Command = ("BLOCK", int(_BLOCK * 1000)) if self.caught_up.is_set() else ()
        command = ("XREAD", "COUNT", _PAGE, *block, "STREAMS", *cursors, *cursors.values())
        [reply] = await self._store.run(command, blocks_for=_BLOCK)
        pages: dict[bytes, list[_Message]] = dict(reply or ())
        load, events = pages.get(self._load, []), pages.get(self._events, [])
        if len(events) == _PAGE and before != _START:
            [still_there] = await self._store.run(("XRANGE", self._events, before, before))
            if not still_there:
                self._on_gap()
        cursors.update({stream: page[-1][0] for stream, page in pages.items() if page})
        self._take_load(load)
        await self._take_events(events)
        return _PAGE in (len(load), len(events))

    def _note_loss(self) -> None:
        self._rewind = True

    def _take_load(self, messages: list[_Message]) -> None:
        heard = {self._own_id}
        for _, fields in reversed(messages):  # each replaces its sender's earlier ones
            if (sender := fields.get(b"from", b"")) in heard:
                continue
            try:
                message = wire.read_load(fields.get(b"data", b""))
            except ValueError:
                self._ignore()
                continue
            heard.add(sender)
            if message.leaving:
                self._peers.forget(sender)
            else:
                self._peers.report(sender, message.load, self._store.to_local_time(message.at))
        if len(heard) > 1:
            self._peers.apply_load()

    async def _take_events(self, messages: list[_Message]) -> None:
        turns = Turns()
        for _, fields in messages:
            if fields.get(b"from") == self._own_id:
                continue
            try:
                entries, prompts = wire.read_events(fields.get(b"data", b""), self._store)
            except ValueError:
                self._ignore()
                continue
            for entry in entries:
                self._sessions.merge(entry)
            for prompt in prompts:
                self._peers.sent(prompt)
            await turns.give_way()

    def _ignore(self) -> None:
        if not self.ignored:
            log.warning("The store holds messages that are not of format %d; they are ignored", FORMAT)
        self.ignored += 1
