"""The shipped Prometheus config, alert rules and Grafana dashboard, against a real Prometheus."""

import asyncio
import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.support.programs import free_port, require
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

CONFIG = Path(__file__).parents[2] / "config"
ALERTS = CONFIG / "prometheus/alerts.yml"
DASHBOARD = json.loads((CONFIG / "grafana/dashboards/llmproxy.json").read_text())
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


@pytest.fixture
async def troubled(proxy, backend, tmp_path):
    """A proxy that has the series of faults and client keys, of which the demo has none."""
    failing = await backend(script=lambda received: received.reply(status=503))
    usage = {"usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    working = await backend(script=lambda received: received.reply(usage))
    scheduler = {"scorers": ["tests.admin.plugins:Broken"]}
    listing = tmp_path / "endpoints.yaml"
    listing.write_text("[]")
    pools = {
        "failing": pool_of(failing, await backend("b", script=failing.script), scheduler=scheduler),
        "working": pool_of(working, split={"connector": "nixl"}),
        "lost": {"discovery": [{"type": "file", "path": str(listing)}]},
        "asleep": pool_of(pre_schedule="scale-from-zero"),
    }
    models = {name: {"pool": name, "targets": [{"name": "m"}]} for name in pools}
    key = {"name": "team", "key": "k", "tokens_per_day": 1, "over_limit": "demote"}
    running = await proxy(pools=pools, models=models, auth={"keys": [key]}, admin={"key": "root"})
    listing.write_text("[{")
    for model in ("failing", "working", "lost"):
        await running.chat(model=model, headers={"Authorization": "Bearer k"})
    return running


@pytest.fixture
async def prometheus(demo, troubled, tmp_path):
    """The shipped config, with those two proxies in place of Compose's DNS."""
    config = yaml.safe_load((CONFIG / "prometheus/prometheus.yml").read_text())
    address = free_port()
    targets = [running.url.removeprefix("http://") for running in (demo, troubled)]
    job = {**config["scrape_configs"][0], "dns_sd_configs": [], "static_configs": [{"targets": targets}]}
    (tmp_path / "admin-key").write_text("root")
    config |= {"scrape_configs": [job], "rule_files": [str(ALERTS)]}
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    listen = f"--web.listen-address=127.0.0.1:{address}"
    process = await asyncio.create_subprocess_exec(require("prometheus"), *flags, listen, cwd=tmp_path)

    async def ask(path, **params):
        reply = await demo.get(f"http://127.0.0.1:{address}/api/v1/{path}", **params)
        assert reply["status"] == "success", (params, reply)
        return reply["data"]

    async def both_scraped():
        with suppress(aiohttp.ClientError):
            return len((await ask("query", query="up == 1"))["result"]) == len(targets)

    try:
        await eventually(both_scraped, timeout=60)
        yield ask
    finally:
        process.kill()
        await process.wait()


async def check_query(prometheus, query, text):
    """`text` is the legend or summary, which names labels too."""
    query = query.replace("$pool", ".*").replace("$__rate_interval", "1m")
    await prometheus("query", query=query)
    names = re.findall(r"\b(llmproxy_\w+|up)\b", query)
    assert names, query
    grouped = ",".join(re.findall(r"\b(?:by|on) \((.*?)\)", query))
    used = re.findall(r"\w+", grouped) + re.findall(r'(\w+)[=!]=?~?"', query)
    used += re.findall(r"{{(\w+)}}", text) + re.findall(r"\$labels\.(\w+)", text)

    async def all_exist():
        found = [await prometheus("series", **{"match[]": name}) for name in names]
        return all(found) and set(used) <= {label for series in found for each in series for label in each}

    await eventually(all_exist, timeout=40, what=f"the series and labels of {query}")


async def test_every_query_is_valid_and_names_real_series_and_labels(prometheus):
    for target in TARGETS:
        await check_query(prometheus, target["expr"], target["legendFormat"])
    for rule in RULES:
        await check_query(prometheus, rule["expr"], rule["annotations"]["summary"])
    for variable in DASHBOARD["templating"]["list"]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert "chat" in await prometheus(f"label/{label}/values", **{"match[]": name})

    async def empty_pools():
        alerts = [alert["labels"] for alert in (await prometheus("alerts"))["alerts"]]
        return {alert["pool"] for alert in alerts if alert["alertname"] == "LLMProxyNoReadyEndpoint"}

    async def only_the_lost_pool_alerts():
        return await empty_pools() == {"lost"}

    await eventually(only_the_lost_pool_alerts)


def test_the_shipped_config_passes_promtool(tmp_path):
    folder = shutil.copytree(CONFIG / "prometheus", tmp_path / "prometheus")
    (folder / "admin-key").write_text("root")
    command = [require("promtool"), "check", "config", folder / "prometheus.yml"]
    assert f"{len(RULES)} rules found" in subprocess.check_output(command, text=True)


def test_the_panels_use_the_provisioned_data_source():
    provisioned = yaml.safe_load((CONFIG / "grafana/provisioning/datasources/prometheus.yml").read_text())
    (source,) = provisioned["datasources"]
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"] if "targets" in panel} == {
        source["uid"]
    }
