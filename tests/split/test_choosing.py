"""Whether a request is split, and between which servers."""

import asyncio

import pytest

from llmproxy.app.summary import summarize
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource
from llmproxy.fleet.health import State
from tests.split.rig import PREFILL_HEADER, cold, member, prefill, results, split_pool
from tests.support.backend import vllm_metrics
from tests.support.proxy import chat_body, pool_of, write_config
from tests.support.waiting import eventually


async def prefilled_by(running, text=None, **options):
    reply = await running.chat(text or cold(), **options)
    assert reply.status == 200
    return reply.headers.get(PREFILL_HEADER)


async def test_short_and_warm_prompts_go_whole(pair):
    running, p, _ = await pair()
    text = cold()
    assert await prefilled_by(running, "Hi") is None
    assert await prefilled_by(running, text) == "p"
    assert await prefilled_by(running, text + " and a little more") is None
    assert await prefilled_by(running, text + cold()) == "p"
    assert len(p.requests) == 2
    assert await results(running) == {"short": 2, "split": 2}


async def test_a_prompt_is_not_warm_while_its_prefill_is_still_running(pair):
    go_on = asyncio.Event()

    async def slow(received):
        await go_on.wait()
        await prefill(received)

    running, p, d = await pair(slow)
    text = cold()
    burst = asyncio.gather(*(prefilled_by(running, f"{text} question {number}") for number in range(3)))
    await eventually(lambda: len(p.requests) + len(d.requests) == 3)
    assert running.endpoint("d").prefill.tokens == 0
    go_on.set()
    assert await burst == ["p"] * 3


async def test_the_nearest_prefill_server_goes_first_until_it_is_saturated_or_down(backend, proxy):
    home = {"host": "h", "rack": "r", "zone": "z", "region": "g"}
    servers = {name: await backend(name, script=prefill) for name in (*home, "far")}
    members = [
        member(server, "prefill", **dict(list(home.items())[index:]))
        for index, server in enumerate(servers.values())
    ]
    running = await proxy(pools={"default": split_pool(member(await backend("d"), **home), *members)})
    for name in home:
        # The client's own place has no say in this.
        assert {await prefilled_by(running, headers={"X-Topology-Key": "far"}) for _ in range(4)} == {name}
        endpoint = running.endpoint(name)
        if name in ("host", "zone"):
            servers[name].metrics = vllm_metrics(waiting=50)
        else:
            await servers[name].stop()
        await eventually(lambda endpoint=endpoint: endpoint.saturated or endpoint.state is State.EJECTED)
    assert await prefilled_by(running) == "far"


async def test_a_rack_of_the_same_name_in_another_zone_is_not_near(backend, proxy):
    namesake = member(await backend("namesake", script=prefill), "prefill", zone="far", rack="a")
    neighbour = member(await backend("neighbour", script=prefill), "prefill", zone="here", rack="b")
    decode = member(await backend("d"), zone="here", rack="a")
    running = await proxy(pools={"default": split_pool(namesake, neighbour, decode)})
    assert {await prefilled_by(running) for _ in range(4)} == {"neighbour"}


async def test_among_the_nearest_the_cache_decides_and_sessions_stay_with_the_decode_server(backend, proxy):
    prefills = [member(await backend(f"p{number}", script=prefill), "prefill") for number in range(4)]
    decodes = [member(await backend(f"d{number}"), "decode") for number in range(4)]
    running = await proxy(pools={"default": split_pool(*prefills, *decodes)})
    text, pairs = "", set()
    for _ in range(6):
        text += cold()
        reply = await running.chat(text, session="s")
        pairs.add((reply.headers[PREFILL_HEADER], reply.headers["X-LLMProxy-Endpoint"]))
    assert len(pairs) == 1


async def test_the_second_pass_has_a_scheduler_of_its_own(backend, proxy):
    prefills = [member(await backend(name, script=prefill), "prefill") for name in "ab"]
    pool = split_pool(*prefills, member(await backend("d")), scheduler="round-robin", min_uncached=0)
    running = await proxy(pools={"default": pool})
    text = cold()
    assert "".join([await prefilled_by(running, text) for _ in range(4)]) in ("abab", "baba")


@pytest.mark.parametrize(
    ("role", "decodes", "prefills"),
    [
        ("prefill", False, True),
        (" Prefill", False, True),
        ("decode", True, False),
        (None, True, False),
        ("prefill-decode", True, True),
        ("both", True, True),
        ("encode", False, False),
        ("prefil", False, False),
    ],
)
async def test_what_each_role_is_sent(backend, proxy, role, decodes, prefills):
    server, other = await backend("server", script=prefill), await backend("other")
    pool = split_pool(member(server, role), member(other, "decode"), pool={"scheduler": "round-robin"})
    running = await proxy(pools={"default": pool})
    replies = [(await running.chat(cold())).headers for _ in range(2)]
    assert any(headers["X-LLMProxy-Endpoint"] == "server" for headers in replies) is decodes
    assert any(headers.get(PREFILL_HEADER) == "server" for headers in replies) is prefills
    assert all(headers.get(PREFILL_HEADER) != headers["X-LLMProxy-Endpoint"] for headers in replies)


async def test_prefill_servers_alone_serve_nothing(backend, proxy):
    p, spare = await backend("p"), await backend("spare", models=["small"])
    models = {"chat": {"pool": "default", "targets": [{"name": "m"}], "fallbacks": [{"name": "small"}]}}
    pools = {"default": split_pool(member(p, "prefill")), "spare": pool_of(spare)}
    running = await proxy(pools=pools, models=models)
    for path in ("/v1/chat/completions", "/v1/embeddings", "/tokenize"):
        reply = await running.http.post(path, json=chat_body(cold()))
        assert reply.status == 503
        assert "it has no decode endpoints" in await reply.text()
    assert await running.served_by(model="chat") == "spare"
    assert not p.requests


async def test_a_prefill_server_is_no_last_resort(pair):
    running, p, d = await pair()
    await d.stop()
    await eventually(lambda: running.endpoint("d").state is State.EJECTED)
    assert (await running.chat()).status == 502
    assert (await running.chat(cold())).status == 502
    assert not p.requests, "no prefill is spent on a decode server that is known to be down"


async def test_servers_with_other_weights_are_not_paired(backend, proxy):
    p = await backend("p", script=prefill, models=[{"id": "m", "root": "/new"}])
    d = await backend("d", models=[{"id": "m", "root": "/old"}])
    running = await proxy(pools={"default": split_pool(member(p, "prefill"), member(d))})
    assert await prefilled_by(running) is None
    assert await results(running) == {"no_endpoint": 1}


async def test_roles_follow_a_file_and_a_reload(backend, proxy, tmp_path):
    a, b = await backend("a", script=prefill), await backend("b", script=prefill)
    listing = tmp_path / "servers.yaml"

    def write(prefill_url, decode_url):
        listing.write_text(
            f"- {{url: '{prefill_url}', labels: {{llm-d.ai/role: prefill}}}}\n- {decode_url}\n"
        )

    async def plain_requests_go_to(*servers):
        return {await running.served_by() for _ in range(2)} == {f"127.0.0.1:{each.port}" for each in servers}

    write(a.url, b.url)
    plain = {"discovery": [{"type": "file", "path": str(listing)}], "scheduler": "round-robin"}
    running = await proxy(pools={"default": plain})
    assert await plain_requests_go_to(a, b)
    await running.reload(pools={"default": {**plain, "split": {"min_uncached": 200}}})
    assert await plain_requests_go_to(b)
    assert await prefilled_by(running) == f"127.0.0.1:{a.port}"
    write(b.url, a.url)
    await eventually(lambda: plain_requests_go_to(a))
    await running.reload(pools={"default": plain})
    assert await plain_requests_go_to(a, b)
    assert await prefilled_by(running) is None


async def test_the_header_is_hidden_with_the_endpoints(pair):
    running, p, _ = await pair(expose={"endpoint_header": False})
    assert await prefilled_by(running) is None
    assert p.requests


async def test_explain_shows_both_picks_or_why_there_is_one(backend, with_admin, llmproxy):
    near, far = await backend("near", script=prefill), await backend("far", script=prefill)
    members = (
        member(near, "prefill", rack=1),
        member(far, "prefill", rack=2),
        member(await backend("d"), rack=1),
    )
    running = await with_admin(pools={"default": split_pool(*members)})
    planned = await (await running.admin.post("/api/explain", json=chat_body(cold()))).json()
    assert (planned["endpoint"], planned["prefill_endpoint"], planned["split"]) == ("d", "near", "split")
    assert not near.requests

    await running.chat(cold(), headers={"X-Request-Id": "long"})
    await running.chat(headers={"X-Request-Id": "short"})

    decision = await (await running.admin.get("/api/decisions/long")).json()
    assert [(each["leg"], each["endpoint"]) for each in decision["attempts"]] == [
        ("decode", "d"),
        ("prefill", "near"),
    ]
    assert decision["retries"] == 0
    _, text = await llmproxy("explain", "long", "--admin", running.admin_url)
    assert ["Prefill", "near"] in [line.split() for line in text.splitlines()]
    assert "Attempt 1 (prefill)" in text
    assert "removed by nearest" in text
    _, text = await llmproxy("explain", "short", "--admin", running.admin_url)
    assert "split.min_uncached is 200" in text


def test_check_warns_of_labels_that_cannot_be_used(tmp_path):
    entry = {"url": "http://gpu-1:8000", "labels": {"llm-d.ai/role": "prefil", "bootstrap-port": "http"}}
    text = summarize(ConfigSource(write_config(tmp_path / "c.yaml", pools={"default": split_pool(entry)})))
    assert "split: nixl, from 200 uncached tokens" in text
    assert "its label llm-d.ai/role is 'prefil'" in text
    assert "'http' is not a port" in text


def test_check_warns_of_a_pool_that_would_send_whole_requests_to_the_wrong_servers(tmp_path):
    pool = split_pool({"url": "http://gpu-1:8000", "labels": {"llm-d.ai/role": "prefill"}}) | {"split": None}
    assert "its pool has no `split`" in summarize(
        ConfigSource(write_config(tmp_path / "c.yaml", pools={"default": pool}))
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"connector": "nixel"}, "split.connector"),
        ({"scheduler": {"scorers": ["nope"]}}, "split.scheduler.scorers"),
        ({"pool": {"external": True}}, "cannot be split"),
    ],
)
def test_a_mistake_in_split_is_named(tmp_path, keys, words):
    path = write_config(tmp_path / "c.yaml", pools={"default": split_pool("http://gpu-1:8000", **keys)})
    with pytest.raises(ConfigError, match=words):
        summarize(ConfigSource(path))
