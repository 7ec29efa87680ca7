"""The proxy under test, on a real socket: in this process, or as the real command."""

import asyncio
import io
import json
import os
import re
import sys
from itertools import count

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmproxy.app.plan import load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.config.loading import ConfigSource
from llmproxy.telemetry.logs import Logs
from tests.support import linked
from tests.support.waiting import eventually

QUICK_POLLS = {"metrics": "30ms", "health": "50ms", "models": "50ms"}


def pool_of(*backends, **keys):
    """A pool's config, polled quickly so that tests wait less."""
    static = {"type": "static", "endpoints": [backend.entry for backend in backends]}
    return {"discovery": [static], "monitor": QUICK_POLLS, **keys}


def chat_body(text="Hi", model="m", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


class Client:
    def __init__(self, url):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))

    async def open_chat(self, text="Hi", *, headers=None, session=None, **fields):
        """Returns at the reply's head."""
        headers = {**(headers or {}), **({"Session-ID": session} if session else {})}
        return await self.http.post("/v1/chat/completions", json=chat_body(text, **fields), headers=headers)

    async def chat(self, text="Hi", **options):
        """Returns when the whole reply has been read."""
        reply = await self.open_chat(text, **options)
        await reply.read()
        return reply

    async def served_by(self, text="Hi", **options):
        reply = await self.chat(text, **options)
        assert reply.status == 200, await reply.text()
        return reply.headers["X-LLMProxy-Endpoint"]

    async def metrics_page(self):
        return await (await self.http.get("/metrics")).text()

    async def samples(self):
        page = await self.metrics_page()
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of the matching series."""
        matching = [s for s in await self.samples() if s.name == name and labels.items() <= s.labels.items()]
        return sum(sample.value for sample in matching)

    async def until_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached, what=f"{name}{labels} == {value}")


class InProcess(Client):
    def __init__(self, proxy, path, log):
        super().__init__(proxy.url)
        self.proxy, self.path, self._log = proxy, path, log

    @property
    def log(self):
        return self._log.getvalue()

    async def chat(self, text="Hi", **options):
        """A worker reports a request's end after its client has the reply, so this waits for that too."""
        reply = await super().chat(text, **options)
        await self.proxy.dispatcher.catch_up()
        return reply

    async def metrics_page(self):
        """With client keys it is the operator's page, since the public one has no series by key."""
        if self.proxy.dispatcher.keyring.is_open:
            return await super().metrics_page()
        await self.proxy.dispatcher.catch_up()
        return (await self.proxy.recorder.render_metrics()).decode()

    @property
    def relay(self):
        return linked.relay_of(self.proxy)

    def endpoint(self, name, pool="default"):
        return self.proxy.runners[pool].pool.by_name[name]

    async def reload(self, **config):
        await self.proxy.reload(load_plan(ConfigSource(write_config(self.path, **config))))


def write_config(path, **config):
    path.write_text(json.dumps({"listen": "127.0.0.1:0", **config}))
    return path


@pytest.fixture
async def proxy(tmp_path, relays):
    """`await proxy(a, b, pool={...}, **config)` makes the pool `default`; or pass `pools=`."""
    started, numbers = [], count()

    async def start(*backends, pool=None, **config):
        config.setdefault("pools", {"default": pool_of(*backends, **(pool or {}))})
        path, log = write_config(tmp_path / f"llmproxy-{next(numbers)}.yaml", **config), io.StringIO()
        logs = Logs(log)
        running = Proxy(load_plan(ConfigSource(path)), logs)
        logs.start()
        await running.start()
        started.append((InProcess(running, path, log), logs))
        await running.dispatcher.ready.wait()
        return started[-1][0]

    yield start
    for client, logs in started:
        await client.http.close()
        await client.proxy.close()
        logs.stop()


class Served(Client):
    def __init__(self, url, process, log_path):
        super().__init__(url)
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()


@pytest.fixture
async def serve(tmp_path):
    """`await serve("--backend", url)` runs `llmproxy serve` on a free port, and waits until it is ready."""
    processes, clients = [], []

    async def start(*flags, env=None, ready=True, **spawn):
        log_path = tmp_path / f"serve-{len(processes)}.log"
        command = [sys.executable, "-m", "llmproxy", "serve", "--port", "0", *map(str, flags)]
        with log_path.open("w") as log:
            environ = {**os.environ, **(env or {})}
            process = await asyncio.create_subprocess_exec(*command, stderr=log, env=environ, **spawn)
        processes.append(process)

        def listening():
            assert process.returncode is None, log_path.read_text()
            return re.search(r"Listening on ([\w:/.\[\]]+)", log_path.read_text())

        async def healthy():
            return (await client.http.get("/health")).status == 200

        clients.append(client := Served((await eventually(listening, timeout=60))[1], process, log_path))
        if ready:
            await eventually(healthy)
        return client

    yield start
    for client in clients:
        await client.http.close()
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()
