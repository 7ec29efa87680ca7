"""The decision trees of the Gateway API Inference Extension, as a preset and as the example writes them."""

from pathlib import Path

import pytest
import yaml

from llmproxy.protocol.errors import Refused
from tests.support.backend import vllm_metrics
from tests.support.fleet import gauges as g
from tests.support.fleet import make_pool, make_scheduler, survivors, winners
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "config/examples/gateway-trees.yaml"
CASES = {
    "queue, then KV use": ("critical", [g(0, 0.5), g(3, 0.25), g(10, 0.125)], 0, "B"),
    "whole division lets the fullest win": ("critical", [g(0, 0.75), g(1, 0.125), g(2, 0.125)], 0, "A"),
    "the KV cut-off is inclusive": ("critical", [g(2, kv) for kv in (0.25, 0.375, 0.5, 0.75)], 0, "AB"),
    "affinity outranks load": ("critical", [g(100, 0.9, "x", room=2), g(0, 0.1, room=2)], 0.998, "A"),
    "but for a rare draw": ("critical", [g(100, 0.9, "x", room=2), g(0, 0.1, room=2)], 0.999, "B"),
    "128 waiting is a low queue": ("critical", [g(128, 0.9, "x", room=2), g(0, 0.1, room=2)], 0, "A"),
    "129 is not": ("critical", [g(129, 0.9, "x", room=2), g(0, 0.1, room=2)], 0, "B"),
    "with long queues, the queue goes before affinity": (
        "critical",
        [g(130, 0.25, room=2), g(150, 0.75, "x", room=2), g(220, 0.125, "x", room=2)],
        0,
        "B",
    ),
    "an adapter counts twice": ("critical", [g(0, 0.125, "y", "y", 2), g(4, 0.5, "y", room=2)], 0, "B"),
    "both limits are inclusive": ("sheddable", [g(5, 0.8), g(6, 0.1), g(0, 0.81)], 0, "A"),
    "critical is never shed": ("critical", [g(6, 0.1), g(0, 0.81)], 0, "B"),
}


@pytest.fixture(params=["preset", "written out"])
def trees(request):
    if request.param == "preset":
        return "gateway"
    return yaml.safe_load(EXAMPLE.read_text())["pools"]["default"]["scheduler"]


@pytest.mark.parametrize(("criticality", "fleet", "u", "expected"), CASES.values(), ids=CASES)
def test_survivors(trees, draw, criticality, fleet, u, expected):
    draw(u)
    assert survivors(trees, make_pool(*fleet), criticality=criticality) == expected


@pytest.mark.parametrize("criticality", ["standard", "sheddable"])
def test_all_but_critical_is_shed_when_no_endpoint_meets_both_limits(trees, criticality):
    with pytest.raises(Refused) as refusal:
        survivors(trees, make_pool(g(6, 0.1), g(0, 0.81)), criticality=criticality)
    assert refusal.value.status == 429


def test_a_session_wins_only_among_the_survivors(trees):
    pool, scheduler = make_pool(*(g(9, kv) for kv in (0.25, 0.375, 0.5, 0.75))), make_scheduler(trees)
    assert winners(scheduler, pool, criticality="critical", session_endpoint="B") == "B"
    assert winners(scheduler, pool, criticality="critical", session_endpoint="D") == "AB"


@pytest.fixture
def fleet(backend, proxy):
    async def start(**pages):
        backends = [await backend(name, metrics=page, models=["m", "x"]) for name, page in pages.items()]
        models = {"urgent": {"criticality": "critical", "targets": [{"name": "x"}]}}
        gateway = await proxy(*backends, pool={"scheduler": "gateway"}, models=models)
        await eventually(lambda: all(gateway.endpoint(name).metrics for name in pages))
        return gateway

    return start


async def test_scraped_gauges_decide(fleet):
    gateway = await fleet(A=vllm_metrics(0, kv=0.5), B=vllm_metrics(3, kv=0.25), C=vllm_metrics(10, kv=0.125))
    assert {await gateway.served_by(model="urgent") for _ in range(10)} == {"B"}


async def test_affinity_is_for_the_target_and_not_the_name_asked_for(fleet):
    lora = 'vllm:lora_requests_info{max_lora="1",running_lora_adapters="x",waiting_lora_adapters=""} 1.7e9\n'
    gateway = await fleet(A=vllm_metrics(100, kv=0.9, extra=lora), B=vllm_metrics(0, kv=0.1))
    assert await gateway.served_by(model="urgent") == "A"


async def test_a_shed_request_gets_429_while_a_critical_one_is_served(fleet):
    gateway = await fleet(A=vllm_metrics(6, kv=0.1), B=vllm_metrics(0, kv=0.81))
    reply = await gateway.chat()
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert await gateway.served_by(model="urgent") == "B"


async def test_an_empty_pool_gives_503(fleet):
    reply = await (await fleet()).chat(model="urgent")
    assert (reply.status, (await reply.json())["error"]["code"]) == (503, "no_endpoint")
