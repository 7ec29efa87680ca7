"""What KEDA would read from Prometheus, worked out by promtool."""

import re
import subprocess

import pytest
import yaml

from tests.support.kubernetes import MANIFESTS
from tests.support.programs import require

DEMAND = 'llmproxy_demand_requests{pool="default",pod="a"}'
OTHER_REPLICA = 'llmproxy_demand_requests{pool="default",pod="b"}'
OTHER_POOL = 'llmproxy_demand_requests{pool="other",pod="a"}'
ENDED = 'llmproxy_queue_time_seconds_count{pool="default",model="m",pod="a"}'
# Each series has 21 scrapes, 30 s apart, and the query runs just after the last. `0x3` is four zeros.
CASES = {
    "idle": ({DEMAND: "0x20", ENDED: "7x20", OTHER_POOL: "9x20"}, 0),
    "never used": ({DEMAND: "0x20"}, 0),
    "a request waits for the first pod": ({DEMAND: "0x19 1"}, 1),
    "busy but for this instant": ({DEMAND: "40x19 0", ENDED: "0+100x20"}, 40),
    "a request between two scrapes": ({DEMAND: "0x20", ENDED: "7x18 8 8"}, 1),
    "a proxy's first request between two scrapes": ({DEMAND: "0x20", ENDED: "_x19 1 1"}, 1),
    "traffic that ended before the window": ({DEMAND: "5x10 0x9", ENDED: "0+1x10 10x9"}, 0),
    "a failed scrape is no request": ({DEMAND: "0x15 stale 0x3", ENDED: "7x15 stale 7x3"}, 0),
    "replicas add up": ({DEMAND: "3x20", OTHER_REPLICA: "4x20"}, 7),
    "a replaced replica counts once": ({DEMAND: "30x18 stale", OTHER_REPLICA: "_x19 30 30"}, 30),
    "no proxy is an error, and not zero": ({DEMAND: "5x5 stale"}, None),
}


def query_of(scaled_object):
    return scaled_object["spec"]["triggers"][0]["metadata"]["query"]


@pytest.fixture
def query():
    return query_of(yaml.safe_load((MANIFESTS / "keda" / "scaledobject.yaml").read_text()))


def test_the_query_sees_light_traffic_and_no_traffic_that_is_not_there(query, tmp_path):
    def case(name, series, value):
        samples = [] if value is None else [{"labels": "{}", "value": value}]
        return {
            "name": name,
            "interval": "30s",
            "input_series": [{"series": labels, "values": values} for labels, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "10m5s", "exp_samples": samples}],
        }

    path = tmp_path / "cases.yaml"
    path.write_text(yaml.safe_dump({"tests": [case(name, *each) for name, each in CASES.items()]}))
    done = subprocess.run(
        [require("promtool"), "test", "rules", path], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_has_the_same_query(helm, query):
    assert query_of(helm.render({"keda": {"enabled": True}})["ScaledObject", "vllm"]) == query


async def test_a_request_that_has_ended_shows_in_the_metrics_of_the_query(query, backend, proxy):
    running = await proxy(await backend())
    await running.chat()
    await running.until_metric("llmproxy_queue_time_seconds_count", 1, pool="default")
    served = {sample.name for sample in await running.samples() if sample.labels.get("pool") == "default"}
    assert set(re.findall(r"llmproxy_\w+", query)) <= served
