"""An endpoint that fails quickly looks idle. It must not draw the traffic for that."""

import asyncio
from collections import Counter

import pytest

from tests.gateway.wire import hanging, replying
from tests.support.backend import DONE, answer, vllm_metrics
from tests.support.waiting import eventually

ENGINE_DEAD = b'data: {"error": {"message": "EngineCore failed", "code": 500}}\n\n'


async def slowly(received):
    await asyncio.sleep(0.05)
    await answer(received)


async def statuses(gateway, clients, each):
    async def client(number):
        return [(await gateway.chat(f"{number} {turn}", stream=True)).status for turn in range(each)]

    return Counter(status for found in await asyncio.gather(*map(client, range(clients))) for status in found)


@pytest.mark.parametrize("status", [401, 404, 429])
@pytest.mark.parametrize("pool", [{}, {"max_in_flight": 4}], ids=["no cap", "the others full"])
async def test_one_that_turns_all_away_is_passed_over_but_not_ejected(backend, proxy, status, pool):
    gateway = await proxy(
        await backend("a", script=replying(status)), await backend("b", script=slowly), pool=pool
    )
    assert (await statuses(gateway, clients=10, each=10))[200] > 60
    assert gateway.endpoint("a").ejections == 0


async def test_waiters_use_a_busy_endpoint_again_once_it_has_had_its_rest(backend, proxy):
    a, b = await backend("a", script=replying(429)), await backend("b", script=hanging, health=503)
    gateway = await proxy(a, b, pool={"max_in_flight": 1})
    await gateway.chat()
    a.script, b.health = answer, 200
    await gateway.until_metric("llmproxy_ready_endpoints", 2)
    gateway.endpoint("a").health.busy_until += 1
    gateway.proxy.pools[0].busy_until += 1
    hung = asyncio.create_task(gateway.chat())
    done, _ = await asyncio.wait(
        [hung, other := asyncio.create_task(gateway.chat())], return_when="FIRST_COMPLETED"
    )
    assert done.pop().result().headers["X-LLMProxy-Endpoint"] == "a"
    for task in (hung, other):
        task.cancel()


async def test_an_error_event_passes_unchanged_and_counts_as_a_failure(backend, proxy):
    gateway = await proxy(await backend(script=lambda received: received.stream(ENGINE_DEAD, DONE)))
    for _ in range(3):
        assert await (await gateway.open_chat(stream=True)).read() == ENGINE_DEAD + DONE
    await gateway.until_metric("llmproxy_errors_total", 3, code="server_error")
    assert gateway.endpoint("a").ejections == 1
    assert await gateway.metric("llmproxy_time_to_first_token_seconds_count") == 0


async def test_a_session_leaves_an_endpoint_that_says_it_is_busy(backend, proxy):
    fleet = {name: await backend(name) for name in "ab"}
    gateway = await proxy(*fleet.values())
    home = await gateway.served_by(session="s")
    fleet[home].script = replying(429)
    assert home not in [await gateway.served_by(session="s") for _ in range(2)]
    assert len(fleet[home].requests) == 2


async def test_a_hung_engine_with_no_counters_is_ejected_though_clients_give_up_first(backend, proxy):
    a = await backend(script=hanging)
    gateway = await proxy(a, pool={"ejection": {"stall": 0.5}})
    waiting = [asyncio.create_task(gateway.chat()) for _ in range(3)]
    await eventually(lambda: len(a.requests) == 3)
    await asyncio.sleep(1.2)
    assert gateway.endpoint("a").ejections == 0
    for task in waiting:
        task.cancel()
    await eventually(lambda: gateway.endpoint("a").ejections)


async def test_a_stuck_request_does_not_keep_a_recovered_engine_out(backend, proxy):
    frozen = vllm_metrics(extra="vllm:generation_tokens_total 5\n")
    a, b = await backend("a", script=hanging, metrics=frozen), await backend("b", health=503)
    gateway = await proxy(a, b, pool={"ejection": {"stall": 0.3, "backoff": 0.05}})
    stuck = asyncio.create_task(gateway.chat())
    await eventually(lambda: gateway.endpoint("a").ejections)
    a.script, b.health = answer, 200
    await gateway.until_metric("llmproxy_ready_endpoints", 2)
    assert await gateway.served_by() == "a"
    await asyncio.sleep(1)
    assert (gateway.endpoint("a").state, gateway.endpoint("a").ejections) == ("ready", 1)
    stuck.cancel()
