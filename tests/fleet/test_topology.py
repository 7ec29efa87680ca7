"""Topology from the labels to the pick."""

import json
from dataclasses import replace

import pytest

from llmproxy.fleet.topology import Place, TopologyExtractor, parse_place
from tests.support.fleet import gauges, make_pool, plugin, scores, spec, survivors
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
HERE = Place("h1", "r1", "z1", "eu")
PLACES = {
    "A": {"hostname": "h1", "rack": "r1", "zone": "z1", "region": "eu"},
    "B": {"hostname": "h2", "rack": "r1", "zone": "z1", "region": "eu"},
    "C": {"hostname": "h3", "zone": "z1", "region": "eu"},
    "D": {"zone": "z2", "region": "eu"},
}


def test_the_kubernetes_labels_are_the_defaults():
    labels = {HOST: "h", ZONE: "z", "topology.kubernetes.io/rack": "k", "topology.kubernetes.io/region": "r"}
    found = TopologyExtractor().extract(replace(spec("A"), labels={**labels, "app": "vllm"}))
    assert found == {"hostname": "h", "rack": "k", "zone": "z", "region": "r"}


def test_a_parameter_names_another_label_and_an_empty_one_means_the_default():
    endpoint = replace(spec("A"), labels={"site": "oslo", ZONE: "z", HOST: "h"})
    extractor = plugin("extractor", "topology", zone="site", hostname="")
    assert extractor.extract(endpoint) == {"hostname": "h", "zone": "oslo"}


@pytest.mark.parametrize(("label", "expected"), [("labelled", "labelled"), ("", "node")])
def test_a_hostname_label_wins_over_what_the_source_knows(label, expected):
    endpoint = replace(spec("A", hostname=label), hostname="node")
    assert TopologyExtractor().extract(endpoint) == {"hostname": expected}


def test_a_changed_or_removed_label_takes_effect_on_the_same_endpoint():
    pool = make_pool(None, places=PLACES)
    endpoint = pool.by_name["A"]
    for labels in ({"zone": "z9"}, {}):
        pool.set_members([spec("A", **labels)], TopologyExtractor())
        assert pool.by_name["A"] is endpoint and endpoint.attributes == labels


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("gpu-1", Place("gpu-1")),
        ("hostname=h,zone=z,region=r", Place("h", "", "z", "r")),
        (" Zone = z , planet=earth,", Place(zone="z")),
        ("h, rack=k", Place("h", "k")),
        *((key, None) for key in ("", " ", "zone=", "planet=earth", ",=")),
    ],
)
def test_topology_keys(key, expected):
    assert parse_place(key) == expected


def test_the_tightest_shared_level_gives_the_score():
    pool = make_pool(*[None] * 5, places=PLACES)
    assert scores("topology-locality", pool, place=HERE) == [1, 0.75, 0.5, 0.25, 0]
    assert scores(plugin("scorer", "topology-locality", zone=0.1), pool, place=HERE)[2] == 0.1
    assert scores("topology-locality", pool, place=Place(zone="z2")) == [0, 0, 0, 0.5, 0]
    assert scores("topology-locality", pool) is None


@pytest.mark.parametrize(
    ("level", "place", "queue_on_a", "expected"),
    [
        ("hostname", HERE, 0, "A"),
        ("rack", HERE, 0, "AB"),
        ("zone", HERE, 0, "ABC"),
        ("region", HERE, 0, "ABCD"),
        ("zone", HERE, 6, "BC"),
        ("hostname", HERE, 6, "ABCDE"),
        ("zone", Place(zone="elsewhere"), 0, "ABCDE"),
        ("zone", None, 0, "ABCDE"),
    ],
)
def test_the_filter_prefers_a_level_and_falls_back(level, place, queue_on_a, expected):
    pool = make_pool(gauges(queue_on_a), *[None] * 4, places=PLACES)
    assert (
        survivors({"filters": [{"type": "topology-affinity", "level": level}]}, pool, place=place) == expected
    )


async def served(gateway, key=None):
    return {await gateway.served_by(headers={"x-topology-key": key} if key else {}) for _ in range(12)}


async def test_the_header_wins_over_the_proxys_own_place_and_labels_may_change(backend, proxy, tmp_path):
    a, b, listing = await backend("a"), await backend("b"), tmp_path / "backends.json"

    def place(of_a, of_b):
        listing.write_text(json.dumps([{**a.entry, "labels": of_a}, {**b.entry, "labels": of_b}]))

    place({HOST: "h1", ZONE: "z1"}, {HOST: "h2", ZONE: "z2"})
    pool = {
        "discovery": [{"type": "file", "path": str(listing)}],
        "scheduler": {"scorers": ["topology-locality"]},
    }
    gateway = await proxy(pool=pool, topology={"zone": "z1"})
    assert await served(gateway) == {"a"}
    assert await served(gateway, "h2") == await served(gateway, "hostname=h9,zone=z2") == {"b"}
    place({}, {ZONE: "z1"})
    await eventually(lambda: not gateway.endpoint("a").attributes)
    assert await served(gateway) == {"b"}


async def test_balanced_prefers_the_named_host_among_equals(backend, proxy):
    entries = [{**(await backend(name)).entry, "labels": {HOST: name}} for name in "abc"]
    gateway = await proxy(pool={"discovery": [{"type": "static", "endpoints": entries}]})
    assert await served(gateway, "b") == {"b"}


async def test_a_reload_that_renames_a_label_stamps_the_endpoints_anew(backend, proxy):
    discovery = [{"type": "static", "endpoints": [{**(await backend()).entry, "labels": {"site": "oslo"}}]}]
    gateway = await proxy(pool={"discovery": discovery})
    extractors = [{"type": "topology", "zone": "site"}]
    await gateway.reload(pools={"default": pool_of(discovery=discovery, extractors=extractors)})
    await eventually(lambda: gateway.endpoint("a").attributes == {"zone": "oslo"}, timeout=5)
