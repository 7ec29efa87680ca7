"""A shared table with an entry for each of some endpoints, from which entries lapse.

Processes differ in what they can discover and reach. So one that finds an entry to be of no use first asks
the others, and the entry stays for as long as any of them has a use for it.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from llmproxy.admin import fleet
from llmproxy.admin.inquiry import Inquiries
from llmproxy.cluster.tables import MAX_KEYS, Table, TableFull
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_REVIEW_INTERVAL = 1.0
_ASK_AGAIN_AFTER = 10.0


class EntryId(NamedTuple):
    pool: str
    url: str

    @property
    def key(self) -> str:
        return f"{self.url} {self.pool}"  # A URL has no space.

    @classmethod
    def of(cls, key: str) -> "EntryId":
        url, _, pool = key.partition(" ")
        return cls(pool, url)


class Disuse(NamedTuple):
    """One process has no use for an entry at present."""

    patience: float  # If that lasts for so many seconds, the entry lapses.
    reason: str


# It gives None for an entry that this process has a use for. The endpoint is None if we do not have it.
Judge = Callable[[EntryId, Endpoint | None], Disuse | None]

_IDS = TypeAdapter(list[EntryId])


class Entries:
    def __init__(self, noun: str, table: Table, inquiries: Inquiries, judge: Judge) -> None:
        """`noun` says what an entry is, such as "drain"."""
        self.pools: Mapping[str, Pool] = {}
        self.on_change: list[Callable[[EntryId], None]] = []
        self._noun = noun
        self._table = table
        self._inquiries = inquiries
        self._judge = judge
        self._subject = f"admin.{noun}.in_use"
        self._unused_since: dict[EntryId, float] = {}
        self._asked_at: dict[EntryId, float] = {}
        self._review_due = asyncio.Event()
        table.on_change.append(self._changed)
        inquiries.answer(self._subject, _IDS, self._in_use)

    def __iter__(self) -> Iterator[EntryId]:
        return map(EntryId.of, list(self._table.values))

    def get(self, entry: EntryId) -> Any:
        return self._table.values.get(entry.key)

    async def set(self, entry: EntryId, value: object) -> bool:
        """Returns when every process has applied it. Gives False if some will get it only later."""
        try:
            return await self._table.set(entry.key, value)
        except TableFull:
            message = f"The gateway keeps at most {MAX_KEYS} {self._noun}s."
            raise Refused(409, "too_many_endpoints", message) from None

    async def remove(self, entry: EntryId) -> bool:
        return await self._table.remove(entry.key)

    def review_soon(self) -> None:
        self._review_due.set()

    async def review_forever(self, may_judge: Callable[[], bool]) -> None:
        while True:
            async with move_on_after(_REVIEW_INTERVAL):
                await self._review_due.wait()
            self._review_due.clear()
            if self._table.values and may_judge() and (due := self._find_due()):
                await self._lapse(due)

    def _changed(self, key: str) -> None:
        entry = EntryId.of(key)
        self._unused_since.pop(entry, None)
        self._asked_at.pop(entry, None)
        for callback in self.on_change:
            callback(entry)

    def _endpoints(self) -> dict[EntryId, Endpoint]:
        return {EntryId(pool.name, each.url): each for pool, each in fleet.members(self.pools.values())}

    async def _in_use(self, entries: list[EntryId]) -> list[tuple[str, str]]:
        endpoints = self._endpoints()
        return [(each.pool, each.url) for each in entries if not self._judge(each, endpoints.get(each))]

    def _find_due(self) -> dict[EntryId, Disuse]:
        now = monotonic()
        endpoints = self._endpoints()
        due = {}
        for entry in self:
            disuse = self._judge(entry, endpoints.get(entry))
            if disuse is None:
                self._unused_since.pop(entry, None)
                self._asked_at.pop(entry, None)
                continue
            is_overdue = now - self._unused_since.setdefault(entry, now) >= disuse.patience
            if is_overdue and now - self._asked_at.get(entry, -math.inf) >= _ASK_AGAIN_AFTER:
                self._asked_at[entry] = now
                due[entry] = disuse
        return due

    async def _lapse(self, due: dict[EntryId, Disuse]) -> None:
        answers, coverage = await self._inquiries.ask(self._subject, list(map(tuple, due)), _IDS)
        if coverage.store_is_down or coverage.silent:
            return
        in_use = {entry for answer in answers.values() for entry in answer}
        for entry, disuse in due.items():
            # An entry that was written while we waited is no longer among those that we asked about.
            if entry not in in_use and entry in self._asked_at:
                log.info(
                    "The %s of %s in pool %s ends, because %s",
                    self._noun,
                    entry.url,
                    entry.pool,
                    disuse.reason,
                )
                await self.remove(entry)
