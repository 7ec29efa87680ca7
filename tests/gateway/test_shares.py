"""One key cannot use up what all keys share."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from llmproxy.relay.fair_semaphore import FairSemaphore
from llmproxy.telemetry.records import RECENT_REQUESTS, RecentRequests, RequestRecord
from tests.gateway.test_owners import create, retrieve, vllm_store
from tests.gateway.wire import Held, abandon, connected, error_of, hanging_after_an_event, request
from tests.support.backend import answer

AUTH = {"keys": [{"name": name, "key": name} for name in ("greedy", "modest")]}
GREEDY = {"x-api-key": "greedy"}
MODEST = {"x-api-key": "modest"}


@pytest.mark.one_relay
async def test_stalled_bodies_of_one_key_leave_room_for_another(backend, proxy):
    gateway = await proxy(await backend(), auth=AUTH, limits={"max_buffered": 128_000})
    intake = gateway.relay.resources.intake
    async with AsyncExitStack() as stalled:
        for _ in range(16):
            await stalled.enter_async_context(
                connected(gateway, request(b"x" * 8001, "x-api-key: greedy")[:-1])
            )
        await gateway.until_metric("llmproxy_errors_total", 4, code="buffers_full")
        assert intake.held == 96_000
        assert await error_of(await gateway.chat("x" * 8000, headers=GREEDY)) == (503, "buffers_full")
        assert await gateway.served_by("x" * 30_000, headers=MODEST) == "a"


async def hanging_if_streamed(received):
    await (hanging_after_an_event if received.json.get("stream") else answer)(received)


@pytest.mark.one_relay
async def test_kept_streams_give_way_to_a_body_and_the_greedy_keys_go_first(backend, proxy):
    gateway = await proxy(
        await backend(script=hanging_if_streamed), auth=AUTH, limits={"max_buffered": 100_000}
    )
    spare = gateway.relay.resources.resume_buffers
    streams = [await gateway.open_chat("x" * 10_000, stream=True, headers=MODEST)]
    streams += [await gateway.open_chat("x" * 5000, stream=True, headers=GREEDY) for _ in range(30)]
    assert await gateway.served_by("x" * 60_000, headers=GREEDY) == "a"
    assert 10_000 < spare.size < 40_000
    assert "modest" in {kept.key_name for kept in spare._sizes}
    assert {stream.status for stream in streams} == {200}


async def test_the_wait_queue_is_fair_by_bytes(backend, proxy):
    a = await backend(script=(held := Held()))
    gateway = await proxy(a, pool={"max_in_flight": 1}, auth=AUTH, queue={"max_bytes": 20_500})
    running = await gateway.open_chat(stream=True, headers=GREEDY)
    waiters = []
    # The modest key has more waiters than the greedy one, so fairness by count would refuse its last.
    for size, headers in [(9000, GREEDY)] * 2 + [(500, MODEST)] * 4:
        waiters.append(asyncio.create_task(gateway.chat("x" * size, headers=headers)))
        await gateway.until_metric("llmproxy_queued_requests", len(waiters))
    waiters.append(asyncio.create_task(gateway.chat("x" * 500, headers=MODEST)))
    assert await error_of(await waiters.pop(1)) == (429, "queue_full")
    held.release()
    assert {reply.status for reply in (running, *await asyncio.gather(*waiters))} == {200}


async def test_a_flood_of_sessions_does_not_move_another_keys(backend, proxy):
    gateway = await proxy(await backend(), auth=AUTH, sessions={"max_entries": 8})
    await gateway.chat(session="mine", headers=MODEST)
    for number in range(30):
        await gateway.chat(session=str(number), headers=GREEDY)
    await gateway.chat(session="mine", headers={**MODEST, "X-Request-Id": "again"})
    assert gateway.proxy.recorder.recent.get("again").session_endpoint == "a"


async def test_a_flood_of_responses_does_not_push_out_another_keys(backend, proxy):
    gateway = await proxy(await backend(script=vllm_store()), auth=AUTH, sessions={"max_entries": 8})
    mine = await create(gateway, "modest")
    first, *_ = [await create(gateway, "greedy") for _ in range(30)]
    assert await retrieve(gateway, "modest", mine) == (200, "modest")
    assert await retrieve(gateway, "greedy", first) == (404, None)


def test_a_flood_of_requests_leaves_another_keys_decision_records():
    recent = RecentRequests()
    for number, key_name in enumerate(["modest"] + ["greedy"] * 3 * RECENT_REQUESTS):
        record = RequestRecord(str(number), "POST", "/")
        record.key_name = key_name
        recent.add(record)
        recent.keep_for_key(record)
    assert (recent.get("0").key_name, recent.get("1")) == ("modest", None)


async def test_keys_take_turns_at_the_workers():
    turns = FairSemaphore(1)
    order = []

    async def work(name):
        async with turns.take(name[0]):
            order.append(name)

    async with turns.take("x"):
        jobs = {name: asyncio.create_task(work(name)) for name in ("x1", "x2", "x3", "x4", "y1")}
        await asyncio.sleep(0)
        await abandon(jobs.pop("x2"))
    await asyncio.gather(*jobs.values())
    assert order == ["x1", "y1", "x3", "x4"]
