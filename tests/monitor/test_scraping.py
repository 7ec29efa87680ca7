"""What the proxy reads from its endpoints, and how it follows their coming and going."""

import os

import pytest

from tests.gateway.wire import Held, hanging, parse_reply, until_state
from tests.support.backend import DONE, Backend, vllm_metrics
from tests.support.dns import mock_dns
from tests.support.recordings import RECORDINGS
from tests.support.waiting import eventually

QUEUE = "vllm:num_requests_waiting 2\nvllm:num_requests_running 1\n"
OLD, NEW = "vllm:gpu_cache_usage_perc 0.5\n", "vllm:kv_cache_usage_perc 0.5\n"
ENGINES = [vllm_metrics(40, 1, 0.9), vllm_metrics(0, 0, 0.7).replace('"0"', '"1"')]
PAGES = {
    "old name": (QUEUE + OLD, 2, 0.5),
    "new name": (QUEUE + NEW, 2, 0.5),
    "both names": (QUEUE + OLD + NEW, 2, 0.5),
    "two engines": ("".join(ENGINES), 40, 0.8),
    "two engines, swapped": ("".join(reversed(ENGINES)), 40, 0.8),
    "sglang": ("sglang:num_queue_reqs 3\nsglang:num_running_reqs 1\nsglang:token_usage 0.25\n", 3, 0.25),
    "llama.cpp": ("llamacpp:requests_deferred 4\nllamacpp:requests_processing 1\n", 4, 0),
}


@pytest.mark.parametrize("case", PAGES)
async def test_gauges_are_read(backend, proxy, case):
    page, waiting, kv_use = PAGES[case]
    gateway = await proxy(await backend(metrics=page))
    await gateway.until_metric("llmproxy_endpoint_waiting_requests", waiting)
    assert await gateway.metric("llmproxy_endpoint_kv_use_ratio") == pytest.approx(kv_use)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
async def test_recorded_pages_are_read(backend, proxy, engine):
    async def page(name):
        return (await parse_reply((RECORDINGS / engine / f"{name}.http").read_bytes())).body

    gateway = await proxy(await backend(metrics=await page("metrics_busy"), models=await page("models")))
    assert (await eventually(lambda: gateway.endpoint("a").metrics)).running > 0
    assert [(await gateway.chat(model=model)).status for model in ("smol", "m")] == [200, 404]


async def test_the_queue_of_every_engine_counts_where_the_server_chooses_the_rank(backend, proxy):
    a, b = await backend("a", metrics=PAGES["two engines"][0]), await backend("b", metrics=vllm_metrics(5))
    gateway = await proxy(a, b)
    for n in range(10):
        await gateway.http.post("/v1/responses", json={"model": "m", "input": str(n)})
    assert (len(a.requests), len(b.requests)) == (0, 10)


@pytest.mark.parametrize(
    ("page", "warning"), [(QUEUE, "no gauge of KV"), (404, "cannot read /metrics"), (hanging, "no reply in")]
)
async def test_a_poor_metrics_page_is_reported_and_stops_nothing(backend, proxy, page, warning):
    a = await backend()
    gateway = await proxy(a, pool={"monitor": {"metrics": "30ms", "timeout": 1}})
    a.metrics = page
    await eventually(lambda: warning in gateway.log)
    assert (await gateway.served_by(), await gateway.metric("llmproxy_ready_endpoints")) == ("a", 1)


async def test_old_gauges_are_forgotten(backend, proxy):
    a = await backend(metrics=vllm_metrics(9))
    gateway = await proxy(a)
    await gateway.until_metric("llmproxy_endpoint_waiting_requests", 9)
    a.metrics = 500
    await gateway.until_metric("llmproxy_endpoint_waiting_requests", 0)


async def test_a_sleeping_engine_gets_no_work(backend, proxy):
    a = await backend("a", metrics=vllm_metrics(extra='vllm:engine_sleep_state{sleep_state="awake"} 0\n'))
    gateway = await proxy(a, await backend("b"))
    await until_state(gateway, "a", "asleep")
    assert {await gateway.served_by(str(n)) for n in range(10)} == {"b"}


async def until_members(gateway, *fleet):
    """By the series on `/metrics`, so those of an endpoint that left must be gone."""

    async def reached():
        named = {sample.labels.get("endpoint") for sample in await gateway.samples()} - {None, ""}
        ready = await gateway.metric("llmproxy_ready_endpoints")
        return named == {one.url.removeprefix("http://") for one in fleet} and ready == len(fleet)

    await eventually(reached)


async def test_config_map_swaps_apply_and_a_broken_file_does_not(backend, proxy, tmp_path):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "list").write_text(text.ljust(40))
        os.utime(tmp_path / version / "list", (1, 1))
        (tmp_path / "..next").symlink_to(version)
        (tmp_path / "..next").replace(tmp_path / "..data")

    fleet = [await backend(name) for name in "abc"]
    publish("first", fleet[0].url)
    (tmp_path / "list").symlink_to("..data/list")
    gateway = await proxy(pool={"discovery": [{"type": "file", "path": "list", "refresh": "30ms"}]})
    for one in fleet:
        publish(one.name, one.url)
        await until_members(gateway, one)
        await gateway.served_by()
    publish("broken", "[{")
    await eventually(lambda: gateway.metric("llmproxy_discovery_errors_total"))
    await gateway.served_by()
    assert [len(one.requests) for one in fleet] == [1, 1, 2]


@pytest.fixture
async def replicas():
    """Three back ends on one port, each at a loopback address of its own."""
    started = []
    try:
        for number in (1, 2, 3):
            one = Backend(f"127.0.0.{number}")
            one.port = started[0].port if started else 0
            started.append(await one.start(one.name))
    except OSError:
        pytest.skip("there is only one loopback address")
    else:
        yield started
    finally:
        for one in started:
            await one.stop()


async def test_traffic_follows_dns_despite_warm_sockets_and_outlives_its_failure(replicas, proxy):
    (a, b, c), key = replicas, ("vllm.test.", "A")
    async with mock_dns() as dns:
        dns.records[key] = [a.name, b.name]
        source = {
            "type": "dns",
            "name": key[0],
            "port": a.port,
            "refresh": 0.05,
            "nameservers": [dns.address],
        }
        gateway = await proxy(pool={"discovery": [source], "scheduler": "round-robin"})
        for _ in range(4):
            await gateway.served_by()
        a.script = held = Held()
        streams = [await gateway.open_chat(stream=True) for _ in range(2)]
        dns.records[key] = [b.name, c.name]
        await until_state(gateway, f"{a.name}:{a.port}", "draining")
        held.release()
        assert all([(await reply.read()).endswith(DONE) for reply in streams])
        await until_members(gateway, b, c)
        dns.faults[key] = "SERVFAIL"
        await eventually(lambda: gateway.metric("llmproxy_discovery_errors_total"))
        for _ in range(4):
            await gateway.served_by()
    assert [len(one.requests) for one in replicas] == [3, 5, 2]
