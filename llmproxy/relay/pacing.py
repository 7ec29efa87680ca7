"""Keeps the event loop's turns short when streams fill the core, so that new requests are still served.

A turn of the loop reads every socket that has data, and a new request takes about a dozen turns. On a full
core every stream has data in every turn. So streams are then read in rounds, one group after another. Their
events wait in the kernel meanwhile, and pass several to a write, which costs far less for each.
"""

import asyncio
import math
from time import monotonic
from typing import Protocol

_CHECK_INTERVAL = 0.05
# A burst makes one turn long, but only a full core makes several in a row long.
_LONG_TURN = 0.004
_LONG_TURNS = 3
_OVERDUE = 0.1
# Reading this many streams takes a few milliseconds, so fewer are never paced.
GROUP = 64
# Past this many groups they grow instead, so that a stream's wait stays a bounded number of turns.
_MAX_GROUPS = 32


class Paced(Protocol):
    heard_at: float

    def pace(self, may_read: bool) -> None:
        """Stops or resumes reading from the back end. It must not override a client's backpressure."""


class Pacer:
    def __init__(self) -> None:
        # Whatever a back end sent before this moment has had its turn. Time limits must not look past it.
        self.read_up_to = math.inf
        self._streams: dict[Paced, None] = {}
        self._overdue_at = math.inf

    @property
    def is_pacing(self) -> bool:
        return self.read_up_to < math.inf

    def add(self, stream: Paced) -> None:
        """Takes a stream that has had its first token."""
        self._streams[stream] = None

    def discard(self, stream: Paced) -> None:
        if stream in self._streams:
            del self._streams[stream]
            if self.is_pacing:
                stream.pace(True)

    def check_overdue(self) -> None:
        """Called from within a turn, by a stream that has fallen behind.

        While over 1,024 sockets have data, libuv polls up to 48 times before it runs any timer or task.
        `run` would then come seconds late.
        """
        if monotonic() > self._overdue_at:
            self._start()

    async def run(self) -> None:
        while True:
            self._overdue_at = monotonic() + _CHECK_INTERVAL + _OVERDUE
            await asyncio.sleep(_CHECK_INTERVAL)
            if not self.is_pacing and len(self._streams) > GROUP and await _is_core_full():
                self._start()
            if self.is_pacing:
                try:
                    await self._read_in_rounds()
                finally:
                    self.read_up_to = math.inf
                    self._pace(list(self._streams), True)

    def _start(self) -> None:
        self._overdue_at = math.inf
        if len(self._streams) > GROUP and not self.is_pacing:
            self.read_up_to = monotonic()
            self._pace(list(self._streams), False)

    async def _read_in_rounds(self) -> None:
        """Returns when rounds come faster than events do, which shows that the core has room again."""
        heard_before = await self._read_round()
        while len(self._streams) > GROUP:
            heard = await self._read_round()
            if len(heard & heard_before) <= len(heard) / 2:
                return
            heard_before = heard

    async def _read_round(self) -> set[Paced]:
        """Gives every stream one turn, and returns those that had something to read."""
        started = monotonic()
        streams = list(self._streams)
        size = max(GROUP, math.ceil(len(streams) / _MAX_GROUPS))
        for first in range(0, len(streams), size):
            group = streams[first : first + size]
            self._pace(group, True)
            # In the first turn, this task may run before the sockets are read.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            self._pace(group, False)
        self.read_up_to = started
        return {stream for stream in streams if stream.heard_at >= started}

    def _pace(self, streams: list[Paced], may_read: bool) -> None:
        for stream in streams:
            if stream in self._streams:  # Otherwise it has ended, and its connection may carry another.
                stream.pace(may_read)


async def _is_core_full() -> bool:
    for _ in range(_LONG_TURNS):
        started = monotonic()
        await asyncio.sleep(0)
        if monotonic() - started < _LONG_TURN:
            return False
    return True
