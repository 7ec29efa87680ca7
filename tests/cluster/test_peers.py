import asyncio
import uuid
from time import monotonic

import pytest

from llmproxy.cluster import routing
from llmproxy.sessions import Binding, state_key
from tests.cluster.fleet import home, respond
from tests.support.backend import event, vllm_metrics
from tests.support.proxy import pool_of
from tests.support.waiting import eventually


def document(number):
    return f"Document {number}. " * 600


def blocks_known(replica):
    return {endpoint.name: len(endpoint.prefixes) for endpoint in replica.proxy.pools[0].endpoints}


def hold(replica):
    return asyncio.create_task(replica.chat("hold " * 400, stream=True))


async def test_a_peer_sees_a_request_from_its_pick_to_its_end(fleet):
    first, second = await fleet.pair()
    request = hold(first)
    busy = await eventually(lambda: next((each for each in fleet.backends if each.requests), None))
    seen = second.endpoint(busy.name)
    await eventually(lambda: seen.peer_in_flight == 1)
    assert seen.peer_prefill == first.endpoint(busy.name).prefill.tokens > 0
    assert first.endpoint(busy.name).peer_in_flight == 0
    assert busy.name not in {await second.served_by(f"{n}") for n in range(10)}

    await busy.requests[0].send(event())
    await eventually(lambda: (seen.peer_in_flight, seen.peer_prefill) == (1, 0))
    request.cancel()
    await eventually(lambda: seen.load == 0)


async def test_peers_add_up_and_are_not_counted_again_in_the_gauges(fleet):
    del fleet.backends[1:]
    *senders, watcher = [await fleet.replica() for _ in range(3)]
    requests = [hold(replica) for replica in (*senders, senders[0])]
    seen = watcher.endpoint("a")
    await eventually(lambda: seen.peer_in_flight == 3)
    fleet.backends[0].metrics = vllm_metrics(running=4)
    await eventually(lambda: seen.metrics and seen.metrics.running == 4)
    assert seen.load == 4
    for request in requests:
        request.cancel()


async def test_a_killed_replicas_load_expires(fleet, serve):
    doomed = await serve("--backend", fleet.backends[0].url, "--state", fleet.store.url)
    watcher = await fleet.replica(
        pools={"default": {"discovery": [{"type": "static", "endpoints": [fleet.backends[0].url]}]}}
    )
    request, [seen] = hold(doomed), watcher.proxy.pools[0].endpoints
    await eventually(lambda: seen.peer_in_flight == 1)
    doomed.process.kill()
    await eventually(lambda: seen.peer_in_flight == 0)
    assert await watcher.metric("llmproxy_state_peers") == 0
    await asyncio.gather(request, return_exceptions=True)


async def test_a_stopped_replica_is_forgotten_without_waiting_for_expiry(fleet, monkeypatch):
    monkeypatch.setattr("llmproxy.cluster.members.LIFETIME", 3600)
    first, second = await fleet.pair()
    request, endpoints = hold(first), second.proxy.pools[0].endpoints
    await eventually(lambda: any(endpoint.peer_in_flight for endpoint in endpoints))
    await first.proxy.close()
    await second.until_metric("llmproxy_state_peers", 0)
    assert not any(endpoint.load for endpoint in endpoints)
    await asyncio.gather(request, return_exceptions=True)


async def test_changes_are_sent_without_waiting_for_a_heartbeat(fleet, monkeypatch):
    monkeypatch.setattr(routing, "_HEARTBEAT", 3600)
    first, second = await fleet.replica(), await fleet.replica()
    served_by = await first.served_by(session="s")
    await eventually(lambda: home(second, "s") == served_by)


async def test_prefixes_draw_requests_on_a_peer_and_on_a_new_replica(fleet):
    first, second = await fleet.pair()
    cached = [await first.served_by(document(number)) for number in range(10)]
    for replica in (second, await fleet.replica()):
        endpoints = replica.proxy.pools[0].endpoints
        await eventually(lambda r=replica: blocks_known(r) == blocks_known(first))
        for number, expected in enumerate(cached):
            await eventually(lambda endpoints=endpoints: not any(each.load for each in endpoints))
            assert await replica.served_by(document(number)) == expected


async def refuse(received):
    await received.reply({"error": {"message": "The prompt is too long."}}, 400)


async def until_heard(sender, listener):
    """Messages arrive in order, so the listener has then applied all that the sender did before."""
    await eventually(lambda: not sender.proxy.replica.routing.outbox)
    session = uuid.uuid4().hex
    sender.proxy.sessions.bind(
        state_key("", session), Binding("m", "default", "m", "a"), [], False, monotonic()
    )
    await eventually(lambda: home(listener, session))


async def test_a_refused_prompt_is_withdrawn_on_a_peer_but_what_was_cached_before_stays(fleet):
    del fleet.backends[1:]
    first, second = await fleet.pair()
    await first.served_by(document(1))
    before = blocks_known(first)

    async def refuse_once_the_peer_knows(received):
        await eventually(lambda: blocks_known(second)["a"] > before["a"])
        await refuse(received)

    fleet.backends[0].script = refuse_once_the_peer_knows
    assert (await first.chat(document(1) + document(2))).status == 400
    await eventually(lambda: blocks_known(second) == blocks_known(first) == before)


@pytest.mark.parametrize("last_reply", [respond, refuse])
@pytest.mark.parametrize("listener_is", ["running", "new", "yet to get the pool"])
async def test_sends_and_withdrawals_of_one_prompt_keep_their_order(fleet, listener_is, last_reply):
    del fleet.backends[1:]
    sender = await fleet.replica()
    if listener_is != "new":
        pool = "default" if listener_is == "running" else "other"
        listener = await fleet.replica(pools={pool: pool_of(*fleet.backends)})
    await sender.served_by(document(1))
    before = blocks_known(sender)
    for script in (refuse, refuse, last_reply):
        fleet.backends[0].script = script
        await sender.chat(document(2))
    await eventually(lambda: not sender.endpoint("a").in_flight)
    assert (blocks_known(sender) == before) == (last_reply is refuse)

    if listener_is == "new":
        listener = await fleet.replica()
    await until_heard(sender, listener)
    await listener.reload(pools={"default": pool_of(*fleet.backends)}, state={"url": fleet.store.url})
    await eventually(lambda: blocks_known(listener) == blocks_known(sender))


async def test_a_prefix_is_as_popular_on_a_peer_as_where_it_was_hit(fleet):
    first, second = await fleet.pair()
    for _ in range(4):
        await first.served_by(document(1), session="s")
    hits = first.proxy.pools[0].cache.popularity.hits
    assert list(hits.values()) == [3]
    await eventually(lambda: second.proxy.pools[0].cache.popularity.hits == hits)


async def test_prefixes_wait_for_a_pool_that_a_reload_adds(fleet):
    first = await fleet.replica()
    second = await fleet.replica(pools={"other": pool_of(fleet.backends[0])})
    served_by = await first.served_by(document(1), session="s")
    await eventually(lambda: home(second, "s"))
    await second.reload(pools={"default": pool_of(*fleet.backends)}, state={"url": fleet.store.url})
    await eventually(lambda: blocks_known(second)[served_by])
    await second.chat(session="after")
    await eventually(lambda: sum(blocks_known(first).values()) >= sum(blocks_known(second).values()))


async def test_the_stream_keeps_only_its_latest_bytes(fleet, monkeypatch):
    monkeypatch.setattr(routing, "EVENTS", routing.EVENTS._replace(kept_bytes=4000))
    replica = await fleet.replica()
    for number in range(30):
        await replica.chat(document(number), session=f"s{number}")
        await fleet.until_stored("session", f"s{number}")
    await replica.proxy.close()
    messages = await fleet.store.client.xrange("llmproxy:v1:events")
    assert 3000 < sum(len(fields[b"data"]) for _, fields in messages) <= 4000
