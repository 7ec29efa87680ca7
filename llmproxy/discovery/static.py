"""Endpoints that are listed in the config."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from llmproxy.discovery.entries import Entry, add_once
from llmproxy.protocol.endpoint_spec import EndpointSpec


class StaticDiscovery:
    def __init__(self, endpoints: list[Entry]) -> None:
        by_name: dict[str, EndpointSpec] = {}
        for entry in endpoints:
            add_once(by_name, Entry.model_validate(entry).spec())
        self.specs: Sequence[EndpointSpec] = tuple(by_name.values())

    def __str__(self) -> str:
        return f"static list of {len(self.specs)}"

    async def watch(self) -> AsyncIterator[Sequence[EndpointSpec]]:
        yield self.specs
        await asyncio.Event().wait()
