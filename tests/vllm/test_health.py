"""Engines that are dead, paused, frozen or shutting down, and requests that kill them."""

import asyncio
import os
import signal

import aiohttp
import pytest

from tests.gateway.wire import IN_ORDER, NO_POLLS
from tests.support.waiting import eventually

SHORT = "[[n=3]]"


@pytest.fixture
def has_engine_check(vllm_version):
    return vllm_version > (0, 32)


async def _admits_its_death(server):
    """Until then it passes probes, and looks just like an engine that the next request kills."""
    try:
        async with aiohttp.request("GET", f"{server.url}/health") as reply:
            return reply.status != 200
    except aiohttp.ClientError:
        return True


async def test_dead_engines_do_not_hide_a_sound_one(start_vllm, vllm, proxy):
    dying = await asyncio.gather(start_vllm("1"), start_vllm("2"))
    gateway = await proxy(*dying, vllm, pool={"scheduler": IN_ORDER, "monitor": NO_POLLS})
    first, second = (server.engine for server in dying)
    second.kill()
    await eventually(lambda: _admits_its_death(dying[1]))
    # Each of these is on the first engine when it dies, and the second is dead by then without our knowing.
    waiting = asyncio.gather(*(gateway.served_by("[[n=400]]") for _ in range(30)))
    await eventually(lambda: gateway.endpoint("1").in_flight == 30)
    first.kill()
    assert await waiting == ["a"] * 30


@pytest.mark.parametrize("stream", [False, True])
async def test_a_poisonous_request_kills_two_engines_at_most(start_vllm, vllm, proxy, stream):
    victims = await asyncio.gather(start_vllm("1"), start_vllm("2"))
    gateway = await proxy(*victims, vllm, pool={"scheduler": IN_ORDER})
    prompt = "<|im_start|>user\n[[die]] [[n=40]]<|im_end|>\n<|im_start|>assistant\n"
    body = {"model": "m", "prompt": prompt, "max_tokens": 100, "stream": stream}
    reply = await gateway.http.post("/v1/completions", json=body)
    assert await anext(line async for line in reply.content if b'"error"' in line)
    await eventually(lambda: not any(server.alive for server in victims), timeout=60)
    assert await gateway.served_by(SHORT) == "a"


@pytest.mark.parametrize("mode", ["abort", "keep"])
async def test_a_paused_engine_loses_its_traffic_until_it_resumes(vllm_pair, proxy, mode, has_engine_check):
    a, b = vllm_pair
    ejection = {"backoff": "50ms", "max_backoff": "50ms"} | ({} if has_engine_check else {"stall": "1s"})
    gateway = await proxy(a, b, pool={"scheduler": IN_ORDER, "ejection": ejection})
    assert (await a.post(f"/pause?mode={mode}")).status == 200
    try:
        replies = (gateway.served_by(SHORT, stream=stream) for stream in (False, True))
        assert await asyncio.wait_for(asyncio.gather(*replies), 30) == ["b", "b"]
        if has_engine_check:
            await eventually(lambda: "its engine is paused" in gateway.log)
            assert {await gateway.served_by(SHORT) for _ in range(20)} == {"b"}
            assert (gateway.endpoint("a").state, gateway.endpoint("a").ejections) == ("ejected", 1)
    finally:
        await a.post("/resume")
    await eventually(lambda: gateway.endpoint("a").state == "ready")
    assert await gateway.served_by(SHORT) == "a"


async def test_requests_leave_a_frozen_engine(vllm_pair, proxy, has_engine_check):
    a, b = vllm_pair
    # The stall's own limit is far off for a prompt this long, unless the release has nothing else.
    text = SHORT + " word" * (3000 if has_engine_check else 0)
    monitor = {"metrics": "100ms", "health": "100ms", "timeout": "2s"}
    gateway = await proxy(a, b, pool={"scheduler": IN_ORDER, "ejection": {"stall": "2s"}, "monitor": monitor})
    engine = a.engine
    engine.suspend()
    try:
        assert await asyncio.gather(gateway.served_by(text), gateway.served_by(text, stream=True)) == [
            "b",
            "b",
        ]
    finally:
        engine.resume()
    assert ("its engine does not answer" if has_engine_check else "no progress") in gateway.log
    await eventually(lambda: gateway.endpoint("a").state == "ready")


async def test_a_draining_engine_loses_its_traffic_and_finishes_its_work(
    start_vllm, vllm, proxy, has_engine_check
):
    draining = await start_vllm("1", "--shutdown-timeout", "60", env={"DRY_STEP_MS": "20"})
    gateway = await proxy(draining, vllm, pool={"scheduler": IN_ORDER})
    running = asyncio.create_task(gateway.served_by("[[n=150]]"))
    await eventually(lambda: gateway.endpoint("1").metrics and gateway.endpoint("1").metrics.running)
    os.kill(draining.pid, signal.SIGTERM)
    await eventually(lambda: "hutdown" in draining.log.rpartition("startup complete")[2])
    for _ in range(10):
        await gateway.served_by(SHORT)
    await eventually(lambda: gateway.endpoint("1").ejections)
    assert ("its engine is shutting down" in gateway.log) == has_engine_check
    assert await running == "1"
