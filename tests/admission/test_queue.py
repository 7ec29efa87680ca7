"""The wait queue, through the proxy."""

import asyncio
from unittest.mock import Mock

import pytest

from llmproxy.admission import gate
from tests.gateway.wire import NO_POLLS, Held, abandon, error_of
from tests.support.proxy import pool_of

AUTH = {"keys": [{"name": name, "key": name} for name in "xy"]}
MODELS = {"critical": {"criticality": "critical", "targets": [{"name": "m"}]}}


class Crowd:
    """Clients of a proxy whose one place is taken until `release`."""

    def __init__(self, gateway, server):
        self.gateway, self.server, self.release = gateway, server, server.script.release

    def send(self, text, key="x", **fields):
        return asyncio.create_task(self.gateway.chat(text, headers={"x-api-key": key}, **fields))

    async def join(self, text, key="x", **fields):
        before = await self.gateway.metric("llmproxy_demand_requests")
        task = self.send(text, key, **fields)
        await self.gateway.until_metric("llmproxy_demand_requests", before + 1)
        return task

    @property
    def served(self):
        return [seen.json["messages"][0]["content"] for seen in self.server.requests[1:]]


@pytest.fixture
async def crowd(backend, proxy):
    running = []

    async def start(**queue):
        a = await backend(script=Held())
        gateway = await proxy(a, pool={"max_in_flight": 1}, auth=AUTH, models=MODELS, queue=queue)
        running.append(await gateway.open_chat(stream=True, headers={"x-api-key": "x"}))
        return Crowd(gateway, a)

    return start


async def test_waiters_leave_by_criticality_and_then_by_turns_among_keys(crowd):
    crowd = await crowd()
    tasks = [await crowd.join(text, text[0]) for text in ("x1", "x2", "x3", "y1", "y2")]
    tasks.append(await crowd.join("urgent", model="critical"))
    assert await crowd.gateway.metric("llmproxy_queued_requests") == 6
    crowd.release()
    await asyncio.gather(*tasks)
    assert crowd.served == ["urgent", "x1", "y1", "x2", "y2", "x3"]


async def test_a_waiter_whose_client_left_is_never_sent(crowd):
    crowd = await crowd()
    gone, staying = await crowd.join("gone"), await crowd.join("staying")
    await abandon(gone)
    await crowd.gateway.until_metric("llmproxy_queued_requests", 1)
    crowd.release()
    await staying
    assert crowd.served == ["staying"]


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_bytes": 1500}])
async def test_a_full_queue_refuses(crowd, limit):
    crowd = await crowd(**limit)
    waiting = await crowd.join("x" * 1000)
    reply = await crowd.send("x" * 1000)
    assert (await error_of(reply), reply.headers["Retry-After"]) == ((429, "queue_full"), "1")
    crowd.release()
    assert (await waiting).status == 200


async def test_a_wait_is_limited_in_time(crowd):
    crowd = await crowd(timeout="50ms")
    reply = await crowd.send("late")
    assert (await error_of(reply), reply.headers["Retry-After"]) == ((429, "queue_timeout"), "1")


@pytest.mark.parametrize("claim", [{"model": "critical"}, {"key": "y"}])
async def test_a_full_queue_makes_room_for_a_better_claim(crowd, claim):
    crowd = await crowd(max_requests=2)
    oldest, newest = await crowd.join("oldest"), await crowd.join("newest")
    better = crowd.send("better", **claim)
    assert await error_of(await newest) == (429, "queue_full")
    crowd.release()
    assert [(await task).status for task in (oldest, better)] == [200, 200]


async def test_a_waiter_is_scheduled_when_it_leaves_so_a_new_endpoint_takes_it(crowd, backend):
    crowd = await crowd()
    waiting = await crowd.join("waiting")
    pool = pool_of(crowd.server, await backend("b"), max_in_flight=1)
    await crowd.gateway.reload(pools={"default": pool}, auth=AUTH)
    assert (await waiting).headers["X-LLMProxy-Endpoint"] == "b"


async def test_waiters_are_told_when_their_pool_is_removed(crowd, backend):
    crowd = await crowd()
    waiting = await crowd.join("waiting")
    await crowd.gateway.reload(pools={"other": pool_of(await backend("b"))})
    assert await error_of(await waiting) == (503, "no_endpoint")


async def test_waiters_for_a_full_model_do_not_hold_up_another(backend, proxy):
    a, b = await backend("a", script=Held()), await backend("b", script=Held(), models=["n"])
    gateway = await proxy(a, b, pool={"max_in_flight": 1})
    running = [await gateway.open_chat(stream=True, model=model) for model in "mn"]
    crowd = Crowd(gateway, b)
    stuck, behind = await crowd.join("stuck"), await crowd.join("behind", model="n")
    crowd.release()
    assert ((await behind).status, stuck.done(), running[0].closed) == (200, False, False)
    await abandon(stuck)


async def test_a_free_place_is_not_offered_to_every_made_up_model_name(backend, proxy, monkeypatch):
    a = await backend(script=Held(), models=404)
    crowd = Crowd(await proxy(a, pool={"max_in_flight": 1, "monitor": NO_POLLS}), a)
    tasks = [await crowd.join("Hi", model=f"name-{number}") for number in range(20)]
    monkeypatch.setattr(gate, "with_room", offers := Mock(wraps=gate.with_room))
    crowd.release()
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}
    assert offers.call_count <= 3 * len(tasks)
