"""Each problem names its cause and its cure, and goes when it is cured."""

import ssl

import pytest
import trustme

from llmproxy.fleet.problems import problems_of
from llmproxy.monitor import advice, watcher
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import Failure
from llmproxy.upstream.fetch import Page
from tests.gateway.wire import STAYS_EJECTED, hanging, resetting
from tests.support.backend import vllm_metrics
from tests.support.proxy import QUICK_POLLS
from tests.support.waiting import eventually

CACHING_OFF = vllm_metrics(extra='vllm:cache_config_info{enable_prefix_caching="False"} 1\n')
USUAL = {"id": "m", "root": "org/m", "max_model_len": 8192}


async def until_problem(gateway, name, *phrases):
    """Waits until the endpoint has just one problem, with these phrases in it."""

    def is_named():
        found = problems_of(gateway.endpoint(name))
        return len(found) == 1 and all(phrase in found[0] for phrase in phrases)

    await eventually(is_named, what=f"{name} has a problem with {phrases}")


async def until_sound(gateway):
    await eventually(lambda: not any(map(problems_of, gateway.proxy.pools[0].endpoints)))


@pytest.mark.parametrize(
    ("options", "cause", "cure"),
    [
        ({"metrics": 404}, "cannot read /metrics (status 404)", "--metrics"),
        ({"metrics": "tgi_queue_size 0\n"}, "a format that it knows", "vLLM, SGLang or llama.cpp"),
        ({"metrics": CACHING_OFF}, "Prefix caching is off", "--enable-prefix-caching"),
        ({"models": "<html>"}, "it is not a list of models", "Check the port"),
        (
            {"models": [{**USUAL, "root": "org/old"}]},
            "from 'org/old', and others from 'org/m'",
            "same weights",
        ),
        ({"models": [{**USUAL, "max_model_len": 2048}]}, "2048 tokens, and that of others is 8192", "--max-"),
    ],
    ids=["no metrics", "unknown metrics", "caching off", "no list", "weights", "context"],
)
async def test_a_server_that_works_is_named_and_keeps_its_share(
    backend, proxy, monkeypatch, options, cause, cure
):
    monkeypatch.setattr(watcher, "_MISSING_PAGE_INTERVAL", 0.05)
    a = await backend("a", **{"models": [USUAL], **options})
    others = [await backend(name, models=[USUAL]) for name in "bc"]
    gateway = await proxy(a, *others, pool={"scheduler": "round-robin"})
    await until_problem(gateway, "a", cause, cure)
    assert problems_of(gateway.endpoint("b")) == []
    assert sorted([await gateway.served_by() for _ in range(3)]) == ["a", "b", "c"]
    a.models, a.metrics = [USUAL], vllm_metrics()
    await until_sound(gateway)


async def test_only_a_server_that_shares_no_model_is_named_for_it(backend, proxy):
    adapter = {"id": "tuned", "parent": "m", "root": "/adapters/tuned"}
    lists = {"a": ["m"], "b": ["m", adapter], "c": ["other"], "d": ["other"], "e": ["mistyped"]}
    fleet = [await backend(name, models=models) for name, models in lists.items()]
    gateway = await proxy(*fleet)
    await until_problem(gateway, "e", "alone serves the model 'mistyped'", "--served-model-name")
    assert [problems_of(gateway.endpoint(name)) for name in "abcd"] == [[]] * 4
    assert await gateway.served_by(model="mistyped") == "e"


async def test_a_server_that_dies_has_that_one_problem_even_while_drained(backend, with_admin):
    a = await backend("a", metrics=CACHING_OFF)
    gateway = await with_admin(a, pool={"ejection": {"backoff": 0.05}})
    await gateway.admin.post("/api/drain?endpoint=a")
    await a.stop()
    await until_problem(gateway, "a", "It is down", "connection refused", "Start the server")
    [shown] = (await (await gateway.admin.get("/api/endpoints")).json())["endpoints"]
    assert (shown["state"], shown["health"], shown["misconfigured"]) == ("draining", "ejected", False)
    a.metrics = vllm_metrics()
    await a.start()
    await until_sound(gateway)


@pytest.mark.parametrize(
    ("health", "words"), [(503, "if it is loading"), (308, "redirects"), (hanging, "/health gave no reply")]
)
async def test_a_failed_probe_is_explained(backend, proxy, health, words):
    gateway = await proxy(await backend(health=health), pool={"monitor": {**QUICK_POLLS, "timeout": 0.3}})
    await until_problem(gateway, "a", "not ready yet", words)


async def test_an_ejection_for_failed_requests_is_explained(backend, proxy):
    gateway = await proxy(await backend(script=resetting), pool={"ejection": STAYS_EJECTED})
    for _ in range(3):
        await gateway.chat()
    await until_problem(gateway, "a", "It was ejected (the connection was closed", "server's own log")


@pytest.mark.parametrize(
    ("certified", "scheme", "pool", "cure"),
    [
        ("127.0.0.1", "https", {}, "Set the pool's `ca`"),
        ("x.example", "https", {"ca": "ca.pem"}, "a name in its URL that the certificate has"),
        ("127.0.0.1", "http", {}, "begin the URL with https://"),
        (None, "https", {}, "begin the URL with http://"),
    ],
)
async def test_a_mistake_with_tls_is_explained(backend, proxy, tmp_path, certified, scheme, pool, cure):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(certified or "unused").configure_cert(serving)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    a = await backend(tls=serving if certified else None)
    a.url = f"{scheme}://127.0.0.1:{a.port}"
    await until_problem(await proxy(a, pool=pool), "a", cure)


@pytest.mark.parametrize(
    "detail",
    [
        "Name or service not known",
        "Temporary failure in name resolution",
        "nodename nor servname provided, or not known",
        "No address associated with hostname",
    ],
)
def test_each_resolvers_words_for_an_unknown_name_are_understood(detail):
    page = Page(0, b"", Failure.UNREACHABLE, detail)
    assert "does not resolve" in advice.down(EndpointSpec("gpu", 80, "gpu"), "/health", page, was_ready=False)


async def test_a_pool_that_is_scaled_to_zero_has_no_problem(backend, proxy):
    a = await backend()
    await a.stop()
    gateway = await proxy(a, pool={"pre_schedule": "scale-from-zero"})
    assert (gateway.endpoint("a").state, problems_of(gateway.endpoint("a"))) == ("starting", [])
