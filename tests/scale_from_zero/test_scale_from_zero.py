import asyncio

import pytest

from llmproxy.app.plan import load_plan
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource
from llmproxy.scheduling.request import Request
from tests.scale_from_zero.scaled import Slow, ask, machine, polls_pass, refusal, until_phase
from tests.support.backend import answer, vllm_metrics
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually

SLOW_POLLS = {"monitor": {"health": "1h", "metrics": "1h", "models": "1h"}}


async def test_many_requests_wake_a_pool_once_and_keep_within_its_cap(backend, proxy):
    slow = Slow()
    a = await machine(backend, script=slow)
    a.go["up"].clear()
    client = await proxy(**a.config({"max_in_flight": 2}))
    asked = [ask(client) for _ in range(20)]
    await client.until_metric("llmproxy_demand_requests", 20)
    await client.until_metric("llmproxy_pool_phase", 1, phase="waking")
    a.go["up"].set()
    await eventually(lambda: len(a.server.requests) == 2)
    await client.until_metric("llmproxy_queued_requests", 18)
    slow.finish.set()
    assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert a.moves == ["a up"]
    await client.until_metric("llmproxy_activations_total", 1, action="up", result="ok")


async def test_a_sleeping_pool_is_listed_ready_and_quiet_and_a_dry_run_leaves_it_so(backend, proxy):
    a = await machine(backend, running=True, health=503)
    client = await proxy(**a.config())
    await until_phase(client, "asleep")
    pool = client.proxy.runners["default"].pool
    plugin = client.proxy.plan.pools["default"].pre_schedule.value
    assert not await plugin.candidates(Request(pool, "m", dry_run=True))
    assert [model["id"] for model in (await (await client.http.get("/v1/models")).json())["data"]] == ["m"]
    assert (await client.http.get("/health")).status == 200
    await polls_pass(a.server)
    assert (a.moves, client.endpoint("a").state) == ([], "asleep")
    assert "warning" not in client.log.lower()


async def test_probes_are_fast_only_while_requests_wait(backend, proxy):
    a = await machine(backend, running=True, health=503)
    client = await proxy(**a.config(SLOW_POLLS))
    await until_phase(client, "asleep")
    asked = ask(client)
    await polls_pass(a.server, 4)
    a.server.health = 200
    assert (await asked).status == 200
    await eventually(lambda: not client.proxy.runners["default"].monitor.options.fast)
    before = len(a.server.polls)
    await asyncio.sleep(0.4)
    assert len(a.server.polls) <= before + 4  # the probe that was already due


async def test_a_declared_model_with_no_back_ends_holds_requests_and_shows_demand(backend, proxy, tmp_path):
    a, listing = await backend(), tmp_path / "backends.txt"
    listing.write_text("[]")
    pool = {"discovery": [{"type": "file", "path": str(listing)}], "pre_schedule": "scale-from-zero"}
    client = await proxy(pools={"default": pool}, models={"m": {}})
    patient, impatient = ask(client, text="patient"), ask(client, text="impatient")
    await client.until_metric("llmproxy_demand_requests", 2, pool="default")
    impatient.cancel()
    await client.until_metric("llmproxy_demand_requests", 1, pool="default")
    assert (await client.chat(model="undeclared")).status == 404
    listing.write_text(a.url)
    assert (await patient).status == 200
    assert [sent.json["messages"][0]["content"] for sent in a.requests] == ["patient"]
    await client.until_metric("llmproxy_demand_requests", 0, pool="default")


async def test_past_the_wait_a_request_is_told_why_and_a_later_one_tries_again(backend, proxy):
    a = await machine(backend)
    a.obeys = False
    client = await proxy(**a.config(wait="200ms"))
    error = await refusal(await client.chat())
    assert error["code"] == "wake_timeout" and "no endpoint became ready" in error["message"]
    await until_phase(client, "unready")
    a.obeys = True

    async def served():
        return (await client.chat()).status == 200

    await eventually(served)
    assert a.moves[:2] == ["a up", "a up"]


async def test_a_failed_activation_is_reported_and_tried_again_with_back_off(backend, proxy):
    a = await machine(backend)
    a.status["up"] = 500
    client = await proxy(**a.config())
    error = await refusal(await client.chat())
    assert error["code"] == "activation_failed" and "status 500" in error["message"]

    async def tried_again():
        reply = await client.chat()
        await refusal(reply)
        return len(a.moves) > 1 and reply

    assert (await eventually(tried_again)).headers["Retry-After"] == "2"
    a.status["up"] = 200
    await asyncio.sleep(2)  # as Retry-After asks
    assert await client.served_by() == "a"
    assert a.moves == ["a up"] * 3
    await client.until_metric("llmproxy_activations_total", 2, action="up", result="failed")


async def test_a_full_queue_still_wakes_the_pool(backend, proxy):
    a = await machine(backend)
    client = await proxy(**a.config(), queue={"max_requests": 0})
    await until_phase(client, "asleep")
    assert (await client.chat()).status == 429
    await until_phase(client, "awake")


async def test_an_idle_pool_stops_but_never_under_a_request(backend, proxy):
    slow = Slow()
    a = await machine(backend, script=slow)
    client = await proxy(**a.config(idle="50ms"))
    asked = ask(client)
    await eventually(lambda: a.server.requests)
    await polls_pass(a.server, 25)
    assert a.moves == ["a up"]
    slow.finish.set()
    assert (await asked).status == 200
    await until_phase(client, "asleep")
    assert a.moves == ["a up", "a down"]
    assert "warning" not in client.log.lower()


async def test_load_that_others_sent_keeps_a_pool_awake(backend, proxy):
    a = await machine(backend, running=True, metrics=vllm_metrics(running=1))
    client = await proxy(**a.config(idle="50ms"))
    await polls_pass(a.server, 25)
    assert a.moves == []
    a.server.metrics = vllm_metrics()
    await until_phase(client, "asleep")


async def test_a_request_that_arrives_during_the_scale_down_is_served_after_it(backend, proxy):
    a = await machine(backend, running=True)
    a.go["down"].clear()
    client = await proxy(**a.config(idle="50ms"))
    await eventually(lambda: a.moves)
    asked = ask(client)
    await client.until_metric("llmproxy_queued_requests", 1)
    assert (a.moves, a.server.requests) == (["a down"], [])
    a.go["down"].set()
    assert (await asked).status == 200
    assert a.moves[:2] == ["a down", "a up"]


async def test_requests_around_every_scale_down_all_succeed(backend, proxy):
    a = await machine(backend)
    client = await proxy(**a.config(idle="1ms"))
    for step in range(12):
        assert await client.served_by() == "a"
        await asyncio.sleep(step * 0.025)
    await until_phase(client, "asleep")
    assert a.moves == ["a up", "a down"] * (len(a.moves) // 2)


async def test_after_a_failed_down_the_pool_serves_and_is_stopped_later(backend, proxy):
    a = await machine(backend, running=True)
    a.status["down"] = 500
    client = await proxy(**a.config(idle="50ms"))
    await eventually(lambda: "could not be scaled down" in client.log)
    assert await client.served_by() == "a"
    a.status["down"] = 200
    await until_phase(client, "asleep")
    assert set(a.moves) == {"a down"} and not a.running


async def test_an_endpoint_that_still_answers_after_down_gets_nothing_until_up(backend, proxy, monkeypatch):
    monkeypatch.setattr("llmproxy.scale_from_zero.controller._EXIT_TIMEOUT", 0.1)
    a = await machine(backend, running=True)
    a.obeys = False
    a.go["up"].clear()
    client = await proxy(**a.config(idle="50ms"))
    await until_phase(client, "asleep")
    asked = ask(client)
    await eventually(lambda: "a up" in a.moves)
    await polls_pass(a.server)
    assert not a.server.requests
    a.go["up"].set()
    assert (await asked).status == 200


async def test_a_retry_whose_endpoint_just_stopped_waits_for_it_to_be_started(backend, proxy):
    a = await machine(backend, running=True)
    client = await proxy(**a.config(SLOW_POLLS))
    await until_phase(client, "awake")
    await a.switch(False)
    assert await client.served_by() == "a"
    assert a.moves == ["a up"]


async def test_requests_on_and_behind_a_crashing_pool_are_served(backend, proxy):
    a = await machine(backend, running=True, script=Slow())
    client = await proxy(**a.config({"max_in_flight": 1}))
    asked = [ask(client) for _ in range(3)]
    await client.until_metric("llmproxy_queued_requests", 2)
    await eventually(lambda: a.server.requests)
    a.server.script = answer
    await a.switch(False)
    assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert a.moves == ["a up"]


async def test_a_crashed_pool_is_cleaned_up_even_if_down_fails(backend, proxy):
    a = await machine(backend, running=True)
    a.status["down"] = 500
    client = await proxy(**a.config())
    await a.switch(False)
    await until_phase(client, "unready")
    await client.reload(**a.config(idle="50ms"))
    await until_phase(client, "asleep")
    assert a.moves == ["a down"]


async def test_a_pool_that_someone_else_starts_is_adopted(backend, proxy):
    a = await machine(backend)
    client = await proxy(**a.config())
    await until_phase(client, "asleep")
    await a.switch(True)
    await until_phase(client, "awake")
    assert await client.served_by() == "a"
    assert a.moves == []


@pytest.mark.parametrize("how", ["stops", "sleeps"])
async def test_with_no_activator_a_static_endpoint_is_never_a_last_resort(backend, proxy, how):
    a = await backend()
    client = await proxy(a, pool={"pre_schedule": "scale-from-zero"})
    await until_phase(client, "awake")
    if how == "stops":
        a.health = 503
    else:
        a.metrics = vllm_metrics(extra='vllm:engine_sleep_state{sleep_state="awake"} 0\n')
    await until_phase(client, "asleep")
    asked = ask(client)
    await client.until_metric("llmproxy_demand_requests", 1)
    await polls_pass(a)
    assert not a.requests
    a.health, a.metrics = 200, vllm_metrics()
    assert (await asked).status == 200


async def test_models_that_a_pool_listed_wake_it_after_its_endpoints_left_one_by_one(backend, proxy):
    a, b = await machine(backend, running=True), await backend("b", models=["other"])
    a.go["down"].clear()
    plugin = a.pool(idle="50ms")["pre_schedule"]
    client = await proxy(a.server, b, pool={"pre_schedule": plugin})
    await until_phase(client, "stopping")
    await client.reload(pools={"default": pool_of(b, pre_schedule=plugin)})
    b.health = 503
    a.go["down"].set()
    await until_phase(client, "asleep")
    listed = (await (await client.http.get("/v1/models")).json())["data"]
    assert {model["id"] for model in listed} == {"m", "other"}
    asked = ask(client, model="other")
    await eventually(lambda: "a up" in a.moves)
    b.health = 200
    assert (await asked).status == 200


async def test_a_model_that_no_awake_endpoint_lists_fails_soon_and_starts_nothing_more(backend, proxy):
    a = await machine(backend, models=["another"])
    client = await proxy(**a.config(wait="1h"))
    for _ in range(3):
        assert "lists that model" in (await refusal(await client.chat()))["message"]
    assert a.moves == ["a up"]


async def test_a_model_that_is_listed_just_after_the_start_is_waited_for(backend, proxy):
    a = await machine(backend, models=["base"])
    client = await proxy(**a.config(SLOW_POLLS))
    asked = ask(client)
    await until_phase(client, "awake")
    a.server.models = ["base", "m"]
    assert (await asked).status == 200


async def test_a_reload_in_any_phase_keeps_the_phase_and_the_waiters(backend, proxy):
    a = await machine(backend)
    a.go["up"].clear()
    client = await proxy(**a.config())
    await until_phase(client, "asleep")
    await client.reload(**a.config(wait="6m"))
    asked = ask(client)
    await eventually(lambda: a.moves)
    await client.reload(**a.config(wait="7m"))
    a.go["up"].set()
    assert (await asked).status == 200
    await client.reload(**a.config(wait="8m"))
    assert await client.served_by() == "a"
    assert a.moves == ["a up"]
    await client.reload(**a.config(idle="50ms"))
    await until_phase(client, "asleep")


@pytest.mark.parametrize("pool", ["default", "renamed"])
async def test_a_reload_that_removes_the_plugin_or_the_pool_answers_its_waiters(backend, proxy, pool):
    a = await machine(backend)
    a.obeys = False
    client = await proxy(**a.config())
    asked = ask(client)
    await eventually(lambda: a.moves)
    await client.reload(pools={pool: pool_of(a.server)}, models={"m": {}})
    assert (await refusal(await asked))["code"] == "no_endpoint"
    await a.switch(True)
    await client.until_metric("llmproxy_ready_endpoints", 1)
    assert await client.served_by() == "a"
    assert client.proxy.runners[pool].pool.phase == ""


async def test_an_endpoint_that_is_down_is_warned_of_only_while_its_pool_does_not_scale(backend, proxy):
    a = await machine(backend, running=True, health=503)
    client = await proxy(**a.config())
    await until_phase(client, "asleep")
    await polls_pass(a.server)
    assert "not ready yet" not in client.log
    await client.reload(pools={"default": pool_of(a.server)})
    await eventually(lambda: "not ready yet" in client.log)
    assert await client.metric("llmproxy_pool_phase") == 0


async def test_a_reload_that_adds_the_plugin_adopts_the_running_pool(backend, proxy):
    a = await machine(backend, running=True)
    client = await proxy(a.server)
    await client.reload(**a.config(idle="50ms"))
    await until_phase(client, "asleep")
    assert a.moves == ["a down"]


async def test_a_pool_that_no_model_names_is_warned_of(backend, proxy):
    a = await machine(backend)
    pools = {"named": a.pool(), "plain": pool_of(a.server), "unnamed": a.pool()}
    client = await proxy(pools=pools, models={"m": {"pool": "named"}})
    await eventually(lambda: "names the pool unnamed" in client.log)
    assert client.log.count("no request can wake it") == 1


async def test_a_draining_proxy_serves_its_waiters_and_stops_nothing(backend, proxy):
    a = await machine(backend)
    a.go["up"].clear()
    client = await proxy(**a.config(idle="50ms"))
    asked = ask(client)
    await eventually(lambda: a.moves)
    drained = asyncio.create_task(client.proxy.drain(grace=False))
    a.go["up"].set()
    assert (await asked).status == 200
    await drained
    await polls_pass(a.server, 25)
    assert a.moves == ["a up"]


@pytest.mark.parametrize(
    ("plugin", "complaint"),
    [
        ({"group": "gpu"}, "needs an `activator`"),
        ({"group": "gpo", "activator": "vllm-sleep"}, "pre_schedule.group: there is no group 'gpo'; did you"),
        ({"activator": "comand"}, "did you mean 'command'"),
        ({"activator": {"type": "command", "up": "./a b", "down": ["c"]}}, "activator.up: must be a program"),
        ({"activator": {"type": "webhook", "up": "x/s3cret", "down": "http://x"}}, "up: must be a URL"),
        ({"activator": {"type": "kubernetes", "name": "../x"}}, "is not a name"),
    ],
)
def test_a_wrong_config_is_explained(tmp_path, plugin, complaint):
    pool = {
        "discovery": [{"type": "static", "endpoints": ["http://127.0.0.1:1"]}],
        "pre_schedule": {"type": "scale-from-zero", **plugin},
    }
    with pytest.raises(ConfigError) as caught:
        load_plan(ConfigSource(write_config(tmp_path / "c.yaml", pools={"p": pool}, groups={"gpu": {}})))
    assert complaint in str(caught.value) and "s3cret" not in str(caught.value)
