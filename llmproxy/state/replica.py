"""Makes this process route as one with the workers of its machine, the replicas of a store, or both."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress

from prometheus_client import Metric

from llmproxy.config import schema
from llmproxy.fleet.pool import Pool
from llmproxy.state.bus import has_group
from llmproxy.state.deployment import Deployment
from llmproxy.state.limits import LimitsBus
from llmproxy.state.peers import Peers
from llmproxy.state.sessions import Entry, Sessions
from llmproxy.state.store_link import StoreLink
from llmproxy.state.turns import Turns
from llmproxy.state.usage import UsageArchive
from llmproxy.state.worker_link import WorkerLink
from llmproxy.state.worker_usage import WorkerUsage
from llmproxy.tasks import Tasks
from llmproxy.telemetry.metrics import scalar
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts

_START_TIMEOUT = 2.0
_FLUSH_TIMEOUT = 2.0


class Replica:
    def __init__(
        self,
        config: schema.State,
        deployment: Deployment,
        sessions: Sessions,
        accounts: Accounts,
        recorder: Recorder,
        waiting: Mapping[Pool, int],
    ) -> None:
        """`waiting` has the number of requests in each pool's queue."""
        machine = deployment.machine
        store_bus = deployment.store_bus
        self._deployment = deployment
        self._sessions = sessions
        self._tasks = Tasks()
        self._peers = peers = Peers(deployment.group.member)
        self.workers = WorkerLink(machine, sessions, peers, config.timeout) if machine else None
        self.replicas = StoreLink(store_bus, sessions, peers, config.timeout) if store_bus else None
        self._links = [link for link in (self.workers, self.replicas) if link]
        self._turns = Turns(machine, peers, waiting) if machine else None
        self._limits = LimitsBus(machine.bus if machine else None, store_bus, accounts.limits, config.timeout)
        self._archive = UsageArchive(store_bus.store, accounts.ledger) if store_bus else None
        self._worker_usage = WorkerUsage(machine, accounts.ledger, self._archive) if machine else None
        accounts.archive = self._archive
        accounts.workers = self._worker_usage
        deployment.count_older_replicas = lambda: sum(not has_group(peer) for peer in peers.members)
        sessions.share(self)
        if store_bus:
            recorder.page.sources.append(self._metrics)

    def configure(self, config: schema.Config, pools: Mapping[str, Pool]) -> None:
        for name, pool in pools.items():
            if self._peers.pools.get(name) is not pool:
                self._peers.watch(pool)
                for link in self._links:
                    link.watch(pool)
                if self._turns:
                    self._turns.watch(pool)
        self._peers.pools = pools
        if self.workers:
            self.workers.has_caps = any(pool.max_in_flight for pool in pools.values())
        self._limits.configure()

    async def start(self) -> None:
        """Waits a moment to learn what the others know, but starts without the store if it must."""
        self._tasks.keep_running(self._peers.run)
        if self.replicas:
            self.replicas.start()
        if self._turns:
            self._tasks.keep_running(self._turns.run)
        if self._archive:
            self._tasks.keep_running(self._archive.save_forever)
        await self._limits.start()
        if self.workers:
            await self.workers.start()
        if self.replicas and self.replicas.store.up:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_TIMEOUT):
                    await self.replicas.subscription.caught_up.wait()
                    await self._limits.until_joined()

    async def close(self) -> None:
        await self._tasks.close()
        if self._worker_usage:
            self._worker_usage.post()
        if self.workers:
            await self.workers.close()
        # Each part tells the store its last changes, and a store that hangs must not keep another running.
        closing = [self._limits.close()]
        if self.replicas and self._archive:
            closing += (self._archive.save(), self.replicas.close())
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                await asyncio.gather(*closing)
        if self._archive:
            self._archive.log_unsaved()

    def publish(self, entry: Entry) -> None:
        for link in self._links:
            link.publish(entry)

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        self._catch_up()
        if self.replicas:
            await self.replicas.recall(session, response)
        if self.workers and session and not self._sessions.knows(session):
            await self.workers.claim(session)

    async def recall_owners(self, responses: list[bytes]) -> None:
        self._catch_up()
        if self.replicas:
            await self.replicas.recall_owners(responses)

    def _catch_up(self) -> None:
        if machine := self._deployment.machine:
            machine.bus.catch_up()

    def _metrics(self) -> Iterator[Metric]:
        assert self.replicas and self._archive
        store = self.replicas.store
        yield scalar(
            "gauge",
            "state_up",
            "1 while the store answers; 0 while this replica routes alone.",
            int(store.up),
        )
        yield scalar(
            "gauge",
            "state_peers",
            "Other replicas heard from in the last seconds.",
            len(self._peers.replicas),
        )
        yield scalar("counter", "state_errors", "Calls to the store that failed or timed out.", store.errors)
        readers = (
            self.replicas,
            self._limits,
            self._archive,
            self._deployment.group,
            self._deployment.tables,
        )
        yield scalar(
            "counter",
            "state_ignored_messages",
            "Messages and values that could not be read.",
            sum(reader.unreadable for reader in readers),
        )
