"""Plugins from another package, installed as pip would leave it."""

import importlib
import sys

import pytest

from llmproxy.config.errors import ConfigError
from llmproxy.plugins import Refused
from tests.support.fleet import plugin
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually

PACKAGE = """
from llmproxy.plugins import Duration, Refused, scores_from_costs

events = []


class Hooks:
    async def start(self, pool):
        events.append((type(self).__name__, "start", pool.name))

    async def close(self):
        events.append((type(self).__name__, "close", None))

    def picked(self, request, endpoint):
        events.append((type(self).__name__, "picked", endpoint.name))

    def scraped(self, endpoint):
        events.append((type(self).__name__, "scraped", endpoint.metrics.waiting))


class Price(Hooks):
    def extract(self, spec):
        return {"price": str("abcd".index(spec.name) + 1)}


class Without(Hooks):
    def __init__(self, name: str, wait: Duration = 1):
        self.name, self.wait = name, wait

    async def candidates(self, request):
        if request.headers.get("x-closed"):
            raise Refused(503, "closed", "Closed for the night.", retry_after=60)
        return [endpoint for endpoint in request.pool.serving(request.model) if endpoint.name != self.name]


class AtLeast(Hooks):
    def __init__(self, price=0):
        self.price = price

    def filter(self, request, candidates):
        return [endpoint for endpoint in candidates if int(endpoint.attributes["price"]) >= self.price]


class Cheapest(Hooks):
    def score(self, request, candidates):
        return scores_from_costs([int(endpoint.attributes["price"]) for endpoint in candidates])


class Broken:
    def fail(self, *arguments):
        raise RuntimeError("out of order")

    score = filter = extract = candidates = fail


class BrokenHooks:
    def score(self, request, candidates):
        return None

    start = close = picked = scraped = Broken.fail
"""
CLASSES = ("Price", "Without", "AtLeast", "Cheapest")


@pytest.fixture
def acme(tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/routing.py").write_text(PACKAGE)
    (metadata := tmp_path / "acme-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    entries = "".join(f"acme-{name.lower()} = acme.routing:{name}\n" for name in CLASSES)
    (metadata / "entry_points.txt").write_text(f"[llmproxy.plugins]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("acme.routing")
    del sys.modules["acme"], sys.modules["acme.routing"]


def all_four(type_of="acme.routing:{}".format, price=2):
    nested = {"type": "branch", "when": {"type": type_of("AtLeast"), "price": price}}
    return {
        "extractors": ["topology", type_of("Price")],
        "pre_schedule": {"type": type_of("Without"), "name": "b"},
        "scheduler": {"filters": [nested], "scorers": [{"type": type_of("Cheapest"), "weight": 2}]},
    }


def saw(acme, hook):
    return sorted((name, detail) for name, event, detail in acme.events if event == hook)


@pytest.mark.parametrize(
    "type_of", [lambda name: f"acme-{name.lower()}", "acme.routing:{}".format], ids=["entry point", "path"]
)
async def test_all_four_contracts_and_their_hooks(acme, backend, proxy, type_of):
    gateway = await proxy(*[await backend(name) for name in "abcd"], pool=all_four(type_of))
    assert saw(acme, "start") == [(name, "default") for name in sorted(CLASSES)]
    assert [await gateway.served_by() for _ in range(5)] == ["c"] * 5
    assert saw(acme, "picked") == sorted([(name, "c") for name in CLASSES] * 5)
    await eventually(lambda: set(saw(acme, "scraped")) == {(name, 0) for name in CLASSES})
    refusal = await gateway.chat(headers={"X-Closed": "1"})
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "60")
    assert (await refusal.json())["error"]["message"] == "Closed for the night."


async def test_a_reload_replaces_only_the_parts_that_changed(acme, backend, proxy):
    backends = [await backend(name) for name in "abcd"]
    gateway = await proxy(*backends, pool=all_four())
    acme.events.clear()
    await gateway.reload(pools={"default": pool_of(*backends, **all_four(price=4))})
    assert await gateway.served_by() == "d"
    assert [name for name, _ in saw(acme, "start")] == ["AtLeast", "Cheapest"]
    assert [name for name, _ in saw(acme, "close")] == ["AtLeast", "Cheapest"]


async def test_the_command_closes_plugins_when_it_stops(acme, backend, serve, tmp_path):
    with (tmp_path / "acme/routing.py").open("a") as module:
        module.write("import atexit, sys\natexit.register(lambda: print(events[-4:], file=sys.stderr))\n")
    pools = {"default": pool_of(await backend("a"), **all_four(lambda name: f"acme-{name.lower()}"))}
    path = write_config(tmp_path / "llmproxy.yaml", pools=pools, timeouts={"grace": 0})
    gateway = await serve("--config", path, env={"PYTHONPATH": str(tmp_path)})
    assert await gateway.served_by() == "a"
    gateway.process.terminate()
    assert await gateway.process.wait() == 0
    assert all(f"('{name}', 'close', None)" in gateway.log for name in CLASSES)


async def test_a_raising_scorer_is_skipped_counted_and_logged(acme, backend, proxy):
    scheduler = {"scorers": ["acme.routing:Broken", "acme-cheapest"]}
    pool = {"extractors": ["acme-price"], "scheduler": scheduler}
    gateway = await proxy(await backend("a"), await backend("b"), pool=pool)
    assert [await gateway.served_by() for _ in range(5)] == ["a"] * 5
    assert await gateway.metric("llmproxy_plugin_errors_total") == 5
    await eventually(
        lambda: "The plugin acme.routing:Broken failed: RuntimeError('out of order')" in gateway.log
    )


@pytest.mark.parametrize(
    ("pool", "status"),
    [
        ({"extractors": ["acme.routing:Broken"]}, 200),
        ({"scheduler": {"scorers": ["acme.routing:BrokenHooks"]}}, 200),
        ({"scheduler": {"filters": ["acme.routing:Broken"]}}, 500),
        ({"pre_schedule": "acme.routing:Broken"}, 500),
    ],
    ids=["extractor", "hooks", "filter", "pre-schedule"],
)
async def test_other_faults_are_counted_and_never_shown_to_the_client(acme, backend, proxy, pool, status):
    gateway = await proxy(await backend(), pool=pool)
    reply = await gateway.chat()
    assert reply.status == status and "out of order" not in await reply.text()
    assert await gateway.metric("llmproxy_plugin_errors_total") >= 1


def test_parameters_are_read_as_their_annotation_or_default_says(acme):
    assert plugin("pre_schedule", "acme-without", name="b", wait="2m").wait == 120
    assert plugin("filter", "acme-atleast", price="3").price == 3


@pytest.mark.parametrize(
    ("kind", "name", "parameters", "message"),
    [
        ("scorer", "acme-cheap", {}, "did you mean 'acme-cheapest'"),
        ("scorer", "acme-price", {}, "no method `score`"),
        ("scorer", "acme.missing:Class", {}, "is it installed"),
        ("scorer", "acme.routing:events", {}, "could not be built"),
        ("pre_schedule", "acme-without", {}, "name: this key is required"),
        ("filter", "acme-atleast", {"prize": 1}, "did you mean 'price'"),
    ],
)
def test_a_plugin_that_cannot_be_built_is_a_config_error(acme, kind, name, parameters, message):
    with pytest.raises(ConfigError, match=message):
        plugin(kind, name, **parameters)


class SaysSession:
    async def candidates(self, request):
        if request.headers.get("X-Tell"):
            raise Refused(409, "told", request.session_endpoint)
        return request.pool.endpoints


async def test_a_pre_schedule_plugin_sees_the_sessions_endpoint(backend, proxy):
    gateway = await proxy(await backend("home"), pool={"pre_schedule": f"{__name__}:SaysSession"})
    await gateway.served_by(session="s")
    reply = await gateway.chat(session="s", headers={"X-Tell": "1"})
    assert (await reply.json())["error"]["message"] == "home"
