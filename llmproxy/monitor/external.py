"""Stands in for the probes of a pool that is someone else's service, which only requests may reach."""

import asyncio
from time import monotonic

from llmproxy.fleet.pool import Pool

_INTERVAL = 0.1


def assume_up(pool: Pool) -> None:
    """Takes every endpoint to serve any model, and to have passed a probe.

    So a new one is ready, and an ejected one goes on trial if its back-off is over.
    """
    now = monotonic()
    for endpoint in pool.endpoints:
        if endpoint.models is not None:
            endpoint.models = None
            pool.models_changed(endpoint)
        endpoint.health.note_listener(True, now)
        endpoint.health.probe_passed(now)
        pool.refresh(endpoint)


async def assume_up_forever(pool: Pool) -> None:
    while True:
        await asyncio.sleep(_INTERVAL)
        assume_up(pool)
