import asyncio
from contextlib import suppress

import pytest
from redis.asyncio.client import Pipeline

from llmproxy.cluster.client import Client
from llmproxy.config.store_url import parse_store_url


async def test_a_cancellation_that_the_package_swallows_still_ends_the_command(valkey, monkeypatch):
    async def swallow(*_, **__):
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        return [b"PONG"]

    client = Client(parse_store_url((await valkey()).url))
    monkeypatch.setattr(Pipeline, "execute", swallow)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(client.run([("PING",)]))
