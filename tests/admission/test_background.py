"""Background work takes only what others leave."""

import asyncio
import statistics

import pytest

from tests.admission.crowds import every_second, finished, in_virtual_time, keep_open, of, text
from tests.gateway.wire import Held
from tests.support.fleet import gauges, make_pool, survivors
from tests.support.virtual_fleet import Server, VirtualFleet


def fleet_of(servers, **options):
    return VirtualFleet([Server() for _ in range(servers)], **options)


def start_job(fleet):
    keep_open(fleet, 200, "job", tokens=2000, criticality="background")


def whole_reply(turns):
    return statistics.mean(turn.ended_at - turn.record.started for turn in turns if turn.ended_at)


def endpoints_of(turns):
    return {turn.record.endpoint.name for turn in turns if turn.record.endpoint}


@pytest.mark.parametrize("servers", [1, 3])
@in_virtual_time
async def test_chat_beside_a_job_is_nearly_as_fast_as_alone_and_the_job_goes_on(servers):
    fleet = fleet_of(servers)
    every_second(fleet, "chat", 200)
    alone = whole_reply(await fleet.run_for(20))
    start_job(fleet)
    await fleet.run_for(5)
    turns = await fleet.run_for(40)
    assert whole_reply(of("chat", turns)) < 1.6 * alone
    assert finished(of("job", turns)) > 10


@in_virtual_time
async def test_chat_gets_as_few_servers_as_will_do_and_gives_them_back():
    fleet = fleet_of(4)
    start_job(fleet)

    async def chat(per_second):
        while True:
            fleet.start(fleet.ask([text(500)], client="chat"))
            await asyncio.sleep(1 / per_second)

    async def servers_beside(per_second):
        chatting = asyncio.create_task(chat(per_second) if per_second else asyncio.sleep(0))
        await fleet.run_for(25 if per_second else 45)
        turns = await fleet.run_for(10)
        chatting.cancel()
        return endpoints_of(of("job", turns))

    assert await servers_beside(1) == set("BCD")
    assert await servers_beside(8) in (set("CD"), set("D"))
    assert await servers_beside(0) == set("ABCD")


@in_virtual_time
async def test_a_little_background_work_moves_no_conversation():
    fleet = fleet_of(4)
    sessions = [f"session {number}" for number in range(4)]

    async def homes():
        turns = await asyncio.gather(*(fleet.ask([text(200)], session=each) for each in sessions))
        return [turn.record.endpoint.name for turn in turns]

    before = await homes()
    keep_open(fleet, 1, "job", criticality="background")
    await fleet.run_for(2)
    assert len(set(before)) == 4 and await homes() == before


@in_virtual_time
async def test_a_job_alone_has_the_whole_fleet():
    async def throughput(**options):
        fleet = fleet_of(2, **options)
        start_job(fleet)
        done = finished(await fleet.run_for(60))
        fleet.stop()
        return done

    assert await throughput() > 0.95 * await throughput(holds=False)


@pytest.mark.parametrize("options", [{"hold": {"max_wait": 1}}, {"max_in_flight": 2, "holds": False}])
@in_virtual_time
async def test_background_work_has_no_deadline(options):
    fleet = fleet_of(1, queue={"timeout": 1}, **options)
    start_job(fleet)
    await fleet.run_for(5)
    assert fleet.replicas[0].queue.waiting[fleet.pool] > 150


def test_background_work_is_never_shed():
    assert survivors("gateway", make_pool(gauges(queue=100, kv=1.0)), criticality="background") == "A"


@pytest.mark.parametrize(
    ("key", "fields"),
    [({}, {"service_tier": "flex"}), ({"max_criticality": "background"}, {})],
    ids=["flex", "max_criticality"],
)
async def test_background_work_waits_behind_others_and_is_no_demand(backend, proxy, key, fields):
    server = await backend(script=Held())
    keys = [{"name": "job", "key": "job", **key}, {"name": "chat", "key": "chat"}]
    gateway = await proxy(server, pool={"max_in_flight": 1}, auth={"keys": keys})

    def send(name, **fields):
        return asyncio.create_task(gateway.chat(name, headers={"x-api-key": name}, **fields))

    sent = [send("job", **fields), send("job", **fields)]
    await gateway.until_metric("llmproxy_queued_requests", 1)
    assert await gateway.metric("llmproxy_demand_requests") == 0
    sent.append(send("chat"))
    await gateway.until_metric("llmproxy_demand_requests", 1)
    server.script.release()
    assert {reply.status for reply in await asyncio.gather(*sent)} == {200}
    assert [seen.json["messages"][0]["content"] for seen in server.requests] == ["job", "chat", "job"]
    assert await gateway.metric("llmproxy_demand_requests") == 0


@in_virtual_time
async def test_new_background_work_does_not_overtake_the_line():
    fleet = fleet_of(1)
    every_second(fleet, "chat", 200)
    await fleet.run_for(3)
    for _ in range(400):
        fleet.start(fleet.ask([text(500)], client="job", criticality="background"))
        await asyncio.sleep(0.025)
    was_sent = [turn.record.endpoint is not None for turn in of("job", fleet.turns)]
    assert 10 < sum(was_sent) < 400
    assert was_sent == sorted(was_sent, reverse=True)


@in_virtual_time
async def test_a_cap_does_not_put_a_job_back_on_chats_server():
    fleet = fleet_of(2, max_in_flight=4)
    start_job(fleet)
    await fleet.run_for(3)
    every_second(fleet, "chat", 200)
    await fleet.run_for(10)
    assert endpoints_of(of("job", await fleet.run_for(10))) == {"B"}


async def test_a_full_queue_refuses_a_job_even_if_the_others_requests_were_too_brief_to_be_scraped(
    backend, proxy
):
    server = await backend()
    gateway = await proxy(server, queue={"max_requests": 2})
    await gateway.served_by()
    server.script = Held()
    job = [asyncio.create_task(gateway.chat(text(2500).hex(), service_tier="flex")) for _ in range(30)]
    done, _ = await asyncio.wait(job, timeout=10, return_when=asyncio.FIRST_COMPLETED)
    assert {task.result().status for task in done} == {429}
    for task in job:
        task.cancel()
