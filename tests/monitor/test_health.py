"""Who is ejected, who is not, and how an endpoint comes back."""

import asyncio
from itertools import count

import pytest

from llmproxy.config.schema import Ejection
from llmproxy.fleet.health import Health, State
from tests.gateway.wire import (
    IN_ORDER,
    STAYS_EJECTED,
    Held,
    abandon,
    arrived,
    error_of,
    hanging,
    replying,
    resetting,
    until_state,
)
from tests.support.backend import answer, vllm_metrics
from tests.support.waiting import eventually


async def test_probes_admit_eject_and_readmit(backend, proxy):
    a, b = await backend("a", health=503), await backend("b")
    gateway = await proxy(a, b, pool={"scheduler": IN_ORDER, "ejection": {"backoff": 0.05, "slow_start": 0}})
    assert await gateway.served_by() == "b"
    for status, state, served in [(200, "ready", "a"), (500, "ejected", "b"), (200, "ready", "a")]:
        a.health = status
        await until_state(gateway, "a", state)
        assert await gateway.served_by() == served


async def test_the_proxy_is_healthy_while_its_back_ends_are_not(backend, proxy):
    gateway = await proxy(await backend(health=503))
    assert (await gateway.http.get("/health")).status == 200
    reply = await gateway.chat()
    assert (await error_of(reply), "Retry-After" in reply.headers) == ((503, "no_endpoint"), True)


@pytest.mark.parametrize("status", [400, 404, 429, 503])
async def test_client_errors_and_busy_replies_eject_nobody(backend, proxy, status):
    a = await backend(script=replying(status))
    gateway = await proxy(a)
    assert {(await gateway.chat()).status for _ in range(50)} == {status}
    a.script = answer
    assert (await gateway.served_by(), await gateway.metric("llmproxy_ejections_total")) == ("a", 0)


@pytest.mark.parametrize("script", [resetting, replying(500), replying(502), hanging])
async def test_failures_in_a_row_eject_although_probes_pass(backend, proxy, script):
    a, b = await backend("a", script=script), await backend("b")
    pool = {"scheduler": IN_ORDER, "ejection": STAYS_EJECTED}
    gateway = await proxy(a, b, pool=pool, timeouts={"first_token": 0.3})
    for _ in range(3):
        await gateway.chat(stream=True, session="s")
    assert {await gateway.served_by(session="s") for _ in range(5)} == {"b"}
    assert len(a.requests) == 3


async def test_a_returning_endpoint_gets_one_trial_request_and_then_a_small_share(backend, proxy):
    a, b = await backend("a", script=Held()), await backend("b")
    gateway = await proxy(
        a, b, pool={"scheduler": IN_ORDER, "ejection": {"backoff": 0.05, "slow_start": "1h"}}
    )
    for status, state in [(500, "ejected"), (200, "ready")]:
        a.health = status
        await until_state(gateway, "a", state)
    trial = asyncio.create_task(gateway.served_by())
    await arrived(1, a)
    assert {await gateway.served_by() for _ in range(10)} == {"b"}
    a.script.release()
    assert await trial == "a"
    assert [await gateway.served_by() for _ in range(60)].count("a") < 25


def test_each_failed_trial_doubles_the_back_off_up_to_its_limit():
    health, now = Health(Ejection(backoff=1, max_backoff=4)), 0
    health.probe_passed(now)
    health.eject("down", now)
    for wait in (1, 2, 4, 4):
        health.probe_passed(now + wait - 0.1)
        assert health.state is State.EJECTED
        health.probe_passed(now := now + wait)
        assert (health.state, health.on_trial) == (State.READY, True)
        health.failed("again", now)


async def test_when_all_are_ejected_they_are_still_tried(backend, proxy):
    fleet = [await backend(name) for name in "ab"]
    gateway = await proxy(*fleet, pool={"ejection": STAYS_EJECTED})
    for one in fleet:
        one.health = 500
    await gateway.until_metric("llmproxy_ready_endpoints", 0)
    assert await gateway.served_by()


def engine(tokens_step=0, kv_step=0.0):
    scrapes = count()

    def page(received):
        n = next(scrapes)
        work = f"vllm:generation_tokens_total {100 + n * tokens_step}\n"
        return received.reply(vllm_metrics(50, 1, min(n * kv_step, 1), work))

    return page


async def test_a_frozen_engine_is_ejected_but_not_a_long_queue_or_prefill(backend, proxy):
    pages = {"frozen": engine(), "queue": engine(tokens_step=5), "prefill": engine(kv_step=0.001)}
    fleet = [await backend(name, script=hanging, models=[name], metrics=page) for name, page in pages.items()]
    fleet.append(await backend("long", script=hanging, models=["long"], metrics=engine()))
    gateway = await proxy(*fleet, pool={"ejection": {"stall": 0.5, **STAYS_EJECTED}})
    asked = {"long": "word " * 50_000, "queue": "Hi", "prefill": "Hi", "frozen": "Hi"}
    tasks = [asyncio.create_task(gateway.chat(text, model=model)) for model, text in asked.items()]
    await until_state(gateway, "frozen", "ejected")
    polls = len(fleet[0].polls)
    await eventually(lambda: len(fleet[0].polls) > polls + 10)
    assert await gateway.metric("llmproxy_ejections_total") == 1
    for task in tasks:
        await abandon(task)


async def test_one_callers_500s_do_not_eject_an_engine_that_works_for_others(backend, proxy):
    a = await backend(script=lambda r: (Held() if r.json.get("stream") else replying(500))(r))
    gateway, streams = await proxy(a), []
    for _ in range(5):
        assert (await gateway.chat()).status == 500
        streams.append(await gateway.open_chat(stream=True))
    assert await gateway.metric("llmproxy_ejections_total") == 0


async def test_an_engine_that_had_stalled_is_given_time_for_its_trial(backend, proxy):
    a = await backend(script=hanging, metrics=engine())
    gateway = await proxy(a, pool={"ejection": {"stall": 0.1, "backoff": 0.5}})
    frozen = asyncio.create_task(gateway.chat())
    await until_state(gateway, "a", "ejected")
    polls = len(a.polls)
    await eventually(lambda: len(a.polls) > polls + 6)
    await abandon(frozen)
    await until_state(gateway, "a", "ready")
    ejections = await gateway.metric("llmproxy_ejections_total")

    async def after_a_moment(received):
        await asyncio.sleep(0.15)
        await answer(received)

    a.script = after_a_moment
    await gateway.served_by()
    assert await gateway.metric("llmproxy_ejections_total") == ejections
