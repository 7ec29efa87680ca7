"""A gateway with workers, and the means to reach each of them."""

import socket
from contextlib import contextmanager

import aiohttp
import psutil
import pytest

from tests.support.proxy import Client, pool_of, write_config
from tests.support.waiting import eventually


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


class WorkerGateway:
    def __init__(self, gateway, path, size):
        self.gateway, self.path, self.size = gateway, path, size
        self.clients = []
        self._sockets, self._serving = {}, {}

    @property
    def workers(self):
        """The oldest comes first."""
        children = psutil.Process(self.gateway.process.pid).children()
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    async def connect(self):
        """Gives a client with one connection of its own."""
        client = Client(self.gateway.url)

        def new_socket(address):
            self._sockets[client] = socket.socket(*address[:3])
            return self._sockets[client]

        await client.http.close()
        connector = aiohttp.TCPConnector(limit=1, socket_factory=new_socket)
        client.http = aiohttp.ClientSession(self.gateway.url, connector=connector)
        self.clients.append(client)
        await (await client.http.get("/livez")).read()
        return client

    def worker_of(self, client):
        if client not in self._serving:
            address = self._sockets[client].getsockname()
            self._serving[client] = next(
                worker
                for worker in self.workers
                if any(each.raddr == address for each in worker.net_connections("tcp4"))
            )
        return self._serving[client]

    async def client_of_each(self):
        """Connections go to the workers in turn, but a starved worker may be passed over."""
        clients = {}

        async def has_all():
            client = await self.connect()
            clients.setdefault(self.worker_of(client), client)
            return len(clients) == self.size

        await eventually(has_all)
        return list(clients.values())

    async def replace(self, worker):
        worker.kill()

        def is_replaced():
            return worker not in self.workers and len(self.workers) == self.size

        async def is_ready():
            client = await self.connect()
            return await client.metric("llmproxy_workers") == self.size

        await eventually(is_replaced)
        await eventually(is_ready, timeout=60)


@pytest.fixture
async def with_workers(serve, tmp_path):
    """`await with_workers(a, b, workers=2, pool={...}, **config)` runs `llmproxy serve --workers`."""
    started = []

    async def start(*backends, workers=2, pool=None, flags=(), **config):
        config.setdefault("pools", {"default": pool_of(*backends, **pool or {})})
        config.setdefault("timeouts", {"grace": 0})
        path = write_config(tmp_path / f"workers-{len(started)}.yaml", **config)
        started.append(
            WorkerGateway(await serve("--config", path, "--workers", workers, *flags), path, workers)
        )
        return started[-1]

    yield start
    for each in started:
        for client in each.clients:
            await client.http.close()
