"""docker-compose.yml: as Compose reads it, and with its services run as local processes."""

import contextlib
import socket
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import pytest

from tests.end_to_end.local_compose import LocalStack, resolved_services, resolved_stack
from tests.support.dns import mock_dns
from tests.support.programs import unavailable
from tests.support.proxy import Client
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

PROFILES = {
    "ha": {"ha-proxy", "valkey", "balancer"},
    "monitoring": {"prometheus", "grafana"},
    "vllm": {"vllm"},
}


@pytest.mark.parametrize(("profile", "added"), [("none", set()), *PROFILES.items()])
def test_each_profile_is_valid_and_adds_its_services(profile, added):
    assert resolved_services(profile).keys() == {"proxy", "replica"} | added


def test_ports_are_published_on_loopback_only_and_never_by_a_scaled_service():
    services = resolved_services("*").values()
    ports = [port for service in services for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    assert not any("ports" in service for service in services if "deploy" in service)


@pytest.mark.parametrize("variables", [{}, {"LLMPROXY_ADMIN_KEY": "chosen-key"}])
def test_prometheus_is_given_the_admin_key_of_every_proxy(variables):
    stack = resolved_stack("*", **variables)
    [mounted] = stack["services"]["prometheus"]["configs"]
    assert mounted["target"] == "/etc/prometheus/admin-key"
    keys = {stack["services"][name]["environment"]["LLMPROXY_ADMIN_KEY"] for name in ("proxy", "ha-proxy")}
    assert keys == {stack["configs"][mounted["source"]]["content"]}


def test_every_mounted_path_exists():
    volumes = [volume for service in resolved_services("*").values() for volume in service.get("volumes", ())]
    sources = {volume["source"] for volume in volumes if volume["type"] == "bind"}
    assert sources
    assert [source for source in sources if not Path(source).exists()] == []


@pytest.fixture
async def stack(tmp_path):
    try:
        socket.create_server(("127.0.8.1", 0)).close()
    except OSError:
        unavailable("this system has no loopback address besides 127.0.0.1")
    async with mock_dns() as dns:
        running = LocalStack(resolved_services("ha", LLMPROXY_ADMIN_KEY="chosen-key"), dns, tmp_path)
        yield running
        running.down()


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as sessions:

        def client_of(address):
            client = Client(f"http://{address}")
            sessions.push_async_callback(client.http.close)
            return client

        yield client_of


async def until(stack, check, what):
    async def holds():
        stack.assert_running()
        with contextlib.suppress(aiohttp.ClientConnectionError):
            return await check()

    await eventually(holds, timeout=120, what=what)


async def until_ready(stack, proxy, endpoints):
    async def ready():
        return await proxy.metric("llmproxy_ready_endpoints") == endpoints

    await until(stack, ready, f"{endpoints} ready endpoints")


async def test_the_proxy_follows_the_replicas_as_they_scale(stack, connect):
    stack.up("proxy")
    proxy, numbers = connect(*stack.addresses("proxy")), count()

    async def until_all_replicas_serve(replicas):
        assert len(stack.addresses("replica")) == replicas
        await until_ready(stack, proxy, replicas)
        seen = set()

        async def all_seen():
            seen.add(await proxy.served_by(f"{next(numbers)}", model="demo", max_tokens=1))
            return seen == set(stack.addresses("replica"))

        await until(stack, all_seen, "a reply from every replica")

    await until_all_replicas_serve(3)
    assert stack.passes_healthcheck("proxy")
    assert stack.passes_healthcheck("replica")
    admin = connect(*stack.addresses("proxy", 8081)).http
    assert (await admin.get("/api/endpoints")).status == 401
    listed = await admin.get("/api/endpoints", headers={"Authorization": "Bearer chosen-key"})
    assert stack.addresses("replica")[0] in await listed.text()

    for replicas in (5, 2):
        stack.scale("replica", replicas)
        await until_all_replicas_serve(replicas)


async def test_sessions_keep_their_replica_through_either_proxy_behind_one_port(stack, connect):
    stack.up("balancer")
    front, proxies = connect(*stack.addresses("balancer")), list(map(connect, stack.addresses("ha-proxy")))
    assert len(proxies) == 2
    for proxy in proxies:
        await until_ready(stack, proxy, 3)
    numbers = count()

    async def homes(sessions, client):
        # Every prompt differs, so that only the session can explain where it goes.
        ask = partial(client.served_by, model="demo", max_tokens=1)
        return [await ask(f"{next(numbers)}", session=session) for session in sessions]

    async def both_proxies_used():
        await homes([None], front)
        return all([await proxy.metric("llmproxy_requests_total") for proxy in proxies])

    async def all_agree(attempt):
        sessions = [f"user-{attempt}-{number}" for number in range(16)]
        first = await homes(sessions, front)
        assert len(set(first)) > 1
        return all([await homes(sessions, client) == first for client in (*proxies, front)])

    await until(stack, both_proxies_used, "requests through both proxies")
    # On a loaded machine a proxy may route without waiting for Valkey. Chance alone never agrees 16 times.
    assert await all_agree(1) or await all_agree(2) or await all_agree(3)


async def test_a_proxy_that_drains_costs_the_balancers_clients_nothing(stack, connect):
    stack.up("balancer")
    front, proxies = connect(*stack.addresses("balancer")), list(map(connect, stack.addresses("ha-proxy")))
    for proxy in proxies:
        await until_ready(stack, proxy, 3)
    leaving = stack.containers["ha-proxy"][0]
    stream = await proxies[0].open_chat(model="demo", stream=True, min_tokens=4000, max_tokens=4000)
    leaving.process.terminate()

    async def is_past_its_grace():
        try:
            return (await proxies[0].chat(model="demo", max_tokens=1)).status == 503
        except aiohttp.ClientConnectionError:
            return True

    await eventually(is_past_its_grace)
    assert {(await front.chat(model="demo", max_tokens=1)).status for _ in range(6)} == {200}
    assert (stream.status, leaving.process.poll()) == (200, None)
