"""Makes this process one of several replicas, by wiring the rest of this package to the store.

Every replica routes from its own memory. The store only carries changes between them and keeps a copy, so
that its loss costs knowledge and never a request.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import monotonic

from prometheus_client import Metric

from llmproxy.config import schema
from llmproxy.fleet.pool import Pool
from llmproxy.state.limits import LimitsBus
from llmproxy.state.outbox import Outbox
from llmproxy.state.peers import Peers
from llmproxy.state.persistence import Persistence
from llmproxy.state.publisher import Publisher
from llmproxy.state.sessions import Entry, EntryId, Sessions
from llmproxy.state.store import Store
from llmproxy.state.subscriber import Subscriber
from llmproxy.state.usage import UsageArchive
from llmproxy.tasks import Tasks
from llmproxy.telemetry.metrics import scalar
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts

_START_TIMEOUT = 2.0
_FLUSH_TIMEOUT = 2.0
# This is about how long a busy replica keeps a change before it sends it.
_FIRST_RETRY_DELAY = 0.005


class Replica:
    def __init__(
        self, config: schema.State, store: Store, sessions: Sessions, accounts: Accounts, recorder: Recorder
    ) -> None:
        self._sessions = sessions
        self._recall_timeout = config.timeout
        self._tasks = Tasks()
        self.store = store
        self._peers = Peers()
        self._persistence = Persistence(self.store, sessions)
        # Whenever changes may have been lost, in either direction, the stored keys make up for them.
        reconcile = self._persistence.reconcile
        self.outbox = Outbox(on_overflow=reconcile)
        self._publisher = Publisher(self.store, self.outbox, self._persistence)
        self._subscriber = Subscriber(self.store, sessions, self._peers, on_gap=reconcile)
        self.store.on_data_loss.append(reconcile)
        self.store.on_reconnect.append(reconcile)
        self._limits = LimitsBus(self.store, accounts.limits, config.timeout)
        self._usage = accounts.archive = UsageArchive(self.store, accounts.ledger)
        sessions.share(self)
        recorder.page.sources.append(self._metrics)

    def configure(self, config: schema.Config, pools: Mapping[str, Pool]) -> None:
        for name, pool in pools.items():
            if self._peers.pools.get(name) is not pool:
                self.outbox.watch(pool)
                self._peers.watch(pool)
        self._peers.pools = pools
        self._limits.configure()

    async def start(self) -> None:
        """Waits a moment to learn what the others know, but starts without the store if it must."""
        self._tasks.keep_running(self._publisher.run)
        self._tasks.keep_running(self._subscriber.run)
        self._tasks.keep_running(self._peers.run)
        self._tasks.keep_running(self._persistence.fetch_forever)
        self._tasks.keep_running(self._persistence.reconcile_forever)
        self._tasks.keep_running(self._limits.follow_forever)
        self._tasks.keep_running(self._limits.publish_forever)
        self._tasks.keep_running(self._limits.expire_forever)
        self._tasks.keep_running(self._usage.save_forever)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT):
                if self.store.up:
                    await self._subscriber.caught_up.wait()
                    await self._limits.until_joined()

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                await self._limits.leave()
                await self._usage.save()
                await self._publisher.leave()

    def publish(self, entry: Entry) -> None:
        self.outbox.add(entry)

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        """A follow-up can overtake the write of the turn before it, so a miss is retried.

        An unknown session is most often just new, so it gets one retry, and none without other replicas.
        An unknown response would fail the request, so it is retried until the time-out.
        """
        if not self.store.up or not (missing := self._missing(session, response)):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._recall_timeout):
                await self._persistence.fetch(missing)
                if not self._peers:
                    session = None
                delay = _FIRST_RETRY_DELAY
                while self.store.up and self._missing(session, response):
                    await asyncio.sleep(delay)
                    if missing := self._missing(session, response):
                        await self._persistence.fetch(missing)
                    session = None
                    delay *= 2

    async def recall_owners(self, responses: list[bytes]) -> None:
        if self.store.up:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._recall_timeout):
                    await self._persistence.fetch([("response", key) for key in responses])

    def _missing(self, session: bytes | None, response: bytes | None) -> list[EntryId]:
        maps = self._sessions.maps
        now = monotonic()
        missing: list[EntryId] = []
        if session and not (maps["session"].get(session, now) or maps["minted"].get(session, now)):
            missing += [("session", session), ("minted", session)]
        if response and not maps["response"].get(response, now):
            missing.append(("response", response))
        return missing

    def _metrics(self) -> Iterator[Metric]:
        yield scalar(
            "gauge",
            "state_up",
            "1 while the store answers; 0 while this replica routes alone.",
            int(self.store.up),
        )
        yield scalar(
            "gauge", "state_peers", "Other replicas heard from in the last seconds.", len(self._peers)
        )
        yield scalar(
            "counter", "state_errors", "Calls to the store that failed or timed out.", self.store.errors
        )
        yield scalar(
            "counter",
            "state_ignored_messages",
            "Messages and values that could not be read.",
            sum(part.unreadable for part in (self._subscriber, self._persistence, self._limits, self._usage)),
        )
