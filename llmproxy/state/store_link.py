"""Shares sessions, prompts and load with the other replicas, and keeps the sessions in the store.

Every replica routes from its own memory. The store only carries changes between them and keeps a copy, so
that its loss costs knowledge and never a request.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from llmproxy.fleet.pool import Pool
from llmproxy.state.bus import Subscription
from llmproxy.state.peers import Peers
from llmproxy.state.persistence import Persistence
from llmproxy.state.publisher import Publisher
from llmproxy.state.sessions import Entry, EntryId, Sessions
from llmproxy.state.store_bus import StoreBus
from llmproxy.state.subscriber import Subscriber
from llmproxy.tasks import Tasks

# This is about how long a busy replica keeps a change before it sends it.
_FIRST_RETRY_DELAY = 0.005


class StoreLink:
    subscription: Subscription

    def __init__(self, bus: StoreBus, sessions: Sessions, peers: Peers, timeout: float) -> None:
        self.store = bus.store
        self._sessions = sessions
        self._peers = peers
        self._recall_timeout = timeout
        self._tasks = Tasks()
        self._persistence = Persistence(self.store, sessions)
        self._publisher = Publisher(bus, self._persistence)
        self.outbox = self._publisher.outbox
        self._subscriber = Subscriber(bus, sessions, peers)
        # Whenever changes may have been lost, in either direction, the stored keys make up for them.
        self.store.on_data_loss.append(self._persistence.reconcile)
        self.store.on_reconnect.append(self._persistence.reconcile)

    @property
    def unreadable(self) -> int:
        return self._subscriber.unreadable + self._persistence.unreadable

    def start(self) -> None:
        self._tasks.keep_running(self._publisher.run)
        self._tasks.keep_running(self._persistence.fetch_forever)
        self._tasks.keep_running(self._persistence.reconcile_forever)
        self.subscription = self._subscriber.follow(on_gap=self._persistence.reconcile)

    async def close(self) -> None:
        self.subscription.cancel()
        await self._tasks.close()
        await self._publisher.leave()

    def watch(self, pool: Pool) -> None:
        self.outbox.watch(pool)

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
                if not self._peers.replicas:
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
        missing: list[EntryId] = []
        if session and not self._sessions.knows(session):
            missing += [("session", session), ("minted", session)]
        if response and not self._sessions.response_owner(response, monotonic()):
            missing.append(("response", response))
        return missing
