"""A gateway with workers, and the means to reach each of them."""

import aiohttp
import psutil
import pytest

from tests.support.proxy import Client, pool_of, write_config
from tests.support.waiting import eventually


class Crew:
    def __init__(self, gateway, path, size):
        self.gateway, self.path, self.size = gateway, path, size
        self.clients = []

    @property
    def workers(self):
        """The oldest comes first."""
        children = psutil.Process(self.gateway.process.pid).children()
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    async def connect(self):
        """Gives a client with one connection of its own."""
        client = Client(self.gateway.url)
        await client.http.close()
        client.http = aiohttp.ClientSession(self.gateway.url, connector=aiohttp.TCPConnector(limit=1))
        self.clients.append(client)
        await (await client.http.get("/livez")).read()
        return client

    async def client_of_each(self):
        """Connections go to the workers in turn."""
        return [await self.connect() for _ in range(self.size)]

    async def replace(self, worker):
        worker.kill()

        def is_replaced():
            return worker not in self.workers and len(self.workers) == self.size

        async def is_ready():
            client = await self.connect()
            return await client.metric("llmproxy_workers") == self.size

        await eventually(is_replaced)
        await eventually(is_ready, timeout=60)

    def connections(self):
        """Gives the number of clients' connections that each worker has."""
        return [
            sum(each.laddr.port == self.gateway.port for each in worker.net_connections())
            for worker in self.workers
        ]


@pytest.fixture
async def crew(serve, tmp_path):
    """`await crew(a, b, workers=2, pool={...}, **config)` runs `llmproxy serve --workers`."""
    started = []

    async def start(*backends, workers=2, pool=None, flags=(), **config):
        config.setdefault("pools", {"default": pool_of(*backends, **pool or {})})
        config.setdefault("timeouts", {"grace": 0})
        # A long time-out, so that a loaded machine does not make a worker give up on another.
        config["state"] = {"timeout": "2s", **config.get("state", {})}
        path = write_config(tmp_path / f"crew-{len(started)}.yaml", **config)
        started.append(Crew(await serve("--config", path, "--workers", workers, *flags), path, workers))
        return started[-1]

    yield start
    for each in started:
        for client in each.clients:
            await client.http.close()
