"""This process as one of several replicas.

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
from llmproxy.state.archive import Archive, Name
from llmproxy.state.follower import Follower
from llmproxy.state.outbox import Outbox
from llmproxy.state.peers import Peers
from llmproxy.state.publisher import Publisher
from llmproxy.state.sessions import Entry, Sessions
from llmproxy.state.store import Store
from llmproxy.tasks import Tasks
from llmproxy.telemetry.metrics import family
from llmproxy.telemetry.recorder import Recorder

_LONGEST_START = _LONGEST_FLUSH = 2.0
# About how long a busy replica keeps a change before it sends it.
_SECOND_LOOK = 0.005


class Replica:
    def __init__(self, config: schema.State, sessions: Sessions, recorder: Recorder) -> None:
        self.store = store = Store(config)
        self._sessions, self._timeout, self._tasks = sessions, config.timeout, Tasks()
        self._archive, self._peers = Archive(store, sessions), Peers()
        self.outbox = Outbox(on_overflow=self._archive.reconcile)
        self._publisher = Publisher(store, self.outbox, self._archive)
        self._follower = Follower(store, sessions, self._peers, on_gap=self._archive.reconcile)
        store.on_loss.append(self._archive.reconcile)
        store.on_rejoin.append(self._archive.reconcile)
        sessions.share(self)
        recorder.page.sources.append(self._metrics)

    def configure(self, config: schema.Config, pools: Mapping[str, Pool]) -> None:
        for name, pool in pools.items():
            if self._peers.pools.get(name) is not pool:
                self.outbox.watch(pool)
                self._peers.watch(pool)
        self._peers.pools = pools

    async def start(self) -> None:
        """Waits a moment to learn what the others know, but starts without the store if it must."""
        for work in (
            self._publisher.run,
            self._follower.run,
            self._peers.run,
            self._archive.fetch_forever,
            self._archive.reconcile_forever,
        ):
            self._tasks.keep_running(work)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_START):
                await self.store.start()
                if self.store.up:
                    await self._follower.caught_up.wait()

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_FLUSH):
                await self._publisher.leave()
        await self.store.close()

    def changed(self, entry: Entry) -> None:
        self.outbox.add(entry)

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        """A follow-up can overtake the write of the turn before it, so a miss is retried.

        An unknown session is most often just new, and gets one more look. An unknown response would fail
        the request, and gets all of the time.
        """
        if not self.store.up or not (names := self._unknown(session, response)):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                await self._archive.fetch(names)
                pause, session = _SECOND_LOOK, session if self._peers else None
                while self.store.up and self._unknown(session, response):
                    await asyncio.sleep(pause)
                    if names := self._unknown(session, response):
                        await self._archive.fetch(names)
                    pause, session = pause * 2, None

    async def recall_owners(self, responses: list[bytes]) -> None:
        if self.store.up:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await self._archive.fetch([("response", key) for key in responses])

    def _unknown(self, session: bytes | None, response: bytes | None) -> list[Name]:
        maps, now, names = self._sessions.maps, monotonic(), list[Name]()
        if session and not (maps["session"].get(session, now) or maps["minted"].get(session, now)):
            names += ("session", session), ("minted", session)
        if response and not maps["response"].get(response, now):
            names.append(("response", response))
        return names

    # fmt: off
    def _metrics(self) -> Iterator[Metric]:
        yield family("gauge", "state_up", "1 while the store answers; 0 while this replica routes alone.", "",
            [((), int(self.store.up))])
        yield family("gauge", "state_peers", "Other replicas heard from in the last seconds.", "",
            [((), len(self._peers))])
        yield family("counter", "state_errors", "Calls to the store that failed or timed out.", "",
            [((), self.store.errors)])
        yield family("counter", "state_ignored_messages", "Messages and values that could not be read.", "",
            [((), self._follower.ignored + self._archive.ignored)])
    # fmt: on
