import pytest

from llmproxy.protocol.engine_metrics import parse_engine_metrics
from tests.support.backend import vllm_metrics
from tests.support.waiting import eventually


def sglang(name, *samples):
    return "".join(f'sglang:{name}{{model_name="m",{labels}}} {value}\n' for labels, value in samples)


@pytest.mark.parametrize(
    ("samples", "total"),
    [
        ([('priority=""', 7), ('priority="0"', 4), ('priority="5"', 3)], 7),
        ([('priority="0"', 4), ('priority="5"', 3)], 7),
        ([(f'tp_rank="{n}",moe_ep_rank="{n}"', 7) for n in range(4)], 7),
        ([('pp_rank="0"', 7), ('pp_rank="1"', 6)], 7),
        ([(f'dp_rank="{n // 2}",tp_rank="{n}"', 3 + n // 2) for n in range(4)], 7),
        ([(f'dp_rank="{n}",priority="{priority}"', 3 + n) for n in (0, 1) for priority in ("", 1)], 7),
    ],
)
def test_a_quantity_counts_once_however_often_the_page_repeats_it(samples, total):
    names = ("num_queue_reqs", "num_running_reqs", "max_total_num_tokens")
    found = parse_engine_metrics("".join(sglang(name, *samples) for name in names).encode())
    assert (found.waiting, found.running, found.kv_tokens, found.ranks) == (total, total, total, {})


def test_a_counter_by_priority_has_no_total_among_its_parts():
    page = sglang("num_queue_reqs", ('priority=""', 0))
    page += sglang("prompt_tokens_total", ('priority=""', 10), ('priority="5"', 20))
    assert parse_engine_metrics(page.encode()).work == 30


def redirect(location):
    return lambda received: received.reply(status=307, headers={"location": location})


@pytest.mark.parametrize("location", ["/metrics/", "metrics/", "{url}/metrics/"])
async def test_a_redirect_within_the_server_is_followed(backend, proxy, location):
    a = await backend("a")
    a.metrics = redirect(location.format(url=a.url))
    a.pages["/metrics/"] = vllm_metrics(waiting=40)
    assert (await proxy(a)).endpoint("a").metrics.waiting == 40


@pytest.mark.parametrize("location", ["{other}/metrics", "/metrics", "http://[bad", ""])
async def test_a_redirect_elsewhere_or_in_a_circle_is_not(backend, proxy, location):
    other = await backend("other")
    a = await backend("a", metrics=redirect(location.format(other=other.url)))
    gateway = await proxy(a)
    await eventually(lambda: gateway.endpoint("a").scrape_errors)
    assert (gateway.endpoint("a").metrics, other.polls) == (None, [])


async def test_the_aliases_of_llamacpp_are_routed(backend, proxy):
    a = await backend("a", models=[{"id": "smol", "aliases": ["smol", "tiny"], "owned_by": "llamacpp"}])
    gateway = await proxy(a, await backend("b"))
    assert await gateway.served_by(model="tiny") == "a"
    assert a.requests[0].json["model"] == "tiny"


async def test_a_base_with_an_adapter_is_routed_only_to_sglang(backend, proxy):
    a = await backend("a", models=[{"id": "s3://m", "owned_by": "sglang"}])
    b = await backend("b", models=[{"id": "s3://m", "owned_by": "vllm"}, "v"])
    gateway = await proxy(a, b)
    assert {await gateway.served_by(str(n), model="s3://m:sql:v2") for n in range(6)} == {"a"}
    assert [(await gateway.chat(model=name)).status for name in ("v:sql", "s3://m:", "sql")] == [404] * 3


async def test_a_pool_can_take_unlisted_names(backend, proxy):
    a = await backend("a", models=["m", {"id": "loaded", "parent": "m"}])
    b, c = await backend("b"), await backend("c", models=["other"])
    gateway = await proxy(a, b, c, pool={"accept_unlisted": True, "scheduler": "round-robin"})

    async def servers_of(model):
        return {await gateway.served_by(model=model) for _ in range(3)}

    assert await servers_of("new") == {"a", "b", "c"}
    assert await servers_of("loaded") == {"a", "b"}
    assert await servers_of("other") == {"c"}
    assert await gateway.metric("llmproxy_requests_total", model="(unlisted)") == 3
