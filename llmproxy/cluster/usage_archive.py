"""Keeps the ledger in the store, where it outlives this process and the other replicas can read it.

Each replica writes only its own totals. So a write is safe to repeat, and a store that has lost its data
can be refilled.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

import orjson
from pydantic import Field, TypeAdapter

from llmproxy.cluster.store import Command, Store, StoreDown
from llmproxy.tasks import Tasks
from llmproxy.tenants.accounts import POST_INTERVAL
from llmproxy.tenants.ledger import COLUMNS, RESOLUTIONS, Ledger, Pair, Period, Rows, add_row

log = logging.getLogger(__name__)

_DAY = RESOLUTIONS[-1]
_ROWS_PER_COMMAND = 256
_PERIODS_PER_ROUND_TRIP = 8
_FIELD = TypeAdapter(tuple[str, str, str])  # replica, key and model
_COUNTS = TypeAdapter[list[int]](
    Annotated[list[Annotated[int, Field(ge=0, lt=2**53)]], Field(min_length=len(COLUMNS))]
)
# A replica's row only grows, so the one with more requests is the later.
_ADOPT_SCRIPT = """
local function requests(row) return tonumber(string.match(row or '', '%d+')) or -1 end
if requests(ARGV[2]) > requests(redis.call('HGET', KEYS[1], ARGV[1])) then
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
"""


class UsageArchive:
    """The store's copy of every replica's ledger."""

    is_store = True

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._unsaved = ledger.track_changes()
        self._saved: dict[Period, dict[Pair, list[int]]] = {}  # The rows that the store has, of days only.
        store.on_data_loss.append(self._save_all_again)

    def start(self, tasks: Tasks) -> None:
        tasks.keep_running(self._save_forever)

    async def _save_forever(self) -> None:
        while True:
            await asyncio.sleep(POST_INTERVAL)
            await self.save()

    async def save(self) -> None:
        self._ledger.post(time.time())
        with suppress(StoreDown):
            for period in list(self._unsaved) if self._store.up else ():
                await self._save_period(period)

    def log_unsaved(self) -> None:
        """Logs, for the operator's books, the usage that will end with this process."""
        self._ledger.post(time.time())
        for day in sorted(period for period in self._unsaved if period.resolution == _DAY):
            for pair in sorted(self._unsaved[day]):
                saved = self._saved.get(day, {}).get(pair, [0] * len(COLUMNS))
                counts = zip(COLUMNS, self._ledger.periods[day][pair], saved, strict=True)
                log.error(
                    "The store did not confirm this usage, so reports and budgets may lack it: "
                    "day=%s key=%s model=%s %s",
                    datetime.fromtimestamp(day.start, UTC).date(),
                    *(name or "-" for name in pair),
                    " ".join(f"{column}={total - stored}" for column, total, stored in counts),
                )

    async def add_others(self, periods: Sequence[Period], totals: Rows) -> bool:
        scans = [(_name(self._store, period), 0) for period in periods]  # each with its cursor
        # A scan may give a field twice, so those of the hashes that are being scanned are remembered.
        seen: dict[str, set[bytes]] = {}
        try:
            while scans:
                batch, scans = scans[:_PERIODS_PER_ROUND_TRIP], scans[_PERIODS_PER_ROUND_TRIP:]
                pages = await self._store.run(
                    *(("HSCAN", *scan, "COUNT", _ROWS_PER_COMMAND) for scan in batch)
                )
                for (name, _), (cursor, page) in zip(batch, pages, strict=True):
                    earlier = seen.pop(name, set())
                    for field in page.keys() - earlier:
                        with self._store.ignoring_unreadable():
                            self._add_row(field, page[field], totals)
                    if cursor:
                        earlier.update(page)
                        seen[name] = earlier
                        scans.insert(0, (name, cursor))
                    await asyncio.sleep(0)
        except StoreDown:
            return False
        return True

    async def _save_period(self, period: Period) -> None:
        rows = self._ledger.periods.get(period, {})
        pairs = list(self._unsaved.pop(period, ()))
        name = _name(self._store, period)
        try:
            for start in range(0, len(pairs), _ROWS_PER_COMMAND):
                fields: list[bytes] = []
                batch = {pair: list(rows[pair]) for pair in pairs[start : start + _ROWS_PER_COMMAND]}
                for pair, counts in batch.items():
                    fields += (orjson.dumps((self._store.replica_id, *pair)), orjson.dumps(counts))
                await self._store.run(("HSET", name, *fields), ("EXPIRE", name, _seconds_left(period)))
                if period.resolution == _DAY:
                    self._saved.setdefault(period, {}).update(batch)
        except (StoreDown, asyncio.CancelledError):
            if period in self._ledger.periods:
                self._unsaved.setdefault(period, set()).update(pairs)
            raise
        for day in self._saved.keys() - self._ledger.periods.keys():
            del self._saved[day]

    def _save_all_again(self) -> None:
        self._saved.clear()
        self._unsaved.update({period: set(rows) for period, rows in self._ledger.periods.items()})

    def _add_row(self, field: bytes, value: bytes, totals: Rows) -> None:
        replica, key, model = _FIELD.validate_json(field)
        counts = _COUNTS.validate_json(value)
        if replica != self._store.replica_id:
            add_row(totals, (key, model), counts[: len(COLUMNS)])


async def adopt_usage(store: Store, rows: Sequence[tuple[str, Period, Pair, Sequence[int]]]) -> None:
    """Saves rows of other replicas, each given after its replica's name. Raises StoreDown."""
    commands: list[Command] = []
    for replica, period, pair, counts in rows:
        field = orjson.dumps((replica, *pair))
        commands.append(
            (
                "EVAL",
                _ADOPT_SCRIPT,
                1,
                _name(store, period),
                field,
                orjson.dumps(counts),
                _seconds_left(period),
            )
        )
    await store.run(*commands)


def _name(store: Store, period: Period) -> str:
    return store.key(f"usage:{period.resolution.length}:{period.start}")


def _seconds_left(period: Period) -> int:
    return max(period.end + period.resolution.kept * period.resolution.length - int(time.time()), 1)
