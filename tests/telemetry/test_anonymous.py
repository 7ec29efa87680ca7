"""With client keys, the public `/metrics` tells nothing of any one key."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmproxy.telemetry.anonymous import without_keys
from llmproxy.telemetry.metrics import MetricsPage, family
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually

KEYS = [
    {"name": "team-red", "key": "r", "tokens_per_day": 7777},
    {"name": "team-blue", "key": "b", "requests_per_minute": 1},
]


def values(page, name):
    samples = (sample for each in text_string_to_metric_families(page) for sample in each.samples)
    return [(sample.labels, sample.value) for sample in samples if sample.name == f"llmproxy_{name}"]


async def page_for(gateway, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return await (await gateway.http.get("/metrics", headers=headers)).text()


@pytest.mark.parametrize("workers", [1, 2])
async def test_only_the_admin_key_sees_series_by_key(backend, serve, tmp_path, workers):
    usage = {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}
    pools = {"default": pool_of(await backend(script=lambda received: received.reply(usage)))}
    path = write_config(tmp_path / "c.yaml", pools=pools, auth={"keys": KEYS}, admin={"key": "root"})
    gateway = await serve("--config", path, "--workers", workers)
    statuses = [(await gateway.chat(headers={"x-api-key": key})).status for key in "rrbb"]
    assert statuses == [200, 200, 200, 429]

    async def is_counted():
        return sum(count for _, count in values(await page_for(gateway), "requests_total")) == 4

    await eventually(is_counted)
    for key in (None, "r", "wrong"):
        page = await page_for(gateway, key)
        assert "team-" not in page
        assert values(page, "prompt_tokens_total") == [({"pool": "default", "model": "m"}, 15)]
        assert values(page, "budget_limit") == values(page, "budget_remaining") == []
        assert [count for _, count in values(page, "over_budget_requests_total")] == [1]
    page = await page_for(gateway, "root")
    by_key = {labels["key"]: count for labels, count in values(page, "prompt_tokens_total")}
    assert by_key == {"team-red": 10, "team-blue": 5}
    assert len(values(page, "budget_limit")) == 2


async def test_names_stay_hidden_when_the_keys_are_removed(backend, proxy):
    a = await backend()
    gateway = await proxy(a, auth={"keys": KEYS}, admin={"key": "root"})
    await gateway.chat(headers={"x-api-key": "r"})
    assert "team-red" in await page_for(gateway, "root")
    await gateway.reload(pools={"default": pool_of(a)})
    assert "team-red" not in await page_for(gateway, "root")


@pytest.mark.parametrize("odd", ["a,key=", 'a",key="b', "x\n# HELP y z", "} 5\\", "{é}"])
async def test_odd_names_change_nothing(odd):
    page = MetricsPage()
    page.sources.append(
        lambda: [
            family("counter", "used", "Text.", "key model", [((odd, odd), 1), (("other", odd), 2)]),
            family("counter", "plain", "Text.", "key", [((odd,), 1), (("other",), 4)]),
            family("gauge", "level", "Text.", "model pool", [((odd, "p"), 7)]),
        ]
    )
    public = (await without_keys(await page.render())).decode()
    assert values(public, "used_total") == [({"model": odd}, 3)]
    assert values(public, "plain_total") == [({}, 5)]
    assert values(public, "level") == [({"model": odd, "pool": "p"}, 7)]
