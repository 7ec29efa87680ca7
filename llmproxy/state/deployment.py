"""This process's links to the others that act as one gateway with it: workers, replicas, both or none."""

import asyncio
from contextlib import suppress

from llmproxy.config import schema
from llmproxy.state.bus import Bus, new_member_id
from llmproxy.state.group import Group
from llmproxy.state.store import Store
from llmproxy.state.store_bus import StoreBus
from llmproxy.state.tables import Tables

_START_TIMEOUT = 2.0


class Deployment:
    def __init__(self, config: schema.State) -> None:
        member = new_member_id()
        self.store = Store(config, member) if config.url else None
        self.store_bus = StoreBus(self.store) if self.store else None
        self.buses: list[Bus] = [self.store_bus] if self.store_bus else []
        self.group = Group("group", member, self.buses)
        self.tables = Tables(self.group, self.store)

    async def start(self) -> None:
        """Waits a moment to learn what the others know, but starts without the store if it must."""
        if not self.buses:
            return
        if self.store:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_TIMEOUT):
                    await self.store.start()
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT):
                await self.group.start()
        await self.tables.start()

    async def close(self) -> None:
        await self.tables.close()
        await self.group.close()
        if self.store_bus:
            await self.store_bus.close()
            await self.store_bus.store.close()
