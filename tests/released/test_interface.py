"""Today's interface holds all of every release's. It may hold more."""

import asyncio
import sys
from typing import ClassVar

import pytest

from llmproxy import plugins
from llmproxy.cli import main
from tests.released import declarations, traffic
from tests.released.recorded import broken_promises, recorded
from tests.released.rig import ADMIN_KEY, Rig, pool_of
from tests.support.waiting import eventually

DECLARED = recorded("declarations")
TRAFFIC = recorded("traffic")
# The changelog has the upgrade step for each of these.
CHANGED_ON_PURPOSE = {
    "auth.separate_caches: was False, is None",
    "metering.exact: was False, is None",
    "queue.max_requests: was 4096, is 65536",
    "pools.NAME.hold.max_wait: was 55, is None",
}


@pytest.fixture(scope="module")
def declared_today(tmp_path_factory):
    return declarations.survey(tmp_path_factory.mktemp("declarations"))


@pytest.mark.parametrize(
    ("release", "part"),
    [(release, part) for release in DECLARED for part in DECLARED[release] if part != "plugin_members"],
)
def test_what_was_declared_still_is(release, part, declared_today):
    assert set(broken_promises(DECLARED[release][part], declared_today[part])) <= CHANGED_ON_PURPOSE


async def test_every_route_still_answers(tmp_path):
    async with Rig(tmp_path) as rig:
        today = await traffic.routes(rig)
    released = {release: recording["routes"] for release, recording in TRAFFIC.items()}
    assert broken_promises(released, dict.fromkeys(released, today)) == []


async def test_replies_the_admin_api_and_metrics_keep_their_shape(tmp_path):
    async with Rig(tmp_path) as rig:
        today = await traffic.shapes(rig)
    released = {release: {part: recording[part] for part in today} for release, recording in TRAFFIC.items()}
    if sys.platform != "linux":
        for shapes in released.values():
            shapes["metrics"] = {k: v for k, v in shapes["metrics"].items() if "_process_" not in k}
    assert broken_promises(released, dict.fromkeys(released, today)) == []


async def test_the_admin_commands_still_read_their_variables(tmp_path, monkeypatch):
    async with Rig(tmp_path) as rig:
        gateway = await rig.gateway(pools={"default": pool_of(await rig.backend("gpu-7"))})
        monkeypatch.setenv("LLMPROXY_ADMIN", (await gateway.admin.get("/")).url.authority)
        monkeypatch.setenv("LLMPROXY_ADMIN_KEY", ADMIN_KEY)
        assert await asyncio.to_thread(main, ["drain", "gpu-7"]) == 0
        assert (await gateway.ask_admin("/api/endpoints"))["endpoints"][0]["drained"]


class Witness:
    """This plugin fills every documented contract and hook, and keeps what each was given."""

    given: ClassVar[dict[str, tuple]] = {}

    async def start(self, pool):
        self.given["start"] = (pool,)

    def extract(self, spec):
        self.given["extract"] = (spec,)
        return {"seen": "yes"}

    async def candidates(self, request):
        self.given["candidates"] = (request,)
        return request.pool.serving(request.model)

    def filter(self, request, candidates):
        self.given["filter"] = (request, *candidates)
        return candidates

    def score(self, request, candidates):
        self.given["score"] = (request, *candidates)
        return plugins.scores_from_costs([1 + request.cached_tokens(each) for each in candidates])

    def picked(self, request, endpoint):
        self.given["picked"] = (request, endpoint)

    def scraped(self, endpoint):
        self.given["scraped"] = (endpoint,)

    async def close(self):
        self.given["close"] = ()


async def test_a_plugin_is_called_as_documented_and_finds_every_documented_member(proxy, backend):
    witness = f"{__name__}:Witness"
    stages = {"filters": [witness], "scorers": [witness]}
    backends = [await backend(name) for name in "ab"]
    Witness.given.clear()
    running = await proxy(
        *backends, pool={"extractors": [witness], "pre_schedule": witness, "scheduler": stages}
    )
    await running.served_by()
    [scraped] = await eventually(lambda: Witness.given.get("scraped"))
    assert (scraped.metrics.waiting, scraped.metrics.running, scraped.metrics.kv_use) == (0, 0, 0)
    await running.reload(pools={"default": pool_of(*backends)})
    methods = {name for name, member in vars(Witness).items() if callable(member)}
    await eventually(lambda: Witness.given.keys() == methods)

    samples = {
        "Pool": Witness.given["start"][0],
        "EndpointSpec": Witness.given["extract"][0],
        "Request": Witness.given["picked"][0],
        "Endpoint": Witness.given["picked"][1],
    }
    for name, sample in samples.items():
        assert isinstance(sample, getattr(plugins, name))
    samples["Refused"] = refusal = plugins.Refused(429, "code", "message", 3)
    assert (refusal.status, refusal.code, refusal.message, refusal.retry_after) == (429, "code", "message", 3)
    for declared in DECLARED.values():
        for name, members in declared["plugin_members"].items():
            sample = samples.get(name, getattr(plugins, name))
            assert [member for member in members if not hasattr(sample, member)] == [], name


def test_the_comparison_allows_additions_and_nothing_else():
    released = {"kept": [1], "changed": {"default": 1}, "shortened": [1, 2], "removed": 1}
    today = {"kept": [1, 2], "changed": {"default": 2}, "shortened": [1], "added": 1}
    assert broken_promises(released, today, ("all",)) == [
        "all: removed is gone",
        "all > changed > default: was 1, is 2",
        "all > shortened: 2 is gone",
    ]
