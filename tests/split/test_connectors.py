"""Each connector against simulated engines, which write wrong text if they are given the wrong blocks."""

import asyncio
import json

import pytest

from llmproxy.protocol.routes import Api
from tests.gateway.wire import IN_ORDER
from tests.split.rig import PREFILL_HEADER, body_for, cold, member, prefill, results, split_pool, until_idle
from tests.support.backend import answer, event
from tests.support.overload import FILLERS
from tests.support.recordings import PATHS
from tests.support.waiting import eventually

CONNECTORS = ("nixl", "mooncake", "sglang")
CONCURRENT = CONNECTORS[1:]
OF_VLLM = CONNECTORS[:2]
DIRECTORY = {"0": {"engine_id": "engine-0", "worker_addr": {}}}


@pytest.fixture
async def fleet(sim, proxy):
    """Gives a proxy, its prefill server and its decode servers."""

    async def start(connector, decodes=1, prefill_ranks=1, speed=1000, pool=None, **split):
        p = await sim("p", kv_connector=connector, kv_role="producer", ranks=prefill_ranks)
        ds = [
            await sim(f"d{number}", kv_connector=connector, kv_role="consumer", speed=speed)
            for number in range(decodes)
        ]
        members = member(p, "prefill", port=p.transfer_port), *(member(d, "decode") for d in ds)
        default = split_pool(*members, pool=pool, connector=connector, **split)
        return await proxy(pools={"default": default}), p, *ds

    return start


def text_of(reply):
    """Collects the generated text from a body or a stream of any API."""
    documents = [line[6:] for line in reply.splitlines() if line.startswith("data: {")] or [reply]
    pieces = []
    for data in map(json.loads, documents):
        assert not data.get("error")
        for choice in data.get("choices", ()):
            pieces.append(
                choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content")
            )
        if data.get("type") == "response.output_text.delta":
            pieces.append(data["delta"])
        elif data.get("type") == "content_block_delta":
            pieces.append(data["delta"]["text"])
        blocks = data["output"][0]["content"] if "output" in data else data.get("content", ())
        pieces += [block["text"] for block in blocks]
    return "".join(filter(None, pieces))


async def generate(running, api, text, headers=None, **members):
    reply = await running.http.post(
        PATHS[api], json=body_for(api, text, temperature=0, **members), headers=headers
    )
    assert reply.status == 200, await reply.text()
    return text_of(await reply.text()), reply.headers.get(PREFILL_HEADER)


@pytest.mark.parametrize("connector", CONNECTORS)
async def test_a_split_reply_equals_a_whole_one_and_its_prompt_is_transferred(fleet, sim, proxy, connector):
    running, _, d = await fleet(connector)
    plain = await proxy(await sim())
    for api in PATHS:
        for stream in (False, True):
            text = cold()
            expected, _ = await generate(plain, api, text)
            assert expected
            assert await generate(running, api, text, stream=stream) == (expected, "p")
    totals = d.model.engine.totals
    assert totals.external_tokens > 0.95 * totals.prompt_tokens
    short, _ = await generate(plain, Api.CHAT, "Hi")
    assert await generate(running, Api.CHAT, "Hi") == (short, None if connector in OF_VLLM else "p")
    await until_idle(running)


@pytest.mark.parametrize("connector", OF_VLLM)
async def test_the_prefill_runs_on_the_rank_that_was_picked(fleet, connector):
    running, p, _ = await fleet(connector, prefill_ranks=3)
    await eventually(lambda: running.endpoint("p").ranks)
    for _ in range(9):
        # The client's own rank is one of the decode server.
        assert (await generate(running, Api.CHAT, cold(), {"X-data-parallel-rank": "0"}))[1] == "p"
    await until_idle(running)
    records = running.proxy.recorder.recent.newest_first()
    picked = {record.split.prefill.decision.chosen.rank for record in records}
    assert picked == {number for number, rank in enumerate(p.model.ranks) if rank.engine.totals.prompt_tokens}


async def test_a_prefill_server_that_is_lost_between_the_legs_costs_no_api_its_reply(sim, backend, proxy):
    p = await backend("p", script=prefill)
    d = await sim("d", kv_connector="nixl", kv_role="consumer")
    lost = await sim("lost", kv_connector="nixl", kv_role="producer")
    leg = body_for(Api.CHAT, "Hi", kv_transfer_params={"do_remote_decode": True})
    reply = await (await (await proxy(lost)).http.post(PATHS[Api.CHAT], json=leg)).read()
    await lost.close()
    p.script = lambda received: received.reply(reply)
    pool = split_pool(member(p, "prefill"), member(d), pool={"ejection": {"failures": 100}})
    running = await proxy(pools={"default": pool})
    for api in PATHS:
        for stream in (False, True):
            text, prefilled_by = await generate(running, api, cold(), stream=stream)
            assert text
            assert prefilled_by is None
    assert await results(running) == {"transfer_failed": 8}
    assert await running.metric("llmproxy_retries_total") == 0


async def test_mooncake_splits_a_response_on_a_server_with_ranks(fleet):
    running, _, d = await fleet("mooncake", prefill_ranks=3)
    await eventually(lambda: running.endpoint("p").vllm_version >= (0, 33))
    for _ in range(6):
        assert (await generate(running, Api.RESPONSES, cold()))[1] == "p"
    assert d.model.engine.totals.external_tokens > 0.95 * d.model.engine.totals.prompt_tokens


async def test_mooncake_serves_a_response_whole_when_its_rank_cannot_be_pinned(fleet, monkeypatch):
    monkeypatch.setattr("llmproxy.sim.control._VERSION", "0.32.0")
    running, _, _ = await fleet("mooncake", prefill_ranks=2)
    assert (await generate(running, Api.RESPONSES, cold()))[1] is None
    assert await results(running) == {"unsupported": 1}


@pytest.mark.parametrize("connector", OF_VLLM)
async def test_a_cut_stream_is_resumed_on_another_decode_server(fleet, sim, proxy, connector):
    running, p, first, _ = await fleet(connector, decodes=2, speed=2, pool={"scheduler": IN_ORDER})
    text = cold()
    expected, _ = await generate(await proxy(await sim()), Api.CHAT, text, max_tokens=200, ignore_eos=True)
    members = {"max_tokens": 200, "ignore_eos": True, "stream_options": {"include_usage": True}}
    reply = await running.open_chat(text, stream=True, temperature=0, **members)
    opening = await reply.content.readuntil(b"\n\n")
    prefilled = p.model.engine.totals.prompt_tokens
    await first.close()
    assert text_of((opening + await reply.read()).decode()) == expected
    assert reply.headers[PREFILL_HEADER] == "p"
    assert p.model.engine.totals.prompt_tokens == prefilled
    await running.until_metric("llmproxy_resumes_total", 1, result="resumed")
    assert await running.metric("llmproxy_output_tokens_total") == 200
    assert await running.metric("llmproxy_cached_tokens_total") == 0, "the prompt was cold when it came"


async def test_a_held_request_is_prefilled_only_once_it_is_let_go(backend, proxy, overload):
    p = await backend("p", script=prefill)
    running = await proxy(pools={"default": split_pool(member(p, "prefill"), member(overload.backend))})
    await overload.fill(running)
    held = asyncio.create_task(running.chat(cold()))
    await running.until_metric("llmproxy_held_requests", 1)
    assert (len(p.requests), len(overload.backend.requests)) == (0, FILLERS)
    overload.relieve()
    assert (await held).headers[PREFILL_HEADER] == "p"


@pytest.fixture
async def concurrent(backend, pair):
    """As `pair`, with scripts. The last result is the prefill server's bootstrap server."""

    async def start(connector, on_prefill, on_decode, **config):
        bootstrap = await backend("bootstrap", script=lambda received: received.reply(DIRECTORY))
        split = {"connector": connector, "bootstrap_port": bootstrap.port}
        return *await pair(on_prefill, on_decode, split, **config), bootstrap

    return start


def is_split(received):
    return "kv_transfer_params" in received.json or "bootstrap_room" in received.json


async def waits_for_blocks(received):
    if not is_split(received):
        await answer(received)
        return
    if received.json.get("stream"):
        await received.start_stream()
    await received.hang()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefill_that_fails_takes_its_decode_leg_with_it(concurrent, stream):
    async def fail(received):
        await eventually(lambda: d.requests)
        received.reset()

    running, _, d, _ = await concurrent(
        "mooncake", fail, waits_for_blocks, pool={"ejection": {"failures": 1}}
    )
    assert "Hello" in await (await running.chat(cold(), stream=stream)).text()
    await d.requests[0].closed.wait()
    assert [is_split(received) for received in d.requests] == [True, False]
    assert (running.endpoint("p").ejections, running.endpoint("d").ejections) == (1, 0)
    await until_idle(running)


@pytest.mark.parametrize("connector", CONCURRENT)
async def test_a_decode_leg_that_fails_takes_its_prefill_with_it(concurrent, connector):
    async def refuse(received):
        await eventually(lambda: p.requests)
        await received.reply({"error": "Too long."}, 400)

    running, p, _, _ = await concurrent(connector, lambda received: received.hang(), refuse)
    assert (await running.chat(cold())).status == 400
    await p.requests[0].closed.wait()
    await until_idle(running)


@pytest.mark.parametrize("connector", CONCURRENT)
@pytest.mark.parametrize("has_token", [False, True])
async def test_a_client_that_leaves_ends_both_legs(concurrent, connector, has_token):
    async def begin(received):
        await received.start_stream()
        await received.send(event() if has_token else b": waiting\n\n")
        await received.hang()

    running, p, d, _ = await concurrent(connector, lambda received: received.hang(), begin)
    reply = await running.open_chat(cold(), stream=True)
    await eventually(lambda: p.requests)
    reply.close()
    await asyncio.gather(p.requests[0].closed.wait(), d.requests[0].closed.wait())
    await until_idle(running)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_prefill_is_not_held_against_the_decode_server(concurrent, stream):
    # Without a stream the decode leg's limit is `reply`, so there it is sure to run out first.
    config = {"timeouts": {"first_token": "0.6s", "reply": "0.3s"}, "pool": {"ejection": {"failures": 1}}}
    running, _, _, _ = await concurrent(
        "mooncake", lambda received: received.hang(), waits_for_blocks, **config
    )
    assert "Hello" in await (await running.chat(cold(), stream=stream)).text()
    assert (running.endpoint("p").ejections, running.endpoint("d").ejections) == (1, 0)
    await until_idle(running)


async def test_a_hung_decode_server_is_not_held_against_sglangs_prefill_server(concurrent):
    def hang(received):
        return received.hang()

    config = {"timeouts": {"first_token": "0.3s"}, "pool": {"ejection": {"failures": 1}}}
    running, _, _, _ = await concurrent("sglang", hang, hang, **config)
    assert (await running.chat(cold(), stream=True)).status == 504
    assert (running.endpoint("p").ejections, running.endpoint("d").ejections) == (0, 1)


@pytest.mark.parametrize("connector", OF_VLLM)
async def test_clients_that_give_up_on_a_hung_prefill_eject_its_server(concurrent, connector):
    pool = {"ejection": {"failures": 1, "stall": "0.5s"}}
    running, p, _, _ = await concurrent(
        connector, lambda received: received.hang(), waits_for_blocks, pool=pool
    )
    text = cold()
    request = asyncio.create_task(running.chat(text, stream=True))
    await eventually(lambda: p.requests)
    await asyncio.sleep(1.1)  # A shorter silence is held against nobody.
    request.cancel()
    await eventually(lambda: running.endpoint("p").ejections)
    assert running.endpoint("d").ejections == 0
    await running.chat(text)
    assert "short" not in await results(running), "the decode server is still cold"


async def test_a_prefill_that_never_ends_delays_no_reply_and_is_ended(concurrent):
    running, p, _, _ = await concurrent("sglang", lambda received: received.hang(), answer)
    assert (await running.chat(cold())).headers[PREFILL_HEADER] == "p"
    await until_idle(running)
    await p.requests[0].closed.wait()


async def test_mooncake_follows_a_restarted_engine_and_keeps_the_key_from_the_bootstrap_port(concurrent):
    running, p, d, bootstrap = await concurrent("mooncake", prefill, answer, pool={"api_key": "secret"})
    await running.chat(cold())
    bootstrap.script = lambda received: received.reply({"0": {"engine_id": "restarted"}})
    await running.chat(cold())
    await until_idle(running)
    sent = [received.json["kv_transfer_params"] for received in d.requests]
    assert [each["remote_engine_id"] for each in sent] == ["engine-0", "restarted"]
    assert sent[0]["remote_bootstrap_addr"] == bootstrap.url
    assert len({each["transfer_id"] for each in sent}) == 2
    assert p.requests[0].headers["X-data-parallel-rank"] == "0"
    assert "Authorization" not in bootstrap.requests[0].headers


@pytest.mark.parametrize("page", [b"<html>", {}, {"0": 7}, {"x": {"engine_id": "e"}}])
async def test_mooncake_without_a_list_of_engines_serves_whole(concurrent, page):
    running, p, _, bootstrap = await concurrent("mooncake", prefill, waits_for_blocks)
    bootstrap.script = lambda received: received.reply(page)
    assert (await running.chat(cold())).status == 200
    assert not p.requests
    assert await results(running) == {"prefill_failed": 1}
    await until_idle(running)


async def test_mooncake_does_not_wait_for_blocks_that_a_finished_prefill_has_dropped(concurrent):
    running, _, _, _ = await concurrent("mooncake", answer, waits_for_blocks)
    assert (await running.chat(cold())).status == 200
    assert await results(running) == {"unsupported": 1}
