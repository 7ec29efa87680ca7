"""The operator's drains. They are kept in a shared table, and every replica holds its own endpoints by it."""

import logging
from collections.abc import Mapping
from functools import partial

from llmproxy.admin.entries import Disuse, Entries, EntryId
from llmproxy.admin.fleet import OPERATOR
from llmproxy.admin.inquiry import Inquiries
from llmproxy.cluster.tables import Table
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool

log = logging.getLogger(__name__)

# An endpoint that this replica has never had may only be waiting for discovery to work.
_UNSEEN_FOR = 600.0


class Drains:
    """The endpoints that the operator has drained.

    A drain lasts until its endpoint is restored, or has left the pool in every replica. So a new server that
    is given the address of one that was drained and removed starts afresh.
    """

    def __init__(self, table: Table, inquiries: Inquiries) -> None:
        self.entries = Entries("drain", table, inquiries, self._judge)
        self._applied: set[EntryId] = set()  # Their endpoints have been here at some time.
        self.entries.on_change.append(self._changed)

    def configure(self, pools: Mapping[str, Pool]) -> None:
        earlier = self.entries.pools
        self.entries.pools = pools
        for name, pool in pools.items():
            if earlier.get(name) is not pool:
                pool.on_members.append(partial(self._members_changed, pool))
                self._apply(pool)

    async def set(self, pool: Pool, endpoint: Endpoint, drained: bool) -> None:
        verb = "drains" if drained else "restores"
        log.info("The operator %s %s of pool %s", verb, endpoint.name, pool.name)
        entry = EntryId(pool.name, endpoint.url)
        await (self.entries.set(entry, True) if drained else self.entries.remove(entry))

    async def forget(self, pool: str, url: str) -> None:
        entry = EntryId(pool, url)
        if self.entries.get(entry) is not None:
            await self.entries.remove(entry)

    def _changed(self, entry: EntryId) -> None:
        self._applied.discard(entry)
        if pool := self.entries.pools.get(entry.pool):
            self._apply(pool)

    def _members_changed(self, pool: Pool) -> None:
        self._apply(pool)
        self.entries.review_soon()

    def _apply(self, pool: Pool) -> None:
        for endpoint in (*pool.endpoints, *pool.leaving):
            entry = EntryId(pool.name, endpoint.url)
            is_drained = self.entries.get(entry) is not None
            if is_drained:
                self._applied.add(entry)
            if is_drained != (OPERATOR in endpoint.overrides):
                pool.override(endpoint, OPERATOR, State.DRAINING if is_drained else None)

    def _judge(self, entry: EntryId, endpoint: Endpoint | None) -> Disuse | None:
        if endpoint:
            return None
        return Disuse(0 if entry in self._applied else _UNSEEN_FOR, "it has left its pool")
