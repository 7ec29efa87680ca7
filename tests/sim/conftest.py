import json
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmproxy.sim.server import SimServer, SimSettings

RECORDINGS = Path(__file__).parent / "recordings"


def recorded_request(name):
    return json.loads((RECORDINGS / f"{name}.request.json").read_text())


def recorded_reply(name):
    head, body = (RECORDINGS / f"{name}.http").read_text().split("\n\n", 1)
    return int(head.split()[1]), body


def documents(body):
    """Gives the JSON of a whole reply, or of each event of a stream."""
    parts = [line.removeprefix("data: ") for line in body.splitlines() if line]
    return [part if part == "[DONE]" else json.loads(part) for part in parts]


class Sim:
    """A running simulator and a client of it."""

    def __init__(self, server, http):
        self.server = server
        self.http = http

    async def post(self, path, **body):
        return await (await self.http.post(path, json=body)).json()

    async def metric(self, name, **labels):
        families = text_string_to_metric_families(await (await self.http.get("/metrics")).text())
        samples = [sample for family in families for sample in family.samples]
        (value,) = [
            s.value for s in samples if s.name.endswith(f":{name}") and labels.items() <= s.labels.items()
        ]
        return value

    async def events(self, path, **body):
        text = await (await self.http.post(path, json={**body, "stream": True})).text()
        return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


@pytest.fixture
async def start_sim():
    async def start(**settings):
        server = SimServer(SimSettings(**{"model": "smol", "speed": 50, "block_size": 16, **settings}))
        stack.push_async_callback(server.close)
        return Sim(server, await stack.enter_async_context(aiohttp.ClientSession(await server.start())))

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def sim(start_sim):
    return await start_sim()
