"""What this replica has yet to tell the others. It is filled on the request path, and does no I/O."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.state.sessions import Entry, Kind
from llmproxy.state.wire import LoadRow, PrefixEvent

MAX_ENTRIES = 20_000
MAX_PROMPTS = 1024
_ENTRIES_A_MESSAGE = 128
_PROMPT_BYTES_A_MESSAGE = 24 * 1024


class Outbox:
    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self.changed = asyncio.Event()
        self._on_overflow = on_overflow
        self._entries: dict[tuple[Kind, bytes], Entry] = {}
        self._prompts: deque[PrefixEvent] = deque(maxlen=MAX_PROMPTS)
        self._busy: dict[Endpoint, str] = {}  # with its pool's name; spares a walk over the whole fleet

    def __len__(self) -> int:
        return len(self._entries) + len(self._prompts)

    def watch(self, pool: Pool) -> None:
        def picked(endpoint: Endpoint, blocks: Sequence[int]) -> None:
            self._busy[endpoint] = pool.name
            if blocks:
                self._prompts.append(PrefixEvent.of(pool.name, endpoint.name, blocks, withdrawn=False))
            self.changed.set()

        def withdrawn(endpoint: Endpoint, blocks: Sequence[int]) -> None:
            if blocks:
                self._prompts.append(PrefixEvent.of(pool.name, endpoint.name, blocks, withdrawn=True))
                self.changed.set()

        pool.on_prompt.append(picked)
        pool.on_withdrawal.append(withdrawn)
        pool.on_capacity.append(self.changed.set)

    def add(self, entry: Entry) -> None:
        name = entry.kind, entry.key
        if len(self._entries) < MAX_ENTRIES or name in self._entries:
            self._entries[name] = entry
            self.changed.set()
        else:
            self._on_overflow()

    def put_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if (entry.kind, entry.key) not in self._entries:
                self.add(entry)

    def take(self) -> tuple[list[Entry], list[PrefixEvent]]:
        """As much as goes into one message."""
        entries = [self._entries.pop(name) for name in list(islice(self._entries, _ENTRIES_A_MESSAGE))]
        prompts, size = [], 0
        while self._prompts and size < _PROMPT_BYTES_A_MESSAGE:
            prompts.append(prompt := self._prompts.popleft())
            size += len(prompt.packed) + len(prompt.pool) + len(prompt.endpoint)
        return entries, prompts

    def load(self, now: float) -> list[LoadRow]:
        self._busy = {endpoint: pool for endpoint, pool in self._busy.items() if endpoint.in_flight}
        return [(pool, e.name, e.in_flight, int(e.prefill.backlog(now))) for e, pool in self._busy.items()]
