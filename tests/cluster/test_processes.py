"""Replicas as real processes."""

import asyncio
import random
from collections import defaultdict

import aiohttp

from tests.support.backend import DONE, event
from tests.support.programs import free_port
from tests.support.proxy import chat_body, pool_of, write_config
from tests.support.waiting import eventually


async def test_reuse_port_spreads_connections_over_replicas_that_route_as_one(fleet, serve, tmp_path):
    config = write_config(
        tmp_path / "c.yaml", pools={"default": pool_of(*fleet.backends)}, state={"timeout": 2}
    )
    flags = ("--config", config, "--port", free_port(), "--reuse-port", "--state", fleet.store.url)
    replicas = [await serve(*flags) for _ in range(2)]
    assert replicas[0].url == replicas[1].url
    served_by = set()

    async def both_have_served():
        served_by.add(await replicas[0].served_by(session="s", headers={"Connection": "close"}))
        return all("POST /v1/chat/completions" in replica.log for replica in replicas)

    await eventually(both_have_served)
    assert len(served_by) == 1


async def slow_stream(received):
    await received.start_stream()
    for piece in (event(), event("!", "stop"), DONE):
        await received.send(piece)
        await asyncio.sleep(0.03)
    await received.end_stream()


class Traffic:
    """Users behind a load balancer that picks at random among the replicas whose `/health` passes."""

    def __init__(self, http, urls):
        self.urls, self.running, self._http = urls, True, http
        self.endpoints, self.replies = defaultdict(set), defaultdict(int)

    async def use(self, session):
        rng = random.Random(session)
        while self.running:
            url = rng.choice(self.urls)
            reply = await self._http.post(
                f"{url}/v1/chat/completions", json=chat_body(stream=True), headers={"Session-ID": session}
            )
            assert (reply.status, (await reply.read())[-len(DONE) :]) == (200, DONE)
            self.endpoints[session].add(reply.headers["X-LLMProxy-Endpoint"])
            self.replies[url] += 1

    async def remove_when_unhealthy(self, url):
        while (await self._http.get(f"{url}/health")).status == 200:
            await asyncio.sleep(0.02)
        self.urls.remove(url)


async def test_a_rolling_restart_under_load_fails_no_request_and_moves_no_session(fleet, serve, tmp_path):
    for backend in fleet.backends:
        backend.script = slow_stream
    config = write_config(
        tmp_path / "c.yaml",
        pools={"default": pool_of(*fleet.backends, monitor={})},
        state={"url": fleet.store.url, "timeout": 2},
        timeouts={"grace": 1},
    )
    replicas = [await serve("--config", config) for _ in range(2)]
    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as users:
        traffic = Traffic(http, [replica.url for replica in replicas])
        for number in range(12):
            users.create_task(traffic.use(f"user-{number}"))
        for old in replicas:
            await eventually(lambda: all(traffic.replies[url] > 20 for url in traffic.urls))
            old.process.terminate()
            await traffic.remove_when_unhealthy(old.url)
            assert await old.process.wait() == 0
            assert "Traceback" not in old.log
            traffic.urls.append((await serve("--config", config)).url)
        await eventually(lambda: all(traffic.replies[url] > 20 for url in traffic.urls))
        traffic.running = False
    assert [len(endpoints) for endpoints in traffic.endpoints.values()] == [1] * 12
