"""Where replicas post their reports, and learn which of them leads each pool.

Only a pool's leader decides, so groups need no agreement. Posting and reading are one step in the store:
of two replicas, at least one sees the other's notice. So a leader that has posted a drain either waits for
a newcomer, or the newcomer sees the drain before it sends anything.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from llmproxy.scale_from_zero.phases import Phase
from llmproxy.scale_from_zero.reports import Notice, Report
from llmproxy.state.store import Store, StoreDown
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

_INTERVAL, _INTERVAL_HURRIED = 0.1, 0.04
_FRESH = 1.0
# A silent replica loses the lead after `_LEASE`. It knows so a little sooner, and comes back as the newest.
_LEASE, _OWN_LEASE = 3.0, 2.0
# For this long it may still have requests on a pool. That covers the slowest rejoin after an outage.
_MEMORY = 10.0
_EXCHANGE = """
local time = redis.call('TIME')
local now, memory = time[1] * 1000 + math.floor(time[2] / 1000), tonumber(ARGV[3])
local fields, found = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #fields, 2 do
  local at, notice = string.match(fields[i + 1], '^(%d+) (.*)$')
  if at and math.abs(now - at) < memory then
    table.insert(found, {fields[i], math.max(now - at, 0), notice})
  else
    redis.call('HDEL', KEYS[1], fields[i])
  end
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], memory)
return found
"""


@dataclass(frozen=True)
class View:
    """The other replicas that have a pool. The default is that of a proxy without a store."""

    leader: Report | None = None  # None when this replica decides
    peers: list[Report] = field(default_factory=list)
    used_at: float = -math.inf
    complete_until: float = math.inf  # until then, no replica that `peers` leaves out is using the pool
    drained: str | None = None  # the drain that all have completed; None if there is nobody to ask


UNKNOWN = View(complete_until=-math.inf, drained="")


class Member(Protocol):
    def report(self) -> Report | None: ...

    def see(self, view: View) -> None: ...


class _Heard(NamedTuple):
    at: float
    notice: Notice


class Board:
    def __init__(self, store: Store, members: Callable[[], Mapping[str, Member]]) -> None:
        self._store, self._members = store, members
        self._tasks, self._due = Tasks(), asyncio.Event()
        # Kept until they are old, so that an emptied store changes no leader.
        self._heard: dict[str, _Heard] = {}
        self._posted, self._posted_at = b"", -math.inf
        self._since, self._readable = 0, True
        self._unbroken_since = math.inf  # from when every notice is known to have been kept and read

    async def start(self) -> None:
        """After the store's start and before the first request, which must not miss a drain."""
        await self._exchange()
        self._tasks.keep_running(self._exchange_forever)

    def post_soon(self) -> None:
        self._due.set()

    async def close(self) -> None:
        await self._tasks.close()
        if self._posted:
            with suppress(StoreDown):
                await self._post({})

    async def _exchange_forever(self) -> None:
        while True:
            self._due.clear()
            reports = await self._exchange()
            hurried = any(each.waiting or each.phase is Phase.DRAINING for each in reports.values())
            interval = _INTERVAL_HURRIED if hurried else _INTERVAL if reports else _FRESH
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._due.wait()

    async def _exchange(self) -> dict[str, Report]:
        members = self._members()
        reports = {name: report for name, each in members.items() if (report := each.report())}
        try:
            if reports or self._posted:
                await self._post(reports)
        except StoreDown:
            self._unbroken_since = math.inf
        now = monotonic()
        self._heard = {name: each for name, each in self._heard.items() if now - each.at < _MEMORY}
        for name, member in members.items():
            member.see(self._view(name, reports[name], now) if name in reports else UNKNOWN)
        return reports

    async def _post(self, reports: dict[str, Report]) -> None:
        store, asked = self._store, monotonic()
        if not store.up:
            raise StoreDown
        if asked - self._posted_at > _OWN_LEASE:
            self._since, self._unbroken_since = store.stamp(asked), math.inf
        notice = Notice(v=1, since=self._since, pools=reports).model_dump_json().encode()
        # Dated here, since a frozen store runs the command when it thaws, and it must not look new then.
        dated = b"%d %b" % (store.stamp(asked) // 1000, notice)
        [found] = await store.run(
            ("EVAL", _EXCHANGE, 1, store.key("scaling"), store.replica_id, dated, int(_MEMORY * 1000))
        )
        now, kept, readable = monotonic(), False, True
        for field_name, age, data in found:
            if (replica := field_name.decode(errors="replace")) == store.replica_id:
                kept = data == self._posted
                continue
            try:
                self._heard[replica] = _Heard(now - age / 1000, Notice.model_validate_json(data))
            except ValueError:
                readable = False
        if self._readable and not readable:
            log.warning("Another replica's report cannot be read, so no pool is scaled down")
        self._readable = readable
        self._unbroken_since = min(self._unbroken_since, now) if kept and readable else math.inf
        self._posted, self._posted_at = notice if reports else b"", asked

    def _view(self, pool: str, own: Report, now: float) -> View:
        known = {name: each for name, each in self._heard.items() if pool in each.notice.pools}
        live = {name: each for name, each in known.items() if now - each.at < _LEASE}
        peers = {name: each.notice.pools[pool] for name, each in live.items()}
        ranks = [_rank(peers[name], each.notice.since, name) for name, each in live.items()]
        leader = min([*ranks, _rank(own, self._since, self._store.replica_id)])[-1]
        complete = len(live) == len(known) and now - self._unbroken_since >= _MEMORY
        return View(
            leader=peers.get(leader),
            peers=list(peers.values()),
            used_at=max((live[name].at - each.unused_for for name, each in peers.items()), default=-math.inf),
            complete_until=self._posted_at + _FRESH if complete else -math.inf,
            drained=own.drain if all(each.drain == own.drain for each in peers.values()) else "",
        )


def _rank(report: Report, since: int, replica: str) -> tuple[bool, bool, int, str]:
    """Whoever runs the activator keeps the lead until that ends, so that runs do not overlap."""
    return not report.acting, report.phase is Phase.STARTING, since, replica
