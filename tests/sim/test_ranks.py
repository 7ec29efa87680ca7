"""Data-parallel ranks, against what a real vLLM with two of them did."""

import asyncio

import pytest

from tests.sim.conftest import documents, recorded_reply, recorded_request
from tests.support.waiting import eventually

MESSAGES = [{"role": "user", "content": "word " * 100}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/completions": {"prompt": "word " * 100, "max_tokens": 1},
    "/v1/messages": {"model": "smol", "messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 1},
}


async def send(sim, rank, path="/v1/completions"):
    headers = {} if rank is None else {"X-data-parallel-rank": rank}
    return await (await sim.http.post(path, json=BODIES[path], headers=headers)).json()


async def served(sim):
    return [await sim.metric("request_success_total", engine=n, finished_reason="length") for n in "01"]


@pytest.mark.parametrize(
    ("path", "rank", "expected"),
    [
        ("/v1/chat/completions", "1", [0, 4]),
        ("/v1/completions", "1", [0, 4]),
        ("/v1/messages", "1", [0, 4]),
        ("/v1/responses", "1", [0, 4]),
        ("/v1/completions", "one", [2, 2]),
        ("/v1/completions", None, [2, 2]),
    ],
)
async def test_the_header_pins_a_rank_and_idle_ranks_take_turns_without_it(start_sim, path, rank, expected):
    sim = await start_sim(ranks=2)
    for _ in range(4):
        await send(sim, rank, path)
    assert await served(sim) == expected


async def test_each_rank_has_its_own_cache(start_sim):
    sim = await start_sim(ranks=2)
    replies = [await send(sim, rank) for rank in "010"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 112]
    assert await sim.metric("cache_config_info", engine="1", kv_cache_size_tokens="400000") == 1


async def test_an_unpinned_request_goes_to_the_least_loaded_rank(start_sim):
    sim = await start_sim(ranks=2)
    sim.server.model.sleep(1)
    requests = []
    for rank in ["0", "0", "0", None, None]:
        requests.append(asyncio.create_task(send(sim, rank)))
        await eventually(lambda: sum(len(r.engine.waiting) for r in sim.server.model.ranks) == len(requests))
    assert [await sim.metric("num_requests_waiting", engine=n) for n in "01"] == [3, 2]
    sim.server.model.wake()
    await asyncio.gather(*requests)


@pytest.mark.parametrize("name", ["rank_out_of_range", "rank_out_of_range_stream"])
async def test_a_rank_out_of_range_is_refused_as_recorded(start_sim, name):
    sim = await start_sim(ranks=2)
    request = recorded_request(name)
    reply = await sim.http.post(request["path"], json=request["body"], headers=request["headers"])
    status, body = recorded_reply(name)
    assert (reply.status, documents(await reply.text())) == (status, documents(body))


async def test_hidden_ranks_are_reported_as_one_engine(start_sim):
    sim = await start_sim(ranks=2, hide_ranks=True)
    await send(sim, None)
    await send(sim, None)
    assert await sim.metric("prompt_tokens_total") == 250
    assert await sim.metric("cache_config_info", kv_cache_size_tokens="800000") == 1
