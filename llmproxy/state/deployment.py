"""This process's links to the others that act as one gateway with it: workers, replicas, both or none."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from llmproxy.config import schema
from llmproxy.state.bus import Bus, new_member_id
from llmproxy.state.group import Group
from llmproxy.state.machine import Machine
from llmproxy.state.store import Store
from llmproxy.state.store_bus import StoreBus
from llmproxy.state.tables import Tables

GROUP = "group"
_START_TIMEOUT = 2.0


class Deployment:
    def __init__(self, config: schema.State, machine: Machine | None = None) -> None:
        """A worker has a `machine`."""
        member = machine.bus.member if machine else new_member_id()
        self.machine = machine
        self.store = Store(config, member) if config.url else None
        self.store_bus = StoreBus(self.store) if self.store else None
        # The local bus comes first, so that the workers hear each other while the store hangs.
        self.buses: list[Bus] = [bus for bus in (machine and machine.bus, self.store_bus) if bus]
        self.group = Group(GROUP, member, self.buses)
        self.tables = Tables(self.group, self.store, keeper=machine.supervisor if machine else None)
        # Counts the live replicas of a release that has no group, and so answers no question.
        self.count_older_replicas: Callable[[], int] = lambda: 0

    async def start(self) -> None:
        """Waits a moment to learn what the others know, but starts without the store if it must."""
        if not self.buses:
            return
        if self.machine:
            await self.machine.start()
        if self.store:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_TIMEOUT):
                    await self.store.start()
        await self.group.start()
        await self.tables.start()

    async def close(self) -> None:
        await self.tables.close()
        await self.group.close()
        if self.machine:
            await self.machine.close()
        if self.store_bus:
            await self.store_bus.close()
            await self.store_bus.store.close()
