"""Endpoints that register through the admin API.

The source only relays a list. The list belongs to the gateway, so it outlives the source at a reload.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from llmproxy.config.values import DurationOrZero
from llmproxy.protocol.endpoint_spec import EndpointSpec


class Registered:
    """One pool's registered endpoints."""

    def __init__(self) -> None:
        self.specs: Sequence[EndpointSpec] = ()
        self.replaced = asyncio.Event()  # Each list has an event of its own, so that many can wait for it.

    def replace(self, specs: Sequence[EndpointSpec]) -> None:
        if specs != self.specs:
            self.specs = specs
            self.replaced.set()
            self.replaced = asyncio.Event()


class ApiDiscovery:
    def __init__(self, lapse_after: DurationOrZero = 300, start_within: DurationOrZero = 3600) -> None:
        """An entry lapses when its server has been down for `lapse_after`.

        One that has not been ready since it registered may be loading its model, and has `start_within`.
        Zero is no limit.
        """
        self.lapse_after = lapse_after
        self.start_within = start_within
        self.registered = Registered()  # A running gateway puts its own in this place.

    def __str__(self) -> str:
        return "servers that register through the admin API"

    async def watch(self) -> AsyncIterator[Sequence[EndpointSpec]]:
        while True:
            replaced = self.registered.replaced
            yield self.registered.specs
            await replaced.wait()
