import asyncio

import pytest

from llmproxy.protocol.engine_metrics import parse_engine_metrics
from tests.support.backend import answer
from tests.support.recordings import RECORDINGS, recorded
from tests.support.waiting import eventually

RANK = "X-data-parallel-rank"
LONG = "A long opening, which is worth keeping in a cache. " * 40


def ranks_page(*waiting, first=0):
    return "".join(
        f'vllm:num_requests_waiting{{engine="{label}"}} {count}\n'
        f'vllm:num_requests_running{{engine="{label}"}} 0\n'
        f'vllm:kv_cache_usage_perc{{engine="{label}"}} 0\n'
        for label, count in enumerate(waiting, first)
    )


def asked_ranks(server):
    return [received.headers.getall(RANK, []) for received in server.requests]


def test_a_recorded_page_gives_each_rank_and_their_sum():
    page = (RECORDINGS / "vllm/data-parallel/metrics_busy_excerpt.txt").read_bytes()
    found = parse_engine_metrics(page)
    assert (found.waiting, found.running, found.kv_tokens, found.cache_hits) == (5, 2, 1280, 352)
    ranks = {label: (rank.waiting, rank.kv_tokens, rank.cache_hits) for label, rank in found.ranks.items()}
    assert ranks == {0: (3, 640, 160), 1: (2, 640, 192)}
    older = parse_engine_metrics(page.replace(b"kv_cache_size_tokens", b"other"))
    assert (older.kv_tokens, older.ranks[1].kv_tokens) == (1280, 640)


@pytest.mark.parametrize("first_label", [0, 8])
async def test_the_rank_with_no_queue_is_asked_for_by_its_place_on_the_server(backend, proxy, first_label):
    a = await backend("a", metrics=ranks_page(9, 9, 0, 9, first=first_label))
    gateway = await proxy(a)
    assert {await gateway.served_by(str(n)) for n in range(5)} == {"a"}
    assert asked_ranks(a) == [["2"]] * 5
    assert await gateway.metric("llmproxy_requests_total", endpoint="a") == 5


async def test_a_server_with_one_engine_gets_no_rank(backend, proxy):
    a = await backend("a")
    await (await proxy(a)).chat()
    assert asked_ranks(a) == [[]]


@pytest.mark.parametrize("scheduler", ["balanced", "gateway"])
async def test_a_session_stays_on_its_rank(backend, proxy, scheduler):
    a = await backend("a", metrics=ranks_page(0, 0, 0, 0))
    gateway = await proxy(a, pool={"scheduler": scheduler})
    for n in range(12):
        await gateway.chat(f"Unrelated {n}", session="s")
    assert len({rank for (rank,) in asked_ranks(a)}) == 1


async def test_a_prefix_finds_its_rank_without_a_session(backend, proxy):
    a = await backend("a", metrics=ranks_page(0, 0, 0, 0))
    gateway = await proxy(a)
    for n in range(6):
        await gateway.chat(LONG + str(n))
    assert len({rank for (rank,) in asked_ranks(a)}) == 1


async def test_concurrent_requests_spread_over_ranks_within_the_servers_cap(backend, proxy):
    release = asyncio.Event()

    async def slow(received):
        await release.wait()
        await answer(received)

    a = await backend("a", script=slow, metrics=ranks_page(0, 0, 0, 0))
    gateway = await proxy(a, pool={"max_in_flight": 3})
    replies = asyncio.gather(*(gateway.chat(str(n)) for n in range(5)))
    await eventually(lambda: len(a.requests) == 3 and sum(gateway.proxy.queue.waiting.values()) == 2)
    assert len({rank for (rank,) in asked_ranks(a)}) == 3
    release.set()
    assert [reply.status for reply in await replies] == [200] * 5
    await eventually(lambda: not gateway.endpoint("a").in_flight)
    assert [rank.sequences for rank in gateway.endpoint("a").ranks] == [0] * 4


async def test_a_clients_own_rank_passes_once_and_is_counted_there(backend, proxy):
    a, b = await backend("a", metrics=ranks_page(0, 9)), await backend("b")
    gateway = await proxy(a, b)
    assert await gateway.served_by(LONG, headers={RANK: "1"}) == "a"
    assert asked_ranks(a) == [["1"]]
    assert [rank.prefixes.size > 0 for rank in gateway.endpoint("a").ranks] == [False, True]


async def test_a_header_that_names_no_rank_passes_and_no_rank_is_believed_warm(backend, proxy):
    a = await backend("a", metrics=ranks_page(0, 0))
    gateway = await proxy(a)
    await gateway.chat(LONG, headers={RANK: "any"})
    assert asked_ranks(a) == [["any"]]
    assert not any(rank.prefixes.size for rank in gateway.endpoint("a").ranks)


async def test_responses_are_pinned_by_the_version_that_a_server_has_now(backend, proxy):
    def start(version, at):
        a.pages["/version"] = f'{{"version":"{version}"}}'
        a.metrics = ranks_page(9, 0) + f"process_start_time_seconds {at}\n"

    a = await backend("a")
    start("0.33.0", at=100)
    gateway = await proxy(a)
    await gateway.http.post("/v1/responses", json={"model": "m", "input": LONG})
    start("0.32.1", at=200)
    await eventually(lambda: gateway.endpoint("a").vllm_version == (0, 32))
    await gateway.http.post("/v1/responses", json={"model": "m", "input": LONG})
    assert asked_ranks(a) == [["1"], []]
    assert sum(poll.target == "/version" for poll in a.polls) == 2


@pytest.mark.parametrize("version", [404, '{"version":"0.32.0"}', '{"version":"dev"}'])
async def test_responses_are_not_believed_to_reach_any_one_rank_of_an_older_server(backend, proxy, version):
    a = await backend("a", metrics=ranks_page(0, 0))
    a.pages["/version"] = version
    gateway = await proxy(a)
    for headers in ({}, {RANK: "1"}):
        await gateway.http.post("/v1/responses", json={"model": "m", "input": LONG}, headers=headers)
    assert asked_ranks(a) == [[], ["1"]]
    assert not any(rank.prefixes.size for rank in gateway.endpoint("a").ranks)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_server_that_refuses_a_rank_that_it_lists_is_not_asked_for_it_again(backend, proxy, stream):
    refusal = recorded(f"vllm/data-parallel/rank_out_of_range{'_stream' if stream else ''}")

    async def two_ranks(received):
        await (refusal if received.headers[RANK] == "2" else answer)(received)

    a = await backend("a", script=two_ranks, metrics=ranks_page(9, 3, 0))
    gateway = await proxy(a, retries={"attempts": 1})
    reply = await gateway.chat(stream=stream)
    assert reply.status == 200
    assert "Hello" in await reply.text() and "out of range" not in await reply.text()
    a.polls.clear()
    await eventually(lambda: sum(poll.target == "/metrics" for poll in a.polls) > 1)
    await gateway.chat()
    assert asked_ranks(a) == [["2"], ["1"], ["1"]]

    # The same error is passed on as it is to a client that named the rank itself.
    reply = await gateway.chat(stream=stream, headers={RANK: "2"})
    assert (reply.status, await reply.text()) == (refusal.status, refusal.body.decode())
    assert len(a.requests) == 4 and gateway.endpoint("a").state == "ready"


async def test_a_session_whose_rank_is_gone_stays_on_its_server(backend, proxy):
    a, b = await backend("a", metrics=ranks_page(1, 1, 0)), await backend("b", metrics=ranks_page(1, 1))
    gateway = await proxy(a, b)
    assert await gateway.served_by(session="s") == "a"
    a.metrics, b.metrics = ranks_page(1, 1), ranks_page(0, 0)
    await eventually(lambda: len(gateway.endpoint("a").ranks) == 2 and not gateway.endpoint("b").load)
    assert await gateway.served_by(session="s") == "a"
    assert asked_ranks(a) in ([["2"], ["0"]], [["2"], ["1"]])


async def test_a_retry_leaves_the_whole_server(backend, proxy):
    a = await backend("a", script=lambda received: received.reply(status=502), metrics=ranks_page(0, 0, 0))
    b = await backend("b", metrics=ranks_page(3, 3))
    assert await (await proxy(a, b)).served_by() == "b"
    assert len(a.requests) == 1
