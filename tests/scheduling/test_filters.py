import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.model_list import ListedModel
from tests.support.fleet import gauges as g
from tests.support.fleet import make_pool, make_request, names, plugin, survivors


def kept(type, pool, request=None, **parameters):
    step = plugin("filter", type, **parameters)
    return names(step.filter(make_request(pool, **(request or {})), pool.endpoints))


CASES = {
    "low-queue is inclusive": ("low-queue", {}, [g(128), g(129), g(0)], "AC"),
    "low-queue has a threshold": ("low-queue", {"threshold": 2}, [g(2), g(3)], "A"),
    "low-queue may keep none": ("low-queue", {}, [g(129)], ""),
    "has-capacity needs both on one endpoint": ("has-capacity", {}, [g(5, 0.8), g(6, 0.1), g(0, 0.81)], "A"),
    "has-capacity has thresholds": (
        "has-capacity",
        {"queue_threshold": 9, "kv_threshold": 0.5},
        [g(9, 0.5), g(10, 0), g(0, 0.6)],
        "A",
    ),
    "least-queue keeps the lowest nth": ("least-queue", {}, [g(0), g(3), g(10)], "AB"),
    "least-queue cuts at a whole number": ("least-queue", {}, [g(0), g(1), g(2)], "A"),
    "least-queue counts from the lowest": ("least-queue", {}, [g(100), g(103), g(110)], "AB"),
    "least-queue keeps one of two": ("least-queue", {}, [g(1), g(0)], "B"),
    "least-queue keeps a tie": ("least-queue", {}, [g(7), g(7)], "AB"),
    "least-kv-cache is inclusive": ("least-kv-cache", {}, [g(0, k) for k in (0.25, 0.375, 0.5, 0.75)], "AB"),
    "least-kv-cache keeps one of two": ("least-kv-cache", {}, [g(0, 0.2), g(0, 0.1)], "B"),
    "an unknown queue is not idle": ("least-queue", {}, [None, g(1), g(9)], "B"),
    "unknown KV use is not idle": ("least-kv-cache", {}, [g(0, None), g(0, 0.1), g(0, 0.9)], "B"),
    "with no metrics at all there is capacity": ("has-capacity", {}, [None, None], "AB"),
    "a running adapter is affinity": ("lora-affinity", {}, [g(active="x", room=1), g()], "A"),
    "a waiting adapter is affinity": ("lora-affinity", {}, [g(), g(queued="x", room=1)], "B"),
    "without affinity, room counts": ("lora-affinity", {}, [g(active="y", room=1), g(room=1), None], "B"),
    "an adapter in both lists counts twice": ("lora-affinity", {}, [g(active="y", queued="y", room=2)], ""),
    "or once": ("lora-affinity", {"count_once": True}, [g(active="y", queued="y", room=2)], "A"),
    "without LoRA it keeps none": ("lora-affinity", {}, [g(), g()], ""),
}


@pytest.mark.parametrize(("type", "parameters", "fleet", "expected"), CASES.values(), ids=CASES)
def test_filter(type, parameters, fleet, expected):
    assert kept(type, make_pool(*fleet), **parameters) == expected


@pytest.mark.parametrize(
    ("parameters", "u", "expected"),
    [({}, 0.9989, "A"), ({}, 0.999, "B"), ({"threshold": 0.5}, 0.49, "A"), ({"threshold": 0.5}, 0.5, "B")],
)
def test_a_draw_decides_between_affinity_and_room(draw, parameters, u, expected):
    draw(u)
    assert kept("lora-affinity", make_pool(g(active="x", room=2), g(room=2)), **parameters) == expected


@given(st.lists(st.none() | st.builds(g, st.integers(0, 999), st.floats(0, 1)), min_size=1, max_size=6))
def test_the_least_filters_never_keep_none(fleet):
    assert kept("least-queue", make_pool(*fleet))
    assert kept("least-kv-cache", make_pool(*fleet))


@pytest.mark.parametrize(
    ("prompt", "output", "expected"), [(100, 0, "ABC"), (3000, 0, "BC"), (100, 9000, "C"), (10**6, 0, "C")]
)
def test_context_length_keeps_what_fits_or_else_the_longest(prompt, output, expected):
    pool = make_pool(g(), g(), g())
    for endpoint, length in zip(pool.endpoints, (2048, 8192, 32768), strict=True):
        endpoint.models = {"x": ListedModel(None, length, {})}
    pool.models_changed()
    assert kept("context-length", pool, {"prompt_tokens": prompt, "max_tokens": output}) == expected


def test_balanced_sheds_only_sheddable_requests_and_only_when_all_are_saturated():
    assert survivors("balanced", make_pool(g(6), g(0, 0.99)), criticality="sheddable") == "B"
    saturated = make_pool(g(6), g(1, 0.81))
    assert survivors("balanced", saturated, criticality="standard") == "AB"
    with pytest.raises(Refused) as refusal:
        survivors("balanced", saturated, criticality="sheddable")
    assert (refusal.value.status, refusal.value.retry_after) == (429, 1)


def test_a_filter_that_keeps_none_hands_on_its_input():
    filters = ["least-queue", {"type": "low-queue", "threshold": 0}, "least-kv-cache"]
    assert survivors({"filters": filters}, make_pool(g(1, 0.5), g(1, 0.4), g(50, 0))) == "B"


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [([g(2, 0.5), g(0, 0.6), g(3, 0)], "A"), ([g(9, 0), g(3, 0.9)], "B")],
    ids=["then gets what `when` kept", "otherwise gets all"],
)
def test_a_tree_written_in_the_config(fleet, expected):
    when = {"type": "low-queue", "threshold": 2}
    tree = {"type": "branch", "when": when, "then": ["least-kv-cache"], "otherwise": ["least-queue"]}
    assert survivors({"filters": [tree]}, make_pool(*fleet)) == expected
