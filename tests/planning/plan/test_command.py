import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from statistics import fmean

import pytest

from llmproxy.cli import main
from llmproxy.planning.plan import simulation
from tests.planning.plan.recordings import changed, conversations, recording


@pytest.fixture(autouse=True)
def one_run(monkeypatch):
    monkeypatch.setattr(simulation, "_MOST_RUNS", 1)


@pytest.fixture
def save(tmp_path):
    def write(lines, name="traffic.jsonl"):
        path = tmp_path / name
        path.write_text("".join(f"{json.dumps(asdict(each))}\n" for each in lines))
        return path

    return write


@pytest.fixture
def plan(save, capsys):
    def run(lines, *flags):
        code = main(["plan", str(save(lines)), "--json", "--ttft", "2s", *map(str, flags)])
        document = json.loads(capsys.readouterr().out)
        assert code == bool(document["problem"])
        return document

    return run


def row(document, router, servers):
    return next(each for each in document["rows"] if (each["router"], each["servers"]) == (router, servers))


def test_another_fleet_is_foretold_and_the_least_that_meets_the_target_is_found(plan):
    document = plan(recording(), "--ttft", "900ms")
    measured = fmean(each.first_token_ms for each in recording(servers=3)) / 1000
    assert row(document, "least-requests", 3)["ttft_mean"] == pytest.approx(measured, rel=0.25)
    least = document["servers"]
    assert (
        row(document, "llmproxy", least)["ttft_p90"] <= 0.9 < row(document, "llmproxy", least - 1)["ttft_p90"]
    )
    assert row(document, "llmproxy", 3)["hit_rate"] > row(document, "least-requests", 3)["hit_rate"] + 0.1
    assert document["answer"].startswith(f"{least} servers meet 900 ms at p90; least-requests")


def test_more_users_are_slower_and_sizes_that_fail_give_no_number(plan):
    usual, more = (plan(recording(), "--servers", 2, "--growth", growth) for growth in (1, 3))
    assert row(more, "llmproxy", 2)["ttft_mean"] > 2 * row(usual, "llmproxy", 2)["ttft_mean"]
    assert (usual["servers"], usual["caveat"], more["servers"]) == (2, None, None)


def test_a_limit_that_the_recording_cannot_show_can_be_given(plan):
    assert plan(recording(), "--max-sequences", 9, "--servers", 2)["engine"]["batch_sequences"] == 9


def test_an_answer_that_depends_on_an_unseen_limit_comes_with_the_worst_case(plan, save, capsys):
    lines, question = recording(servers=6), ("--ttft", "1500ms")
    document = plan(lines, *question)
    seen, worst = document["caveat"]["sequences"], document["caveat"]["servers"]
    told = plan(lines, *question, "--max-sequences", seen, "--servers", worst - 1, worst)
    assert document["servers"] < worst == told["servers"] and told["caveat"] is None
    assert f"If {seen} is its limit, it takes {worst} servers" in document["answer"]

    trace = save(lines)
    assert main(["plan", str(trace), *question, "--servers", str(document["servers"])]) == 0
    for text in (capsys.readouterr().out, trace.with_suffix(".plan.html").read_text()):
        assert f"If {seen} is its limit, no size that was tried meets the target" in text


def test_a_target_below_what_one_prompt_takes_ends_the_search(plan):
    document = plan(recording(), "--ttft", "10ms")
    assert document["servers"] is None and "That takes faster servers" in document["answer"]


def two_models():
    return [*recording(), *changed(recording()[:5], model=1, endpoint=7)]


def delayed():
    return [
        replace(each, first_token_ms=each.first_token_ms + 3000, total_ms=each.total_ms + 3000)
        if index % 5 == 0
        else each
        for index, each in enumerate(recording())
    ]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (conversations, "no timings"),
        (lambda: recording()[:50], "too short"),
        (lambda: changed(recording(), first_token_ms=None, stream=False), "Only a stream"),
        (lambda: [*recording(), *changed(recording()[:50], status=503)], "50 of the 250 requests failed"),
        (lambda: changed(recording(), criticality="urgent"), "'urgent' is not known"),
        (lambda: recording(slow_server=2), "not alike: for the same work"),
        (lambda: [replace(each, cache_size=40_000 << each.endpoint) for each in recording()], "their caches"),
        (two_models, "--model: 0 (200 requests), 1 (5 requests)"),
        (delayed, "The plan is off by"),
    ],
)
def test_a_recording_that_supports_no_number_gets_none(plan, lines, words):
    document = plan(lines())
    assert (document["servers"], document["rows"]) == (None, [])
    assert words in document["problem"]


def test_one_of_several_models_can_be_chosen(plan):
    assert plan(two_models(), "--model", 0, "--servers", 2)["servers"] == 2
    assert "No request had model 5" in plan(two_models(), "--model", 5)["problem"]


def test_a_scheduler_that_cannot_be_repeated_is_checked_by_where_requests_went(plan):
    check = plan(changed(recording(), scheduler="custom"), "--servers", 2)["check"]
    assert abs(check["ttft_mean_error"]) < 0.1


def test_a_cache_that_never_filled_gives_a_number_only_if_its_size_does_not_matter(plan):
    lines = changed(recording(kv_tokens=10**6), cache_size=0)
    assert plan(lines, "--servers", 2)["servers"] == 2
    crowded = ("--servers", 2, "--growth", 2.5, "--ttft", "2s")
    unsure = plan(lines, *crowded)
    assert unsure["servers"] is None and "--cache-tokens" in unsure["problem"]
    assert plan(lines, *crowded, "--cache-tokens", 10**6)["servers"] == 2


def test_the_page_keeps_text_as_text_and_replaces_only_a_plan(save, capsys, tmp_path):
    trace = save(changed(recording(), scheduler="<b>\x1b"), "<i>.jsonl")
    page = tmp_path / "<i>.plan.html"
    assert main(["plan", str(trace), "--servers", "2", "--ttft", "2s"]) == 0
    printed = capsys.readouterr().out
    assert "2 servers meet 2 s at p90" in printed and "\x1b" not in printed
    text = page.read_text()
    assert "2 servers meet" in text and "<svg" in text and "<i>" not in text and "<b>" not in text

    save(conversations(), trace.name)
    assert main(["plan", str(trace)]) == 1
    assert "servers meet" not in page.read_text()

    before = trace.read_text()
    assert main(["plan", str(trace), "-o", str(trace)]) == 1
    assert "is not a plan" in capsys.readouterr().err and trace.read_text() == before


def test_another_process_makes_the_same_plan(plan, save):
    flags = ["--servers", "2", "--growth", "1.5", "--ttft", "2s"]
    code = "import llmproxy.planning.plan.simulation as s, llmproxy.cli as c; s._MOST_RUNS = 1; c.main()"
    command = [sys.executable, "-c", code, "plan", save(recording(), "copy"), "--json", *flags]
    other = subprocess.run(
        command, capture_output=True, env={**os.environ, "PYTHONHASHSEED": "7"}, check=True
    )
    assert json.loads(other.stdout) == plan(recording(), *flags)


@pytest.mark.parametrize(
    "flags", [("--servers", "0"), ("--growth", "nan"), ("--ttft", "0"), ("--ttft", "soon")]
)
def test_a_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "trace", *flags])
    assert f"argument {flags[0]}: {flags[1]!r} is not" in capsys.readouterr().err
