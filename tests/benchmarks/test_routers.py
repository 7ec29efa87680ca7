import argparse

import pytest

from benchmarks.processes import ROOT, BenchmarkError
from benchmarks.routers import keys_of, parse_router, read_config


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("balanced", "llmproxy balanced"),
        ("balanced --no-hold", "llmproxy balanced --no-hold"),
        ("balanced@3+state --workers 2", "llmproxy balanced --workers 2, 3 replicas, shared state"),
        ("nginx@2", "nginx least_conn, 2 replicas"),
    ],
)
def test_a_router_is_named_with_its_replicas_and_flags(text, label):
    assert parse_router(text).label == label


@pytest.mark.parametrize("text", ["unknown", "smg+state", "balanced no-hold", "balanced@0"])
def test_a_bad_router_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        parse_router(text)


def test_the_shipped_config_has_two_keys():
    assert list(keys_of(read_config(ROOT / "benchmarks/two-keys.yaml"))) == ["heavy", "light"]


@pytest.mark.parametrize("text", ["[]", "pools: {other: {}}", "pools: {default: 1}", "{"])
def test_a_config_that_the_benchmark_cannot_fill_in_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(BenchmarkError, match=r"config\.yaml"):
        read_config(tmp_path / "config.yaml")
