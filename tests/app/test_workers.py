"""From outside, workers are one gateway. These run the real command."""

import asyncio
import json
import re
import signal
import ssl
from collections import Counter
from contextlib import nullcontext, suppress

import aiohttp
import psutil
import pytest
import trustme

from tests.cluster.fleet import create_response, respond
from tests.gateway.wire import Held, arrived
from tests.support.backend import DONE, answer
from tests.support.proxy import pool_of, write_config
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually
from tests.support.workers import suspended, with_workers  # noqa: F401

# ruff: noqa: F811

TEAM = {"x-api-key": "k"}


def keys(**limits):
    return {"keys": [{"name": "team", "key": "k", **limits}]}


def document(number):
    return f"Document {number}. " * 2000


def admin_url(gateway):
    return re.search(r"admin API at (\S+)", gateway.log)[1]


async def ask_admin(gateway, path, headers=None):
    await eventually(lambda: "admin API at" in gateway.log)
    async with aiohttp.ClientSession() as http:
        return await (await http.get(admin_url(gateway) + path, headers=headers)).json()


async def test_sessions_responses_and_prefixes_hold_on_every_worker_and_on_replacements(
    backend, with_workers
):
    fleet = [await backend(name, script=respond) for name in "abcd"]
    running = await with_workers(*fleet, workers=3)
    clients = await running.client_of_each()

    homes = {}
    for number in range(30):
        in_a_row = [await each.served_by(session=f"row {number}") for each in clients]
        together = await asyncio.gather(*(each.served_by(session=f"burst {number}") for each in clients))
        assert len(set(in_a_row)) == len(set(together)) == 1
        homes[f"row {number}"] = in_a_row[0]
    assert len(set(homes.values())) > 1
    for number in range(10):
        response, owner = await create_response(clients[0])
        assert (await create_response(clients[1], previous_response_id=response))[1] == owner
        assert len({await each.served_by(document(number)) for each in clients}) == 1
    cached = await clients[0].served_by(document(0))

    for worker in running.workers:
        await running.replace(worker)
    for client in await running.client_of_each():
        assert {session: await client.served_by(session=session) for session in homes} == homes
        assert (await create_response(client, previous_response_id=response))[1] == owner
        assert await client.served_by(document(0)) == cached
    assert "Traceback" not in running.gateway.log


async def test_limits_hold_over_all_workers_and_a_dead_ones_share_is_released(backend, with_workers):
    a = await backend(script=(held := Held()))
    auth = keys(max_concurrent=2, requests_per_minute=1000)
    running = await with_workers(a, auth=auth, admin={"listen": "127.0.0.1:0"})
    clients = await running.client_of_each() + await running.client_of_each()
    replies = await asyncio.gather(*(each.open_chat(stream=True, headers=TEAM) for each in clients))
    assert sorted(reply.status for reply in replies) == [200, 200, 429, 429]
    for reply in replies:
        reply.close()
    await running.gateway.until_metric("llmproxy_in_flight_requests", 0)

    streams = [await each.open_chat(stream=True, headers=TEAM) for each in await running.client_of_each()]
    assert await running.gateway.metric("llmproxy_in_flight_requests") == 2
    await running.replace(running.workers[0])
    [endpoint] = (await ask_admin(running.gateway, "/api/endpoints"))["endpoints"]
    assert endpoint["load"] == 1
    [usage] = (await ask_admin(running.gateway, "/api/usage"))["usage"]
    assert usage["requests"] == 3, "two clients left, and one request was lost with its worker"
    streams.append(await (await running.connect()).open_chat(stream=True, headers=TEAM))
    held.release()
    bodies = await asyncio.gather(*(stream.read() for stream in streams), return_exceptions=True)
    assert sorted(isinstance(body, bytes) and body.endswith(DONE) for body in bodies) == [False, True, True]


async def test_workers_share_max_in_flight_and_take_turns_at_it(backend, with_workers):
    running_now, served = [], []

    async def slow(received):
        running_now.append(received)
        served.append((received.json["messages"][0]["content"], len(running_now)))
        await asyncio.sleep(0.05)
        running_now.remove(received)
        await answer(received)

    running = await with_workers(await backend(script=slow), pool={"max_in_flight": 1})
    first, other, second, _, third = [await running.connect() for _ in range(5)]

    async def flood(client):
        while True:
            await client.served_by("flood")

    floods = [asyncio.create_task(flood(client)) for client in (first, second, third)]
    await eventually(lambda: len(served) > 3)
    for _ in range(5):
        await other.served_by("other")
    for task in floods:
        task.cancel()
    assert {at_once for _, at_once in served} == {1}


@pytest.mark.parametrize("trouble", ["nothing", "the store", "a worker"])
async def test_a_burst_on_all_workers_gets_exactly_its_limit_whatever_is_frozen(
    backend, with_workers, valkey, trouble
):
    a, store = await backend(script=Held()), await valkey()
    state = {"url": store.url, "timeout": "200ms"} if trouble == "the store" else {}
    running = await with_workers(a, workers=3, auth=keys(max_concurrent=5), state=state)
    clients = [await running.connect() for _ in range(18)]
    if trouble == "a worker":
        clients = [client for client in clients if running.worker_of(client) != running.workers[0]]
    frozen = {"the store": psutil.Process(store.pid), "a worker": running.workers[0]}.get(trouble)
    with suspended(frozen) if frozen else nullcontext():
        replies = await asyncio.gather(*(each.open_chat(stream=True, headers=TEAM) for each in clients))
        assert Counter(reply.status for reply in replies) == {200: 5, 429: len(clients) - 5}
    assert len(a.requests) == 5


@pytest.mark.parametrize(
    "limit",
    [{"auth": keys(max_concurrent=1)}, {"pool": {"max_in_flight": 1}, "queue": {"max_requests": 0}}],
    ids=["max_concurrent", "max_in_flight"],
)
async def test_a_place_is_free_on_every_worker_once_its_reply_has_been_read(backend, with_workers, limit):
    running = await with_workers(await backend(), **limit)
    clients = await running.client_of_each()
    assert {(await each.chat(headers=TEAM)).status for each in clients * 50} == {200}


async def test_one_queue_keeps_the_order_of_arrival_over_all_workers(backend, with_workers):
    a = await backend(script=respond)
    running = await with_workers(a, workers=3, pool={"max_in_flight": 1})
    holding = asyncio.create_task((await running.connect()).chat("hold"))
    await arrived(1, a)
    clients, waiting = [await running.connect() for _ in range(9)], []
    for number, client in enumerate(clients):
        waiting.append(asyncio.create_task(client.served_by(str(number))))
        await running.gateway.until_metric("llmproxy_queued_requests", number + 1)
    holding.cancel()
    await asyncio.gather(*waiting)
    assert [each.json["messages"][0]["content"] for each in a.requests[1:]] == list("012345678")


async def test_a_key_that_is_revoked_while_its_worker_is_stopped_never_works_again(backend, with_workers):
    a = await backend()
    running = await with_workers(a, auth=keys())
    stopped, other = await running.client_of_each()
    with suspended(running.worker_of(stopped)):
        late = asyncio.create_task(stopped.chat(headers=TEAM))
        write_config(running.path, pools={"default": pool_of(a)}, auth={"keys": [{"name": "b", "key": "b"}]})
        await other.until_metric("llmproxy_config_reloads_total", 1, result="applied")
        assert (await other.chat(headers=TEAM)).status == 401
    assert (await late).status == 401
    assert a.requests == []


async def test_counters_usage_and_budgets_are_sums_that_outlive_every_worker(backend, with_workers):
    auth = keys(tokens_per_day=5000, requests_per_minute=100)
    admin, operator = {"listen": "127.0.0.1:0", "key": "root"}, {"Authorization": "Bearer root"}
    running = await with_workers(await backend("a"), await backend("b"), auth=auth, admin=admin)
    for client in await running.client_of_each() * 3:
        await client.served_by(headers=TEAM)

    async def counted():
        client = await running.connect()
        client.http.headers.update(operator)
        [usage] = (await ask_admin(running.gateway, "/api/usage", headers=operator))["usage"]
        names = ("requests_total", "request_duration_seconds_count", "ready_endpoints", "budget_limit")
        return [usage["requests"], *[await client.metric(f"llmproxy_{name}") for name in names]]

    assert await counted() == [6, 6, 6, 2, 5100]
    for worker in running.workers:
        await running.replace(worker)
    assert await counted() == [6, 6, 6, 2, 5100]
    last = await running.connect()
    last.http.headers.update(operator)
    assert 0 < await last.metric("llmproxy_budget_remaining", budget="tokens_per_day") < 5000
    assert await last.metric("llmproxy_worker_restarts_total") == 2
    await last.served_by(headers=TEAM)
    assert await counted() == [7, 7, 7, 2, 5100]


PLUGINS = """
import asyncio, os
from llmproxy.plugins import EndpointSpec

class Listed:
    def __init__(self, *, port: int, record: str):
        self._port, self._record = port, record

    async def watch(self):
        with open(self._record, "a") as file:
            print(os.getpid(), file=file)
        yield [EndpointSpec("127.0.0.1", self._port, "a")]
        await asyncio.Event().wait()
"""


async def test_polls_and_discovery_run_once_and_outlive_a_worker(
    backend, with_workers, proxy, tmp_path, monkeypatch
):
    (tmp_path / "listed.py").write_text(PLUGINS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    a, alone, record = await backend("a"), await backend("alone"), tmp_path / "watchers"
    monitor = {"health": "200ms", "metrics": "200ms", "models": "200ms"}
    source = {"type": "listed:Listed", "port": a.port, "record": str(record)}
    running = await with_workers(workers=3, pools={"default": {"discovery": [source], "monitor": monitor}})
    await proxy(alone, pool={"monitor": monitor})
    a.polls.clear()
    alone.polls.clear()

    def polls(server, target):
        return sum(poll.target == target for poll in server.polls)

    await eventually(lambda: polls(alone, "/health") >= 12)
    for target in ("/health", "/metrics", "/v1/models"):
        assert 0.5 < polls(a, target) / polls(alone, target) < 1.8
    assert running.gateway.log.count("Endpoint a of pool default is ready") == 1

    await running.replace(running.workers[0])
    assert record.read_text().split() == [str(running.gateway.process.pid)]
    assert {await client.served_by() for client in await running.client_of_each()} == {"a"}
    a.health = 500
    await (await running.connect()).until_metric("llmproxy_ejections_total", 1)


async def sleeping_pool(backend):
    """Gives a pool's config, and the server of its activator's webhooks."""
    a = await backend(health=503)

    async def scale(received):
        a.health = 200 if received.json["action"] == "up" else 503
        await received.reply()

    hook = await backend("hook", script=scale)
    activator = {"type": "webhook", "up": f"{hook.url}/up", "down": f"{hook.url}/down"}
    plugin = {"type": "scale-from-zero", "idle": "1s", "activator": activator}
    return pool_of(a, pre_schedule=plugin), hook


async def test_an_activator_runs_once_while_the_store_is_down(backend, with_workers, valkey):
    pool, hook = await sleeping_pool(backend)
    (store := await valkey()).kill()
    running = await with_workers(pools={"default": pool}, state={"url": store.url})
    clients = await running.client_of_each()
    assert await asyncio.gather(*(client.served_by() for client in clients)) == ["a", "a"]
    assert [request.target for request in hook.requests] == ["/up"]


async def test_an_activator_runs_once_for_requests_on_all_workers(backend, with_workers):
    pool, hook = await sleeping_pool(backend)
    running = await with_workers(workers=3, pools={"default": pool})
    clients = await running.client_of_each()
    for _ in range(2):
        assert await asyncio.gather(*(client.served_by() for client in clients)) == ["a"] * 3
        await running.gateway.until_metric("llmproxy_pool_phase", 1, phase="asleep")
    assert [request.target for request in hook.requests] == ["/up", "/down"] * 2
    assert await running.gateway.metric("llmproxy_activations_total") == 4


async def test_a_reload_reaches_all_or_none_and_a_replacement_has_what_was_applied(backend, with_workers):
    a, b, c = [await backend(name) for name in "abc"]
    running = await with_workers(a, auth=keys())
    clients = await running.client_of_each()

    write_config(running.path, pools={"default": pool_of(b)}, auth=keys())
    await running.gateway.until_metric("llmproxy_config_reloads_total", 1, result="applied")
    assert [await each.served_by(headers=TEAM) for each in clients] == ["b", "b"]

    write_config(running.path, pools={"default": pool_of(c, scheduler="no-such-preset")})
    await running.gateway.until_metric("llmproxy_config_reloads_total", 1, result="rejected")
    await running.replace(running.workers[0])
    clients = await running.client_of_each()
    assert [await each.served_by(headers=TEAM) for each in clients] == ["b", "b"]

    # A gateway whose last key was revoked stays closed, also on a worker that never knew the key.
    write_config(running.path, pools={"default": pool_of(c)})
    await clients[0].until_metric("llmproxy_config_reloads_total", 2, result="applied")
    await running.replace(running.workers[0])
    assert [(await each.chat()).status for each in await running.client_of_each()] == [401, 401]


async def test_sigterm_to_every_process_drains_them_all_and_the_log_has_whole_lines(backend, with_workers):
    a = await backend(script=(held := Held()))
    running = await with_workers(a, log={"format": "json"})
    gateway = running.gateway
    streams = [await each.open_chat(stream=True) for each in await running.client_of_each()]
    await asyncio.gather(*(gateway.http.get(f"/{'x' * 200}") for _ in range(200)))
    workers = running.workers
    for process in (gateway.process, *workers):
        process.terminate()

    async def is_draining():
        return (await (await running.connect()).http.get("/health")).status == 503

    await eventually(is_draining)
    held.release()
    assert all([(await stream.read()).endswith(DONE) for stream in streams])
    assert await gateway.process.wait() == 0
    assert not any(worker.is_running() for worker in workers)
    lines = [json.loads(line) for line in gateway.log.splitlines()]
    assert sum(line["level"] == "access" for line in lines) == 202
    assert sum("Draining" in line.get("message", "") for line in lines) == 1


async def test_a_second_signal_ends_the_streams_visibly(backend, with_workers):
    running = await with_workers(await backend(script=Held()))
    stream = await running.gateway.open_chat(stream=True)
    running.gateway.process.terminate()
    await eventually(lambda: "Draining" in running.gateway.log)
    running.gateway.process.send_signal(signal.SIGINT)
    received = b""
    with suppress(aiohttp.ClientPayloadError):
        async for piece in stream.content.iter_any():
            received += piece
    assert await running.gateway.process.wait() == 0
    assert DONE not in received
    assert "error=shutting_down" in running.gateway.log


async def test_a_stopped_worker_is_passed_over(backend, with_workers):
    a = await backend(script=respond)
    running = await with_workers(a, pool={"max_in_flight": 1})
    stopped, other = await running.client_of_each()
    holding = asyncio.create_task(other.chat("hold"))
    await arrived(1, a)
    waiting = asyncio.create_task(stopped.chat())
    await running.gateway.until_metric("llmproxy_queued_requests", 1)
    await running.gateway.http.connector.close()
    with suspended(running.worker_of(stopped)):
        await eventually(lambda: "error=worker_stalled" in running.gateway.log)
        holding.cancel()
        assert [await (await running.connect()).served_by() for _ in range(2)] == ["a", "a"]
    assert (await waiting).status == 503


async def test_workers_finish_their_streams_and_end_when_the_dispatcher_is_killed(backend, with_workers):
    running = await with_workers(await backend(script=(held := Held())))
    workers = running.workers
    streams = [await each.open_chat(stream=True) for each in await running.client_of_each()]
    idle = await running.connect()
    running.gateway.process.kill()
    await eventually(lambda: running.gateway.process.returncode is not None)
    assert (await idle.chat()).status == 503
    held.release()
    assert all([(await stream.read()).endswith(DONE) for stream in streams])

    def has_ended(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    await eventually(lambda: all(map(has_ended, workers)))


async def test_a_worker_that_cannot_start_is_tried_again_while_the_rest_serve(
    backend, with_workers, tmp_path, monkeypatch
):
    broken = tmp_path / "broken"
    (tmp_path / "sitecustomize.py").write_text(f"import os\nif os.path.exists({str(broken)!r}): os._exit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    running = await with_workers(await backend())
    broken.touch()
    running.workers[0].kill()
    await eventually(lambda: running.gateway.log.count("with status 3; starting another") >= 2, timeout=60)
    assert [await (await running.connect()).served_by() for _ in range(2)] == ["a", "a"]
    broken.unlink()
    await running.gateway.until_metric("llmproxy_workers", 2)


async def test_every_worker_speaks_tls(backend, serve, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "tls.pem"
    )
    context = ssl.create_default_context()
    authority.configure_trust(context)
    pools = {"default": pool_of(await backend())}
    path = write_config(tmp_path / "tls.yaml", pools=pools, tls={"cert": str(pem), "key": str(pem)})
    gateway = await serve("--config", path, "--workers", 2, ready=False)
    for _ in range(2):
        _, plain = await asyncio.open_connection("127.0.0.1", gateway.port)
        plain.write(b"GET / HTTP/1.1\r\n\r\n")
        plain.close()
    for _ in range(2):
        reply = await gateway.http.get("/v1/models", ssl=context, headers={"Connection": "close"})
        assert reply.status == 200
    assert "Traceback" not in gateway.log


async def test_with_a_store_two_machines_are_one_and_without_it_each_still_is(
    backend, with_workers, proxy, valkey
):
    store = await valkey()
    fleet = [await backend(name, script=respond) for name in "abcd"]
    config = {"state": {"url": store.url, "timeout": "1s"}, "auth": keys(max_concurrent=2)}
    running = await with_workers(*fleet, **config)
    other = await proxy(*fleet, **config)
    clients = await running.client_of_each()
    for each in (other, running.gateway):
        await each.until_metric("llmproxy_state_peers", 1)

    async def act_as_one(everyone, label):
        for number in range(10):
            session = f"{label} {number}"
            assert len({await each.served_by(session=session, headers=TEAM) for each in everyone}) == 1
        before = sum(len(each.requests) for each in fleet)
        holding = [
            asyncio.create_task(each.chat("hold", headers=TEAM)) for each in (clients[0], everyone[-1])
        ]
        await arrived(before + 2, *fleet)
        assert (await (await running.connect()).chat(headers=TEAM)).status == 429
        for task in holding:
            task.cancel()

    await act_as_one([*clients, other], "up")
    store.kill()
    await running.gateway.until_metric("llmproxy_state_up", 0)
    # What the other replica held is given back when it has been silent for a while.
    await eventually(lambda: running.gateway.metric("llmproxy_state_errors_total"))
    await running.gateway.until_metric("llmproxy_state_peers", 0)
    clients = await running.client_of_each()
    await act_as_one(clients, "down")
