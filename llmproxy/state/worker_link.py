"""Shares sessions, prompts and load with the other workers of this machine, in the messages of replicas.

Nothing is held back for a batch but the load of a large fleet. So a worker that has caught up decides as one
process would.
"""

import asyncio
from collections.abc import Iterator
from itertools import islice
from time import monotonic
from typing import NamedTuple

from llmproxy.fleet.pool import Pool
from llmproxy.state import wire
from llmproxy.state.bus import Message, Topic, new_member_id
from llmproxy.state.local_bus import LocalBus
from llmproxy.state.machine import Machine
from llmproxy.state.outbox import Outbox
from llmproxy.state.peers import Peers
from llmproxy.state.sessions import Entry, Sessions
from llmproxy.state.subscriber import Subscriber
from llmproxy.state.topics import EVENTS, LOAD
from llmproxy.tasks import Tasks

_HEARTBEAT = 1.0
# A message holds all of our load, and every worker reads it. So the wait between two grows with both.
_FREE_ROWS = 16
_DELAY_PER_ROW_READ = 50e-6
_MAX_DELAY = 0.04
# No callback tells when a prefill ends, so the load is polled while one runs.
_PREFILL_POLL_INTERVAL = 0.02

_CLAIMS = Topic("claims", is_batched=True)
_CLAIM_POLL_INTERVAL = 0.001
_MAX_CLAIMS = 4096
_ENTRIES_PER_PAGE = 1000
_PAGE_TIMEOUT = 3.0
_COPY_ROUNDS = 3
_MAX_COPIES = 256


class _Claim(NamedTuple):
    worker: str
    ends_at: float


class WorkerLink:
    def __init__(self, machine: Machine, sessions: Sessions, peers: Peers, timeout: float) -> None:
        """`timeout` is the longest that a request waits for another worker to place its session."""
        self._machine = machine
        self._bus = machine.bus
        self._sessions = sessions
        self._timeout = timeout
        self.outbox = Outbox(on_change=self._flush_soon, on_overflow=self._flush_soon)
        self.subscriber = Subscriber(self._bus, sessions, peers)
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._is_flush_due = False
        self._load_timer: asyncio.TimerHandle | None = None
        self._load_timer_at = 0.0
        self._last_load: list[wire.LoadRow] = []
        self._load_sent_at = 0.0
        self._has_left = False
        self.has_caps = False  # Some pool has `max_in_flight`.
        self._claims: dict[bytes, _Claim] = {}  # by session, the oldest first
        self._copies: dict[bytes, Iterator[Entry]] = {}  # What is left to give each worker that copies ours.
        self._copy_due = asyncio.Event()
        machine.group.answer("sessions.copy", self._give_page)

    async def start(self) -> None:
        """Returns when this worker knows what the others do, since they can serve meanwhile."""
        self._flush()
        await self._copy_sessions(self._machine.elders)
        await self.subscriber.follow(on_gap=self._copy_due.set).caught_up.wait()
        await self._bus.follow([_CLAIMS], self._record_claim).caught_up.wait()
        self._tasks.keep_running(self._copy_after_gaps)

    async def close(self) -> None:
        await self._tasks.close()
        self._flush()
        self._has_left = True
        withdraw_load(self._bus, self._bus.member)

    def watch(self, pool: Pool) -> None:
        self.outbox.watch(pool)
        pool.on_capacity.insert(0, lambda _: self._read_load_if_capped())  # It must run before waiters pick.

    def publish(self, entry: Entry) -> None:
        """Every pick ends here, since it binds a session."""
        self.outbox.add(entry)
        if self.has_caps:
            # Otherwise each worker could fill the same endpoint within one turn of its loop.
            self._flush(may_delay_load=False)
            self._read_load_if_capped()
        elif entry.kind == "response":
            self._flush()  # Its id is about to reach the client, who may use it at once on another worker.

    def _read_load_if_capped(self) -> None:
        if self.has_caps:
            self._bus.catch_up(on=LOAD)

    async def claim(self, session: bytes) -> None:
        """Lets one worker place a new session whose first requests come to several at the same moment."""
        self._bus.send(_CLAIMS, session)
        self._bus.catch_up()
        claim = self._claims.get(session)
        if claim and claim.worker != self._bus.member:
            while not self._sessions.knows(session) and monotonic() < claim.ends_at:
                await asyncio.sleep(_CLAIM_POLL_INTERVAL)
                self._bus.catch_up()

    def _record_claim(self, message: Message) -> None:
        now = monotonic()
        earlier = self._claims.get(message.data)
        if message.is_history or (earlier and earlier.ends_at > now):
            return
        if len(self._claims) >= _MAX_CLAIMS:
            self._claims = dict(islice(self._claims.items(), _MAX_CLAIMS // 2, None))
        self._claims[message.data] = _Claim(message.sender, now + self._timeout)

    # Publishing. It uses the loop's callbacks, because a task would cost more than the messages do.

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self, may_delay_load: bool = True) -> None:
        self._is_flush_due = False
        if self._has_left:
            return
        while self.outbox:
            self._bus.send(EVENTS, wire.write_events(*self.outbox.take_batch(), self._bus))
        now = monotonic()
        delay = self._load_delay() if may_delay_load else 0
        if now < self._load_sent_at + delay:
            self._flush_by(self._load_sent_at + delay, now)
            return
        load = self.outbox.load(now)
        if load != self._last_load or now >= self._load_sent_at + _HEARTBEAT:
            self._last_load = load
            self._load_sent_at = now
            self._bus.send(LOAD, wire.write_load(load, self._bus.to_shared_time(now), leaving=False))
        is_prefilling = any(row[3] for row in load)
        self._flush_by(
            now + _PREFILL_POLL_INTERVAL if is_prefilling else self._load_sent_at + _HEARTBEAT, now
        )

    def _load_delay(self) -> float:
        if (rows := len(self._last_load) - _FREE_ROWS) <= 0:
            return 0.0
        return min(rows * len(self._machine.group.others) * _DELAY_PER_ROW_READ, _MAX_DELAY)

    def _flush_by(self, moment: float, now: float) -> None:
        if self._load_timer and self._load_timer_at <= moment:
            return
        if self._load_timer:
            self._load_timer.cancel()
        self._load_timer_at = moment
        self._load_timer = self._loop.call_later(max(moment - now, 0.001), self._time_is_up)

    def _time_is_up(self) -> None:
        self._load_timer = None
        self._flush()

    # The bus keeps only the latest events, so a worker that has missed some copies another's sessions.

    async def _copy_after_gaps(self) -> None:
        while True:
            await self._copy_due.wait()
            self._copy_due.clear()
            await self._copy_sessions(self._machine.group.others)

    async def _copy_sessions(self, workers: list[str]) -> None:
        for worker in workers * _COPY_ROUNDS:
            if worker in self._machine.group.others and await self._copy_from(worker):
                return

    async def _copy_from(self, worker: str) -> bool:
        copy = new_member_id().encode()
        while True:
            answers = await self._machine.group.ask(
                "sessions.copy", copy, members=[worker], timeout=_PAGE_TIMEOUT
            )
            if worker not in answers.by_member:
                return False
            entries, _ = wire.read_workers_events(answers.by_member[worker], self._bus)
            for entry in entries:
                self._sessions.merge(entry)
            if len(entries) < _ENTRIES_PER_PAGE:
                return True

    async def _give_page(self, copy: bytes) -> bytes:
        remaining = self._copies.pop(copy, None) or self._sessions.walk()
        entries = list(islice(remaining, _ENTRIES_PER_PAGE))
        if len(entries) == _ENTRIES_PER_PAGE:
            if len(self._copies) >= _MAX_COPIES:
                del self._copies[next(iter(self._copies))]  # Its worker has died.
            self._copies[copy] = remaining
        return wire.write_events(entries, (), self._bus)


def withdraw_load(bus: LocalBus, worker: str) -> None:
    bus.send(LOAD, wire.write_load((), bus.to_shared_time(monotonic()), leaving=True), sender=worker)
