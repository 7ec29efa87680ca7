"""Models, sessions, stored responses and the spread of load, as a client sees them."""

import asyncio
import gzip
import json
import uuid
from collections import Counter
from itertools import count

import pytest

from tests.gateway.wire import Held, error_of, exchange, request, until_state
from tests.support.backend import vllm_metrics
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually


async def listed(gateway):
    return (await (await gateway.http.get("/v1/models")).json())["data"]


async def test_models_are_merged_and_follow_adapters(backend, proxy):
    base = {"id": "org/m", "max_model_len": 4096}
    a, b = await backend("a", models=[base]), await backend("b", models=[base])
    gateway = await proxy(a, b, models={"chat": {"targets": [{"name": "org/m"}], "aliases": ["gpt"]}})

    async def lists(*names):
        return sorted(entry["id"] for entry in await listed(gateway)) == sorted(names)

    b.models = [base, adapter := {"id": "sql", "parent": "org/m"}]
    await eventually(lambda: lists("chat", "gpt", "org/m", "sql"))
    for name, entry in [("org/m", base), ("org%2Fm", base), ("sql", adapter)]:
        reply = await exchange(gateway, request(b"", method="GET", target=f"/v1/models/{name}"))
        assert json.loads(reply.body) == entry
    assert {await gateway.served_by(str(n), model="sql") for n in range(10)} == {"b"}
    await gateway.served_by(model="gpt")
    assert sum(seen.json["model"] == "org/m" for seen in a.requests + b.requests) == 1
    b.models = [base]
    await eventually(lambda: lists("chat", "gpt", "org/m"))
    reply = await gateway.chat(model="sql")
    assert await error_of(reply) == (404, "model_not_found")
    assert "chat, gpt, org/m" in await reply.text()


async def test_our_errors_have_anthropics_shape_on_its_routes(backend, proxy):
    gateway = await proxy(await backend())
    body = await (await gateway.http.post("/v1/messages", json=chat_body(model="x"))).json()
    assert (body["type"], body["error"]["type"]) == ("error", "not_found_error")


async def test_a_request_needs_a_model_only_among_several_pools(backend, proxy):
    a = await backend()
    assert await (await proxy(a)).served_by(model=None) == "a"
    gateway = await proxy(pools={"one": pool_of(a), "two": pool_of(a)})
    assert await error_of(await gateway.chat(model=None)) == (400, "model_required")


async def test_a_weighted_target_is_drawn_once_per_session(backend, proxy):
    a, b = await backend("a", models=["v1", "v0"]), await backend("b", models=["v2"])
    targets = [{"name": "v1", "weight": 3}, {"name": "v2", "weight": 1, "pool": "new"}]
    model = {"pool": "old", "targets": [*targets, {"name": "v0", "weight": 0}]}
    gateway = await proxy(pools={"old": pool_of(a), "new": pool_of(b)}, models={"m": model})
    first = [await gateway.served_by(session=str(n)) for n in range(120)]
    assert [await gateway.served_by(session=str(n)) for n in range(30)] == first[:30]
    assert 15 <= first.count("b") <= 45
    assert [{seen.json["model"] for seen in one.requests} for one in (a, b)] == [{"v1"}, {"v2"}]


@pytest.mark.parametrize(("waiting", "status"), [((9, 9), 429), ((9, 0), 200)])
async def test_only_sheddable_requests_are_shed_and_only_when_all_are_saturated(
    backend, proxy, waiting, status
):
    fleet = [await backend(f"e{n}", metrics=vllm_metrics(depth)) for n, depth in enumerate(waiting)]
    classes = ("critical", "standard", "sheddable")
    gateway = await proxy(*fleet, models={c: {"criticality": c, "targets": [{"name": "m"}]} for c in classes})
    replies = [await gateway.chat(model=name) for name in classes]
    assert [reply.status for reply in replies] == [200, 200, status]
    assert ("Retry-After" in replies[-1].headers) == (status == 429)


async def test_a_session_id_is_read_in_any_case_or_minted(backend, proxy):
    gateway = await proxy(*[await backend(name) for name in "abc"])
    for line in ("session-id: é 1", "SESSION-ID: é 1"):
        assert (await exchange(gateway, request(None, line))).headers.getall("Session-ID") == ["é 1"]
    for lines in ([], ["Session-ID:"]):
        first = (await exchange(gateway, request(None, *lines))).headers
        assert uuid.UUID(first["Session-ID"]).version == 4
        later = {await gateway.served_by(str(n), session=first["Session-ID"]) for n in range(8)}
        assert later == {first["X-LLMProxy-Endpoint"]}


async def test_a_session_keeps_together_until_its_endpoint_is_saturated(backend, proxy):
    fleet = {name: await backend(name) for name in "abc"}
    gateway = await proxy(*fleet.values())
    (home,) = set(await asyncio.gather(*(gateway.served_by(str(n), session="s") for n in range(20))))
    fleet[home].metrics = vllm_metrics(waiting=9)
    await gateway.until_metric("llmproxy_endpoint_waiting_requests", 9)
    moved = await gateway.served_by(session="s")
    fleet[home].metrics = vllm_metrics()
    await gateway.until_metric("llmproxy_endpoint_waiting_requests", 0)
    assert {await gateway.served_by(session="s") for _ in range(8)} == {moved} != {home}


async def test_idle_sessions_are_swept(backend, proxy):
    gateway = await proxy(await backend(), sessions={"ttl": "100ms", "max_entries": 10, "header": "X-Chat"})
    assert (await gateway.chat(headers={"X-Chat": "s"})).headers["X-Chat"] == "s"
    await gateway.until_metric("llmproxy_sessions", 0)
    await gateway.chat(headers={"X-Chat": "s"})
    assert await gateway.metric("llmproxy_session_requests_total", result="new") == 2


async def test_what_clients_invent_grows_nothing_without_bound(backend, proxy):
    small_cache = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="256"} 1\n'
    gateway = await proxy(await backend(metrics=vllm_metrics(extra=small_cache)), sessions={"max_entries": 8})

    async def invent(numbers):
        for n in numbers:
            await gateway.chat(f"{n} " * 1000, session=f"s{n}")
            await gateway.chat(model=f"typo{n}")
            for path in (f"/v1/typo{n}", f"/v1/responses/resp_{n}"):
                await (await gateway.http.get(path)).read()
        return len(await gateway.samples())

    assert await invent(range(3)) == await invent(range(3, 80))
    assert await gateway.metric("llmproxy_sessions") <= 8
    for n, cached in [(79, True), (10, False)]:
        await gateway.chat(f"{n} " * 1000, headers={"X-Request-Id": "again"})
        assert bool(gateway.proxy.recorder.recent.get("again").predicted_cached) == cached


async def test_minted_ids_cannot_push_out_a_session_in_use(backend, proxy):
    gateway = await proxy(await backend(), sessions={"max_entries": 4})
    for session in ["s", *[None] * 40, "s"]:
        await gateway.chat(session=session)
    assert await gateway.metric("llmproxy_session_requests_total", result="hit") == 1


def storing(name, zipped=False):
    """A Responses server that knows only its own ids."""
    numbers = count()

    async def script(received):
        body = received.json if received.body else {}
        if name not in (body.get("previous_response_id") or ("" if body else received.target) or name):
            return await received.reply(status=404)
        response = json.dumps({"id": f"resp_{name}{next(numbers)}", "object": "response"}).encode()
        if body.get("stream"):
            return await received.stream(b'data: {"type":"response.created","response":%b}\n\n' % response)
        if zipped:
            return await received.reply(gzip.compress(response), headers={"content-encoding": "gzip"})
        return await received.reply(response)

    return script


@pytest.mark.parametrize("form", ["whole", "streamed", "gzip"])
async def test_follow_ups_reach_the_endpoint_that_holds_the_response(backend, proxy, form):
    fleet = [await backend(name, script=storing(name, form == "gzip")) for name in "XYZ"]
    gateway = await proxy(*fleet, pool={"scheduler": "round-robin"})
    previous = None
    for _ in range(5):
        body = {"model": "m", "input": "Hi", "stream": form == "streamed", "previous_response_id": previous}
        reply = await gateway.http.post("/v1/responses", json=body)
        assert reply.status == 200
        fields = json.loads((await reply.text()).removeprefix("data: "))
        previous = fields.get("response", fields)["id"]
    for method, rest in [("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]:
        assert (await gateway.http.request(method, f"/v1/responses/{previous}{rest}")).status == 200
    assert sorted(len(one.requests) for one in fleet) == [0, 0, 9]


async def test_a_follow_up_is_refused_while_its_owner_is_gone(backend, proxy):
    fleet = {name: await backend(name, script=storing(name)) for name in "XY"}
    gateway = await proxy(*fleet.values())
    made = await gateway.http.post("/v1/responses", json={"model": "m", "input": "Hi"})
    path, owner = f"/v1/responses/{(await made.json())['id']}", made.headers["X-LLMProxy-Endpoint"]
    await fleet.pop(owner).stop()
    await until_state(gateway, owner, "ejected")
    assert (await gateway.http.get(path)).status == 502
    await gateway.reload(pools={"default": pool_of(*fleet.values())})
    assert await error_of(await gateway.http.get(path)) == (404, "response_not_found")
    assert not any(one.requests for one in fleet.values())


async def spread(gateway, prompts):
    replies = await asyncio.gather(*(gateway.open_chat(prompt, stream=True) for prompt in prompts))
    return replies, Counter(reply.headers["X-LLMProxy-Endpoint"] for reply in replies)


@pytest.mark.parametrize(
    "pages",
    [
        [vllm_metrics(0), vllm_metrics(1), vllm_metrics(1)],
        [500, vllm_metrics(running=1), vllm_metrics(running=1)],
        [500, 404, "nonsense"],
    ],
    ids=["frozen gauges", "one page fails", "every page fails"],
)
async def test_a_burst_spreads_evenly_whatever_the_gauges_say(backend, proxy, pages):
    fleet = [await backend(f"e{n}", script=Held(), metrics=page) for n, page in enumerate(pages)]
    _, shares = await spread(await proxy(*fleet), [f"{n} " * 100 for n in range(100, 190)])
    assert len(shares) == 3 and max(shares.values()) <= 35


async def test_a_common_system_prompt_makes_no_hot_spot(backend, proxy):
    fleet = [await backend(name) for name in "abc"]
    gateway = await proxy(*fleet)
    system = "Be helpful. " * 1700
    await gateway.chat(system, stream=True)
    held = Held()
    for one in fleet:
        one.script = held
    prompts = [system + f"Conversation {n}. " * 200 for n in range(60)]
    replies, shares = await spread(gateway, prompts)
    assert max(shares.values()) <= 30
    held.release()
    homes = [reply.headers["X-LLMProxy-Endpoint"] for reply in replies if await reply.read()]
    later = [await gateway.served_by(prompt + "And then?", stream=True) for prompt in prompts]
    assert sum(home == now for home, now in zip(homes, later, strict=True)) >= 48


async def test_round_robin_takes_turns_for_each_model(backend, proxy):
    fleet = [await backend(name, models=["m", "n"]) for name in "ab"]
    gateway = await proxy(*fleet, pool={"scheduler": "round-robin"})
    served = Counter([(model, await gateway.served_by(model=model)) for model in "mn" * 4])
    assert list(served.values()) == [2] * 4
