"""Turns repeated look-ups into the changes that a source reports."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.protocol.endpoint_spec import EndpointSpec


@dataclass(frozen=True)
class PollResult:
    """A result has both endpoints and a failure when only a part of the look-up failed."""

    valid_for: float  # The next look-up comes after this many seconds.
    specs: Sequence[EndpointSpec] = ()
    failure: str = ""


async def poll(
    read: Callable[[], Awaitable[PollResult]],
) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
    reported: Sequence[EndpointSpec] | None = None
    failing = False
    was_empty = False
    while True:
        result = await read()
        empty = not result.specs and not result.failure
        # A file is empty for a moment while it is rewritten, and so is a name while its zone reloads.
        # So endpoints are all removed only when two results in a row are empty.
        confirmed_empty = empty and (was_empty or not reported)
        recovered = failing and not result.failure
        if (result.specs or confirmed_empty) and (result.specs != reported or recovered):
            reported = result.specs
            failing = False
            yield result.specs
        if result.failure:
            failing = True
            yield DiscoveryFailure(result.failure)
        was_empty = empty
        await asyncio.sleep(result.valid_for)
