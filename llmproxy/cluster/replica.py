"""Makes this gateway one of several that act as one."""

import asyncio
from collections.abc import Iterator, Mapping

from prometheus_client import Metric

from llmproxy.cluster.group import Group
from llmproxy.cluster.limits import LimitsSync
from llmproxy.cluster.members import Members
from llmproxy.cluster.records import StoreRecords
from llmproxy.cluster.routing import RoutingSync
from llmproxy.cluster.session_archive import SessionArchive
from llmproxy.cluster.store import Store
from llmproxy.cluster.tables import Tables
from llmproxy.cluster.usage_archive import UsageArchive
from llmproxy.config import schema
from llmproxy.fleet.pool import Pool
from llmproxy.sessions import Sessions
from llmproxy.tasks import Tasks
from llmproxy.telemetry.metrics import scalar
from llmproxy.tenants.accounts import Accounts
from llmproxy.waiting import move_on_after

# Each step of starting or stopping waits this long for the store, and then goes on without it.
_STEP_TIMEOUT = 2.0


class Replica:
    """This gateway's membership of a cluster. A gateway without a store has none.

    Call `connect`, `configure` and `start` in that order, and `configure` again after each reload.
    """

    def __init__(self, config: schema.State, sessions: Sessions, accounts: Accounts) -> None:
        self._tasks = Tasks()
        self.store = store = Store(config)
        self.members = members = Members()
        self.group = Group(store, members, self._tasks)
        self.records = StoreRecords(store)
        self.tables = Tables(store, self.group)
        self._sessions = sessions.archive = SessionArchive(store, members, sessions, config.timeout)
        self._usage = accounts.archive = UsageArchive(store, accounts.ledger)
        self.routing = RoutingSync(store, members, sessions, self._sessions)
        self._limits = LimitsSync(store, members, accounts.limits, config.timeout)

    async def connect(self) -> None:
        """Learns the members and the tables. Discovery needs those, for the endpoints that registered."""
        async with move_on_after(_STEP_TIMEOUT):
            await self.store.start()
        self._tasks.keep_running(self.members.expire_forever)
        self.group.start()
        if self.store.up:
            async with move_on_after(_STEP_TIMEOUT):
                await self.group.until_caught_up()
        await self.tables.sync()
        self._tasks.keep_running(self.tables.sync_forever)

    def configure(self, pools: Mapping[str, Pool]) -> None:
        self.routing.configure(pools)

    def keys_changed(self) -> None:
        """Call it whenever the accounts have been given keys."""
        self._limits.configure()

    async def start(self) -> None:
        """Learns the sessions, prompts, load and budgets, which the first request should not be without."""
        for part in (self._sessions, self._usage, self.routing, self._limits):
            part.start(self._tasks)
        if self.store.up:
            async with move_on_after(_STEP_TIMEOUT):
                await self.routing.until_caught_up()
                await self._limits.until_caught_up()

    async def close(self, usage_is_in_folder: bool = False) -> None:
        """Sends the last changes, and says goodbye."""
        await self._tasks.close()
        async with move_on_after(_STEP_TIMEOUT):
            await asyncio.gather(
                self.routing.leave(), self._limits.leave(), self._usage.save(), self.group.leave()
            )
        if not usage_is_in_folder:
            self._usage.log_unsaved()
        await self.store.close()

    def metrics(self) -> Iterator[Metric]:
        store = self.store
        yield scalar(
            "gauge",
            "state_up",
            "1 while the store answers; 0 while this replica routes alone.",
            int(store.up),
        )
        yield scalar(
            "gauge", "state_peers", "Other replicas heard from in the last seconds.", len(self.members)
        )
        yield scalar("counter", "state_errors", "Calls to the store that failed or timed out.", store.errors)
        yield scalar(
            "counter",
            "state_ignored_messages",
            "Messages and values that could not be read.",
            store.unreadable,
        )
