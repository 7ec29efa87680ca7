"""Prefill on one simulator and decode on another, against what two real vLLM servers did."""

import asyncio
import json
import socket

import aiohttp
import pytest

from tests.sim.conftest import documents, recorded_reply, recorded_request
from tests.support.waiting import eventually

PATH = "/v1/completions"
BODY = {"prompt": "word" * 100, "max_tokens": 12}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture
def start_pair(start_sim):
    async def start(connector="nixl", *, prefill=None, decode=None, **both):
        both["kv_connector"] = connector
        return (
            await start_sim(kv_role="producer", **both, **prefill or {}),
            await start_sim(kv_role="consumer", **both, **decode or {}),
        )

    return start


async def prefilled(sim, body=BODY):
    reply = await sim.post(PATH, **{**body, "max_tokens": 1}, kv_transfer_params=PREFILL)
    return reply["kv_transfer_params"]


async def text(sim, **fields):
    return (await sim.post(PATH, **{**BODY, **fields}))["choices"][0]["text"]


def usage(sim):
    return sum(rank.engine.cache.usage for rank in sim.server.model.ranks)


def output(reply):
    return reply.get("choices") or reply.get("content") or reply["output"][0]["content"]


@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
async def test_a_split_reply_equals_a_whole_one_and_computes_nothing_twice(start_pair, sim, api):
    prefill, decode = await start_pair()
    request = recorded_request(f"{api}_prefill")
    params = (await prefill.post(request["path"], **request["body"]))["kv_transfer_params"]
    real = json.loads(recorded_reply(f"{api}_prefill")[1])["kv_transfer_params"]
    assert {key: type(value) for key, value in params.items()} == {key: type(real[key]) for key in real}
    assert usage(prefill) > 0

    body = {**request["body"], "max_tokens": 12, "max_output_tokens": 12, "kv_transfer_params": None}
    split = await decode.post(request["path"], **{**body, "kv_transfer_params": params})
    assert output(split) == output(await sim.post(request["path"], **body))
    assert split.get("kv_transfer_params") is None
    transferred = await decode.metric("prompt_tokens_by_source_total", source="external_kv_transfer")
    assert transferred == params["remote_num_tokens"]
    assert await decode.metric("prompt_tokens_by_source_total", source="local_compute") == 0
    assert usage(prefill) == usage(decode) == 0


async def test_a_server_without_a_connector_gives_no_parameters(sim):
    assert await prefilled(sim) is None
    assert usage(sim) == 0


async def test_stream_options_are_refused_without_a_stream(sim):
    reply = await sim.post(PATH, **BODY, stream_options={"include_usage": True})
    assert reply["error"]["code"] == 400


async def test_only_missing_blocks_are_read_and_usage_gives_the_prefill_servers_hit(start_pair):
    prefill, decode = await start_pair()
    await text(prefill, prompt="word" * 33)
    await text(decode, prompt="word" * 65)
    reply = await decode.post(PATH, **BODY, kv_transfer_params=await prefilled(prefill))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert await decode.metric("nixl_bytes_transferred_sum") == (100 - 64) * 128 * 1024


async def test_a_late_read_gives_wrong_text_and_poisons_the_cache(start_pair, sim):
    prefill, decode = await start_pair(kv_lease_seconds=0.05)
    params = await prefilled(prefill)
    await eventually(lambda: usage(prefill) == 0)
    right = await text(sim)
    assert await text(decode, kv_transfer_params=params) != right
    assert await text(decode) != right
    assert await text(decode, cache_salt="other") == right
    assert await prefill.metric("nixl_num_kv_expired_reqs_total") == 1
    assert await prefill.metric("nixl_num_notifications_after_expiry_total") == 1
    await decode.post("/reset_prefix_cache")
    assert await text(decode) == right


async def test_parameters_serve_once_and_only_their_own_prompt(start_pair, sim):
    prefill, decode = await start_pair()
    right = await text(sim)
    params = await prefilled(prefill)
    assert await text(decode, kv_transfer_params=params) == right
    assert await text(decode, kv_transfer_params=params, cache_salt="second") != right
    params = await prefilled(prefill, {"prompt": "else" * 100})
    assert await text(decode, kv_transfer_params=params, cache_salt="third") != right


async def test_a_request_queued_on_the_decode_server_renews_its_lease(start_pair, sim):
    prefill, decode = await start_pair(kv_lease_seconds=1.2)
    decode.server.model.sleep(1)
    reply = asyncio.create_task(text(decode, kv_transfer_params=await prefilled(prefill)))
    await asyncio.sleep(1.5)
    decode.server.model.wake()
    assert await reply == await text(sim)


async def test_leased_blocks_keep_the_next_prompt_waiting(start_pair):
    prefill, decode = await start_pair(prefill={"kv_tokens": 160})
    params = await prefilled(prefill)
    second = asyncio.create_task(prefilled(prefill, {"prompt": "else" * 100}))
    await eventually(lambda: prefill.server.model.engine.waiting)
    await text(decode, kv_transfer_params=params)
    assert (await second)["remote_num_tokens"] == 100


async def test_a_refusal_or_a_client_that_leaves_frees_the_blocks(start_pair):
    prefill, decode = await start_pair(decode={"max_model_len": 200})
    refused = await decode.post(
        PATH, **{**BODY, "max_tokens": 200}, kv_transfer_params=await prefilled(prefill)
    )
    assert refused["error"]["code"] == 400
    await eventually(lambda: usage(prefill) == 0)

    decode.server.model.sleep(1)
    reply = asyncio.create_task(text(decode, kv_transfer_params=await prefilled(prefill)))
    await eventually(lambda: decode.server.model.engine.waiting)
    reply.cancel()
    await eventually(lambda: usage(prefill) == 0)


@pytest.mark.parametrize("name", ["chat_decode", "chat_decode_stream"])
async def test_with_the_prefill_server_gone_the_reply_is_as_recorded(start_pair, sim, name):
    prefill, decode = await start_pair()
    request = recorded_request(f"{name}_prefill_server_gone")
    body = {**request["body"], "kv_transfer_params": await prefilled(prefill)}
    await prefill.server.close()
    reply = await decode.http.post(request["path"], json=body)
    status, recorded = recorded_reply(f"{name}_prefill_server_gone")
    assert reply.status == status
    for ours, real in zip(documents(await reply.text()), documents(recorded), strict=True):
        assert ours["choices"] == real["choices"] if "choices" in real else ours == real
    assert usage(decode) == 0
    assert await text(decode) == await text(sim)


async def test_with_the_prefill_server_gone_the_other_streams_end_visibly(start_pair):
    prefill, decode = await start_pair()
    params = await prefilled(prefill)
    await prefill.server.close()
    messages = [{"role": "user", "content": "Hello"}]
    events = await decode.events(
        "/v1/messages", model="smol", messages=messages, max_tokens=4, kv_transfer_params=params
    )
    assert [event["type"] for event in events] == ["message_start", "error"]
    with pytest.raises(aiohttp.ClientPayloadError):
        await decode.events("/v1/responses", input="Hello", kv_transfer_params=params)


async def test_a_server_that_stops_frees_no_block_while_it_can_still_be_read(start_pair, monkeypatch):
    def on_release(sequence):
        with socket.socket() as probe:
            readable.append(probe.connect_ex(("127.0.0.1", port)) == 0)

    prefill, _ = await start_pair()
    await prefilled(prefill)
    port = prefill.server.transfer_port
    readable = []
    monkeypatch.setattr(prefill.server.model.ranks[0], "release", on_release)
    await prefill.server.close()
    assert readable == [False]


async def test_a_decode_server_can_recompute_when_the_engine_is_not_the_one_named(start_pair, sim):
    prefill, decode = await start_pair(recompute_on_failure=True)
    params = {**await prefilled(prefill), "remote_engine_id": "before-a-restart"}
    assert await text(decode, kv_transfer_params=params) == await text(sim)
    assert await decode.metric("prompt_tokens_by_source_total", source="local_compute") == 100
    assert await decode.metric("nixl_num_failed_transfers_total") == 1


async def test_a_transfer_takes_longer_with_each_step_of_distance(start_sim):
    prefill = await start_sim(kv_connector="nixl", location="eu/a/1/x")
    seconds = []
    for location in ["eu/a/1/x", "eu/a/1/y", "eu/a/2/x", "eu/b/1/x", "us/a/1/x"]:
        decode = await start_sim(kv_connector="nixl", location=location)
        await text(decode, kv_transfer_params=await prefilled(prefill))
        seconds.append(await decode.metric("nixl_xfer_time_seconds_sum"))
    assert seconds == sorted(set(seconds))


async def concurrent_legs(connector, prefill, rank=1):
    """Gives what the prefill server's body and the decode server's each gain."""
    port = prefill.server.transfer_port
    if connector == "sglang":
        fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 2**62 + rank}
        return fields, fields
    address = f"http://127.0.0.1:{port}"
    async with aiohttp.request("GET", f"{address}/query") as reply:
        engine_id = (await reply.json())[str(rank)]["engine_id"]
    remote = {"do_remote_prefill": True, "remote_bootstrap_addr": address, "remote_engine_id": engine_id}
    return (
        {"kv_transfer_params": {**PREFILL, "transfer_id": "t"}, "max_tokens": 1},
        {"kv_transfer_params": {**remote, "transfer_id": "t"}},
    )


async def on_rank_one(sim, fields):
    reply = await sim.http.post(PATH, json={**BODY, **fields}, headers={"X-data-parallel-rank": "1"})
    return await reply.json()


@pytest.mark.parametrize("first", ["prefill", "decode"])
@pytest.mark.parametrize("connector", ["mooncake", "sglang"])
async def test_concurrent_legs_meet_in_either_order(start_pair, sim, connector, first):
    prefill, decode = await start_pair(connector, prefill={"ranks": 2})
    for_prefill, for_decode = await concurrent_legs(connector, prefill)
    if first == "prefill":
        prefilling = asyncio.create_task(on_rank_one(prefill, for_prefill))
        await eventually(lambda: prefill.server.model.ranks[1].engine.waiting or prefilling.done())
        decoding = asyncio.create_task(text(decode, **for_decode))
    else:
        decoding = asyncio.create_task(text(decode, **for_decode))
        await eventually(lambda: decode.server.model.engine.receiving)
        prefilling = asyncio.create_task(on_rank_one(prefill, for_prefill))
    assert await decoding == await text(sim)
    assert (await prefilling)["usage"]["completion_tokens"] == 1
    assert decode.server.model.engine.totals.external_tokens == 100
    assert usage(prefill) == usage(decode) == 0


@pytest.mark.parametrize("connector", ["mooncake", "sglang"])
async def test_a_concurrent_decode_leg_waits_out_its_limit_alone(start_pair, connector):
    prefill, decode = await start_pair(connector, kv_lease_seconds=0.1)
    _, for_decode = await concurrent_legs(connector, prefill, rank=0)
    assert (await decode.post(PATH, **BODY, **for_decode))["error"]["code"] == 500
    assert usage(decode) == 0


async def test_sglang_refuses_plain_requests_and_prefills_only_for_a_reader(start_pair):
    prefill, decode = await start_pair("sglang", kv_lease_seconds=0.1)
    assert (await decode.post(PATH, **BODY))["error"]["code"] == 400
    for_prefill, _ = await concurrent_legs("sglang", prefill)
    assert (await prefill.post(PATH, **BODY, **for_prefill))["error"]["code"] == 500
    assert await prefill.metric("prompt_tokens_total") == 0
