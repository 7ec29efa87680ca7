"""Failover, holding, adapters, sleep and `doctor`, in front of real servers."""

import asyncio
import random

from tests.admin.conftest import llmproxy  # noqa: F401
from tests.gateway.wire import IN_ORDER
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually

HELD = "llmproxy_held_requests"


async def words_of(reply):
    assert reply.status == 200, await reply.text()
    return (await reply.json())["choices"][0]["message"]


async def test_requests_that_ran_on_a_killed_server_are_answered_by_another(vllm, start_vllm, proxy):
    doomed = await start_vllm("1-doomed", env={"DRY_STEP_MS": "1000"})
    gateway = await proxy(doomed, vllm, pool={"scheduler": IN_ORDER})
    prompts = [f"Request {number}" for number in range(3)]
    running = asyncio.gather(*map(gateway.chat, prompts))

    async def all_run():
        return await doomed.metric("vllm:num_requests_running") == len(prompts)

    await eventually(all_run)
    doomed.kill()
    for prompt, reply in zip(prompts, await running, strict=True):
        assert await words_of(reply) == await words_of(
            await vllm.post("/v1/chat/completions", chat_body(prompt))
        )
        assert reply.headers["X-LLMProxy-Endpoint"] == "a"
    await gateway.until_metric("llmproxy_ready_endpoints", 1)
    assert await gateway.served_by() == "a"


async def test_conversations_that_evict_each_other_are_held_and_all_are_answered(start_vllm, proxy):
    """Twelve conversations of over 1,000 tokens take turns in a cache of 8,192."""
    env = {"DRY_KV_TOKENS": "8192", "DRY_TOKEN_US": "50"}
    small = await start_vllm("small", "--max-model-len", 4096, env=env)
    gateway = await proxy(small)
    was_held = asyncio.Event()

    async def converse(number):
        text = " ".join(random.Random(number).choices(["red", "blue", "river", "stone"], k=1200))
        while not was_held.is_set():
            text += " again"
            await words_of(await gateway.chat(text, session=str(number), max_tokens=4))

    conversations = [asyncio.create_task(converse(number)) for number in range(12)]
    try:
        await eventually(lambda: gateway.metric(HELD, reason="cache"), timeout=60)
    finally:
        was_held.set()
        await asyncio.gather(*conversations)
    assert await gateway.metric(HELD) == 0


async def test_a_request_for_an_adapter_goes_to_the_server_that_has_it(vllm_pair, adapter_path, proxy):
    gateway = await proxy(*vllm_pair, pool={"scheduler": IN_ORDER})
    holder, adapter = vllm_pair[1], {"lora_name": "on-one"}

    async def is_listed():
        return (await gateway.http.get("/v1/models/on-one")).status == 200

    async def is_gone():
        return not await is_listed()

    await holder.post("/v1/load_lora_adapter", {**adapter, "lora_path": adapter_path})
    try:
        await eventually(is_listed)
        assert {await gateway.served_by(str(number), model="on-one") for number in range(4)} == {"b"}
        assert await words_of(await gateway.chat(model="on-one")) != await words_of(await gateway.chat())
        assert await gateway.metric("llmproxy_retries_total") == 0
    finally:
        await holder.post("/v1/unload_lora_adapter", adapter)
    await eventually(is_gone)
    assert (await gateway.chat(model="on-one")).status == 404


async def test_an_idle_server_is_put_to_sleep_and_a_request_wakes_it(vllm, proxy):
    async def is_asleep():
        return (await (await vllm.get("/is_sleeping")).json())["is_sleeping"]

    plugin = {"type": "scale-from-zero", "activator": "vllm-sleep", "idle": "100ms"}
    gateway = await proxy(pools={"default": pool_of(vllm, pre_schedule=plugin)}, models={"m": {}})
    try:
        for _ in range(2):
            await eventually(is_asleep)
            reply = await (await gateway.chat("[[n=5]]")).json()
            assert reply["choices"][0]["finish_reason"] == "stop"
        await eventually(is_asleep)
        assert "warning" not in gateway.log.lower()
    finally:
        await gateway.reload(pools={"default": pool_of(vllm)})
        await vllm.post("/wake_up")


async def test_a_server_that_someone_else_put_to_sleep_gets_no_request(vllm_pair, proxy):
    gateway = await proxy(*vllm_pair, pool={"scheduler": IN_ORDER})
    await vllm_pair[0].post("/sleep")
    try:
        await gateway.until_metric("llmproxy_ready_endpoints", 1)
        assert await gateway.served_by() == "b"
    finally:
        await vllm_pair[0].post("/wake_up")
    await gateway.until_metric("llmproxy_ready_endpoints", 2)
    assert await gateway.served_by() == "a"


async def test_doctor_finds_no_fault_in_a_sound_server(vllm_with_ids, llmproxy):  # noqa: F811
    code, report = await llmproxy("doctor", "--backend", vllm_with_ids.url)
    assert "It is up, and serves 'm'" in report
    assert (code, report.splitlines()[-1]) == (0, "0 faults, 0 warnings."), report
