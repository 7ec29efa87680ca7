"""What this replica has yet to tell the others. It is filled on the request path, and does no I/O."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

from llmproxy.cluster.wire import LoadRow, PrefixEvent
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.sessions import Entry, EntryId

MAX_ENTRIES = 20_000
MAX_PREFIX_EVENTS = 1024
_ENTRIES_PER_MESSAGE = 128
_PREFIX_BYTES_PER_MESSAGE = 24 * 1024


class Outbox:
    """A bounded queue of changed sessions and of prefix events, and the source of our load."""

    def __init__(self, on_change: Callable[[], None], on_overflow: Callable[[], None]) -> None:
        """`on_overflow` is called for each entry that does not fit."""
        self._on_change = on_change
        self._on_overflow = on_overflow
        self._entries: dict[EntryId, Entry] = {}
        # Sends and withdrawals share one queue, which keeps their order. When it is full, the oldest goes.
        self._prefix_events: deque[PrefixEvent] = deque(maxlen=MAX_PREFIX_EVENTS)
        # These endpoints may have our requests, which spares `load` a walk over the whole fleet.
        self._busy: dict[Endpoint, str] = {}  # each with its pool's name

    def __len__(self) -> int:
        return len(self._entries) + len(self._prefix_events)

    def watch(self, pool: Pool) -> None:
        pool.cache.on_prompt.append(partial(self._prompt_sent, pool.name))
        pool.cache.on_withdrawal.append(partial(self._prompt_withdrawn, pool.name))
        pool.cache.on_park.append(partial(self._prompt_parked, pool.name))
        pool.on_capacity.append(lambda _: self._on_change())  # A request that ends changes our load.

    def add(self, entry: Entry) -> None:
        if len(self._entries) < MAX_ENTRIES or entry.id in self._entries:
            self._entries[entry.id] = entry
            self._on_change()
        else:
            self._on_overflow()

    def put_back(self, entries: Iterable[Entry]) -> None:
        """Takes back entries that could not be sent, unless newer ones have come meanwhile."""
        for entry in entries:
            if entry.id not in self._entries:
                self.add(entry)

    def take_batch(self) -> tuple[list[Entry], list[PrefixEvent]]:
        """Removes as much as goes into one message, oldest first."""
        ids = list(islice(self._entries, _ENTRIES_PER_MESSAGE))
        entries = [self._entries.pop(entry_id) for entry_id in ids]
        events = []
        size = 0
        while self._prefix_events and size < _PREFIX_BYTES_PER_MESSAGE:
            event = self._prefix_events.popleft()
            events.append(event)
            size += len(event.packed) + len(event.pool) + len(event.endpoint)
        return entries, events

    def load(self, now: float) -> list[LoadRow]:
        """Gives a row for each endpoint that has our requests."""
        self.forget_idle_endpoints()
        return [
            (pool, endpoint.engine_name, endpoint.sequences, int(endpoint.prefill.backlog(now)))
            for endpoint, pool in self._busy.items()
        ]

    def forget_idle_endpoints(self) -> None:
        self._busy = {endpoint: pool for endpoint, pool in self._busy.items() if endpoint.leases}

    def _prompt_sent(self, pool: str, endpoint: Endpoint, blocks: Sequence[int]) -> None:
        # A rank's server has a row too, with the sum of its ranks' requests.
        self._busy[endpoint] = self._busy[endpoint.server] = pool
        if blocks:
            self._prefix_events.append(PrefixEvent.of(pool, endpoint.engine_name, blocks, withdrawn=False))
        self._on_change()

    def _prompt_withdrawn(self, pool: str, endpoint: Endpoint, blocks: Sequence[int]) -> None:
        if blocks:
            self._prefix_events.append(PrefixEvent.of(pool, endpoint.engine_name, blocks, withdrawn=True))
            self._on_change()

    def _prompt_parked(self, pool: str, endpoint: Endpoint, blocks: Sequence[int]) -> None:
        self._prefix_events.append(
            PrefixEvent.of(pool, endpoint.engine_name, blocks, withdrawn=False, parked=True)
        )
        self._on_change()
