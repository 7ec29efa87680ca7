"""Turns repeated look-ups into the changes that a source reports."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.fleet.spec import EndpointSpec


@dataclass(frozen=True)
class Reading:
    """One look-up. It has both endpoints and a failure when only a part of it failed."""

    valid_for: float
    specs: Sequence[EndpointSpec] = ()
    failure: str = ""


async def poll(
    read: Callable[[], Awaitable[Reading]],
) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
    reported: Sequence[EndpointSpec] | None = None
    failing = was_empty = False
    while True:
        reading = await read()
        empty = not reading.specs and not reading.failure
        # A file is empty for a moment while it is rewritten, and so is a name while its zone reloads.
        believed = bool(reading.specs) or (empty and (was_empty or not reported))
        recovered = failing and not reading.failure
        if believed and (reading.specs != reported or recovered):
            reported, failing = reading.specs, False
            yield reading.specs
        if reading.failure:
            failing = True
            yield DiscoveryFailure(reading.failure)
        was_empty = empty
        await asyncio.sleep(reading.valid_for)
