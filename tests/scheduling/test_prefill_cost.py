"""The default scorer: its rule without I/O, then what it does to real requests."""

from collections import Counter

import pytest

from llmproxy.config.schema import PoolConfig
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.topology import TopologyExtractor
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.model_list import ListedModel
from llmproxy.protocol.prompt import hash_blocks
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scorers.prefill_cost import PrefillCost
from tests.support.backend import vllm_metrics
from tests.support.waiting import eventually

SYSTEM = b"s" * 20_000


@pytest.fixture
def pool():
    pool = Pool("p", PoolConfig(discovery=("static",)))
    pool.set_members([EndpointSpec(name, 1, name) for name in "abc"], TopologyExtractor())
    return pool


def request(pool, *messages, model="m"):
    tokens = sum(map(len, messages)) // 4 + 1
    return Request(pool, model, prompt_tokens=tokens, blocks=hash_blocks(messages)[::-1], now=1)


def scores(pool, *messages, **options):
    return dict(
        zip("abc", PrefillCost().score(request(pool, *messages, **options), pool.endpoints), strict=True)
    )


def best(pool, *messages, **options):
    return "".join(name for name, score in scores(pool, *messages, **options).items() if score == 1)


def send(pool, name, *messages, first_token=True):
    sent = request(pool, *messages)
    sent.stream = True
    lease = Lease(pool, pool.by_name[name], sent, now=1)
    if first_token:
        lease.first_token(now=1 + (sent.prompt_tokens - lease.cached_tokens) * 50e-6)
    return lease


def scrape(pool, **metrics):
    for name, endpoint in pool.by_name.items():
        endpoint.record_scrape(EngineMetrics(**metrics.get(name, {})), now=1)


def test_idle_and_equally_cold_endpoints_tie(pool):
    assert best(pool, SYSTEM) == "abc"


def test_a_few_cached_tokens_decide_nothing(pool):
    send(pool, "a", b"You are a helpful assistant.", b"Hi").release()
    assert best(pool, b"You are a helpful assistant.", b"Hi") == "abc"


def test_a_short_common_prefix_is_soon_copied_even_when_all_are_idle(pool):
    for number in range(20):
        send(pool, "a", b"s" * 400, b"%d" % number).release()
    assert best(pool, b"s" * 400, b"new") == "abc"


def test_a_long_document_stays_put_while_its_endpoint_is_not_busier(pool):
    for number in range(40):
        send(pool, "a", SYSTEM, b"%d" % number).release()
    assert best(pool, SYSTEM, b"new") == "a"


def test_an_endpoint_without_metrics_is_taken_for_a_typical_one(pool):
    for name in "bc":
        pool.by_name[name].record_scrape(EngineMetrics(running=2, waiting=1, kv_use=0.9), now=1)
    assert best(pool, SYSTEM) == "abc"


def test_a_warm_cache_outweighs_some_load(pool):
    send(pool, "a", SYSTEM).release()
    for number in range(5):
        send(pool, "a", b"%d" % number)
    assert best(pool, SYSTEM, b"u" * 400) == "a"


def test_a_long_prefill_queue_outweighs_a_warm_cache_until_its_first_token(pool):
    send(pool, "a", SYSTEM).release()
    long = send(pool, "a", b"x" * 200_000, first_token=False)
    assert best(pool, SYSTEM, b"u") == "bc"
    long.first_token(now=3.5)
    assert best(pool, SYSTEM, b"u") == "a"


def test_a_fully_cached_prompt_still_goes_by_load(pool):
    for name in "abc":
        send(pool, name, SYSTEM).release()
    send(pool, "a", b"other")
    assert scores(pool, SYSTEM) == pytest.approx({"a": 0.5, "b": 1, "c": 1}, abs=0.01)


@pytest.mark.parametrize(("at_once", "first_token"), [(60, True), (60, False), (12, True)])
def test_a_popular_system_prompt_spreads_and_later_turns_stay_put(pool, at_once, first_token):
    send(pool, "a", SYSTEM).release()
    homes, leases = [], []
    for number in range(60):
        if number >= at_once:
            leases[number - at_once].release()
        homes.append(best(pool, SYSTEM, b"question %d" % number)[-1])
        leases.append(send(pool, homes[-1], SYSTEM, b"question %d" % number, first_token=first_token))
    assert max(Counter(homes).values()) <= 30
    for lease in leases:
        lease.release()
    assert [best(pool, SYSTEM, b"question %d" % n, b"answer", b"more") for n in range(60)] == homes


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"a": {"running": 3}}, "bc"),
        ({"a": {"waiting": 2}, "b": {"running": 3}, "c": {"running": 9}}, "b"),
        ({"a": {"kv_use": 0.95}, "b": {"kv_use": 0.7}}, "bc"),
    ],
    ids=["outside load", "outside prompts still to compute", "a nearly full KV cache"],
)
def test_gauges(pool, metrics, expected):
    scrape(pool, **metrics)
    assert best(pool, SYSTEM) == expected


def test_our_own_requests_are_not_counted_again_from_a_late_gauge(pool):
    leases = [send(pool, "a", b"%d" % number) for number in range(3)]
    scrape(pool, a={"running": 3})
    assert scores(pool, SYSTEM)["a"] == 0.25
    for lease in leases:
        lease.release()
    scrape(pool, a={"running": 3})
    assert best(pool, SYSTEM) == "abc"


def test_an_adapter_goes_where_it_runs_and_last_where_no_slot_is_free(pool):
    pool.models = {"lora": ListedModel("m", None, {}), "m": ListedModel(None, None, {})}
    slots = {"max_adapters": 1}
    scrape(
        pool,
        a={**slots, "running_adapters": frozenset({"lora"})},
        b=slots,
        c={**slots, "running_adapters": frozenset({"other"})},
    )
    found = scores(pool, b"Hi", model="lora")
    assert found["a"] > found["b"] > found["c"]
    assert best(pool, b"Hi", model="m") == "abc"


def test_a_slow_endpoint_gets_less(pool):
    for now, (name, seconds) in enumerate(zip("abc" * 5, (5, 5, 20) * 5, strict=True), 1):
        pool.by_name[name].prefill.pace.observe(seconds, 100_000, now)
    assert scores(pool, SYSTEM)["c"] < 0.5


async def test_a_conversation_stays_on_its_cache_with_no_session(backend, proxy):
    gateway = await proxy(*[await backend(name) for name in "abc"])
    first_turns = []
    for number in range(30):
        messages, served = [], set()
        for turn in range(3):
            messages.append({"role": "user", "content": f"conversation {number}, turn {turn}. " * 20})
            served.add(await gateway.served_by(messages=messages, temperature=turn))
            messages.append({"role": "assistant", "content": "Hello!"})
        assert len(served) == 1
        first_turns += served
    assert set(first_turns) == set("abc")


@pytest.mark.parametrize("sign", ["process_start_time_seconds {}\n", "vllm:prompt_tokens_total {}\n"])
async def test_a_restarted_engine_is_cold(backend, proxy, sign):
    a = await backend(metrics=vllm_metrics(extra=sign.format(5000)))
    gateway = await proxy(a)
    await gateway.chat("x" * 2000)
    assert gateway.endpoint("a").prefixes.size > 2000
    a.metrics = vllm_metrics(extra=sign.format(10))
    await eventually(lambda: gateway.endpoint("a").prefixes.size == 0)


@pytest.mark.parametrize(("caching", "least", "most"), [("True", 3000, 4096), ("False", 0, 0)])
async def test_the_index_is_as_large_as_the_engine_says(backend, proxy, caching, least, most):
    labels = f'block_size="16",num_gpu_blocks="64",enable_prefix_caching="{caching}"'
    gateway = await proxy(
        await backend(metrics=vllm_metrics(extra=f"vllm:cache_config_info{{{labels}}} 1\n"))
    )
    for number in range(20):
        await gateway.chat(f"{number}" * 1000)
    assert least <= gateway.endpoint("a").prefixes.size <= most


async def test_token_length_is_learned_from_text_but_not_from_images(backend, proxy):
    async def count(received):
        await received.reply({"usage": {"prompt_tokens": 10_000, "completion_tokens": 1}})

    gateway = await proxy(await backend(script=count))
    length = gateway.proxy.pools[0].token_length
    await gateway.chat(
        [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500_000}}]
    )
    assert length.bytes_per_token == 4
    for _ in range(40):
        await gateway.chat("x" * 20_000)
    await eventually(lambda: length.bytes_per_token == pytest.approx(2, rel=0.05))


async def test_a_long_prompt_goes_to_a_long_context_and_is_never_refused(backend, proxy):
    short = await backend("short", models=[{"id": "m", "max_model_len": 1000}])
    long = await backend("long", models=[{"id": "m", "max_model_len": 8000}])
    gateway = await proxy(short, long)
    assert {await gateway.served_by(f"{n}" * size) for n in range(10) for size in (8000, 80_000)} == {"long"}
    assert {await gateway.served_by(f"{n}", max_tokens=2000) for n in range(10)} == {"long"}
    assert {await gateway.served_by(f"short {n}") for n in range(40)} == {"short", "long"}
