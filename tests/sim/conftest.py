import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from llmproxy.sim.server import SimServer, SimSettings


class Sim:
    """A running simulator and a client of it."""

    def __init__(self, server, http):
        self.server = server
        self.http = http

    async def post(self, path, **body):
        return await (await self.http.post(path, json=body)).json()

    async def events(self, path, **body):
        text = await (await self.http.post(path, json={**body, "stream": True})).text()
        return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


@pytest.fixture
async def start_sim():
    async def start(**settings):
        server = SimServer(SimSettings(**{"model": "smol", "speed": 50, **settings}))
        stack.push_async_callback(server.close)
        return Sim(server, await stack.enter_async_context(aiohttp.ClientSession(await server.start())))

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def sim(start_sim):
    return await start_sim()
