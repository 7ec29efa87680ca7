import asyncio
import json
import signal
import sys
import time

import pytest

from llmproxy.cli import main
from llmproxy.errors import CommandError
from llmproxy.planning.replay.client import Reply
from llmproxy.planning.replay.report import Tally
from llmproxy.planning.replay.run import Options, Run
from llmproxy.planning.replay.target import Model, Target, find_targets
from llmproxy.planning.replay.text import Prompts, made_up_text
from llmproxy.planning.trace import Line, read_trace
from llmproxy.protocol.replies.facts import Usage
from llmproxy.sim.server import SimServer, SimSettings
from tests.support.backend import DONE, answer, event
from tests.support.programs import free_port
from tests.support.waiting import eventually

TARGET = Target("url", [Model("m")])


def shared_words(first, second):
    same = [a == b for a, b in zip(first.split(), second.split(), strict=False)]
    return [*same, False].index(False)


async def play(server, *trace, models=None, keys=("",), **options):
    run = Run(trace, Target(server.url, models or [Model("m")], keys), Options(**options))
    await run.play()
    return run.tally.report(TARGET, "trace", 1, 1)


def test_a_word_is_four_bytes():
    text = made_up_text("seed", 5000)
    assert (len(text), len(text.split()), len(set(text.split()))) == (20_000, 5000, 64)


def test_prompts_share_what_the_trace_says_and_nothing_with_another_run():
    trace = [
        Line(0, 600, 1, (1, 2)),
        Line(0, 700, 1, (1, 3)),
        Line(0, 800, 1, (1, 4), shared_length=600, shared_id=2),
        Line(0, 1100, 1, (1, 5, 6), shared_length=800, shared_id=4),
        Line(0, 900, 1, (1,)),
        Line(0, 900, 1, (1,)),
    ]
    texts = [Prompts(trace, "a").text(index, line.input_length) for index, line in enumerate(trace)]
    assert [len(text.split()) for text in texts] == [line.input_length for line in trace]
    pairs = [(0, 1), (0, 2), (2, 3), (0, 3), (4, 5)]
    assert [shared_words(texts[a], texts[b]) for a, b in pairs] == [512, 600, 800, 600, 512]
    assert shared_words(texts[0], Prompts(trace, "b").text(0, 600)) == 0


async def test_a_turn_waits_for_the_last_while_other_requests_go_on(backend):
    may_answer = asyncio.Event()

    async def slow(received):
        await may_answer.wait()
        await answer(received)

    server = await backend(script=slow)
    trace = [
        Line(0, 5, 1, conversation=7),
        Line(1, 5, 2, conversation=7),
        Line(20, 5, 3, conversation=8, has_session=False, key=1, model=1),
    ]
    run = asyncio.create_task(play(server, *trace, keys=["a", "b"], models=[Model("m"), Model("n")]))
    await eventually(lambda: len(server.requests) >= 2)
    assert {request.json["max_tokens"] for request in server.requests} == {1, 3}
    may_answer.set()
    assert (await run).errors == 0
    first, second, other = sorted(server.requests, key=lambda request: request.json["max_tokens"])
    assert first.headers["Session-ID"] == second.headers["Session-ID"] and "Session-ID" not in other.headers
    assert (other.json["model"], other.headers["Authorization"]) == ("n", "Bearer b")


async def test_no_request_is_sent_before_its_time_at_the_chosen_speed(backend):
    started = time.monotonic()
    await play(await backend(), Line(0, 5, 1), Line(1_000_000, 5, 1), speed=10_000)
    assert time.monotonic() - started > 0.09


async def test_errors_are_counted_by_kind(backend):
    async def failing(received):
        match received.json["max_tokens"]:
            case 1:
                await received.reply({"error": {"message": "Slow down."}}, 429)
            case 2:
                await received.stream(event(), DONE)
            case 3:
                await received.stream(event(), b'data: {"error": {"message": "Lost."}}\n\n')
            case 4:
                await received.stream(b"data: <html>\n\n")
            case 5:
                received.reset()
            case _:
                await received.stream(b'data: {"choices": [7], "usage": "no"}\n\n', event("a", "length"))

    report = await play(await backend(script=failing), *(Line(0, 5, n) for n in (1, 1, 2, 3, 4, 5, 6)))
    kinds = {kind: failures.count for kind, failures in report.errors_by_kind.items()}
    assert kinds == {"status 429": 2, "cut": 1, "error event": 1, "unreadable": 1, "no reply": 1}
    assert (report.requests, report.errors, report.errors_by_kind["status 429"].example) == (
        7,
        6,
        "Slow down.",
    )


async def test_a_service_that_refuses_ignore_eos_is_asked_without_it(backend):
    async def strict(received):
        if "ignore_eos" in received.json:
            await received.reply({"error": {"message": "Unrecognized argument: ignore_eos"}}, 400)
        else:
            await answer(received)

    server = await backend(script=strict)
    report = await play(server, Line(0, 5, 20, conversation=1), Line(0, 5, 20, conversation=1))
    assert (report.errors, len(server.requests)) == (0, 3)
    assert any("Replies had 10% of their recorded length" in warning for warning in report.warnings)


async def test_a_request_is_shortened_to_fit_the_context(backend):
    server = await backend()
    report = await play(server, Line(0, 5000, 100), models=[Model("m", context=1000)])
    body = server.requests[0].json
    assert (len(body["messages"][0]["content"].split()), body["max_tokens"]) == (816, 100)
    assert "It shortened 1 of 1 requests to fit the model's context." in report.warnings


def test_the_figures_are_those_of_the_good_replies():
    tally = Tally()
    for first in range(1, 11):
        times = [first, first + 0.01, first + 0.04]
        tally.add(Reply(first_token=first, total=20, output_times=times, usage=Usage(100, 3, 25)), 100, 3)
    tally.add(Reply(error="timeout", first_token=600), 100, 3)
    tally.note_sent(0.01)
    (warning,) = tally.report(TARGET, "trace", 1, 2).warnings
    assert "leave out the requests that failed" in warning
    tally.note_sent(2)
    report = tally.report(TARGET, "trace", 1, 2)
    assert dict(report.ttft) == {"mean": 5.5, "p50": 5, "p90": 9, "p99": 10}
    assert dict(report.token_gap) == {"mean": 0.02, "p50": 0.01, "p90": 0.03, "p99": 0.03}
    assert (report.hit_rate, report.output_tokens_per_second, report.requests_per_second) == (0.25, 15, 5)
    assert "could not keep up: it sent 1 of 2 requests late, by up to 2.0 s" in report.warnings[0]


async def test_a_wrong_address_or_key_ends_it_before_the_run(backend):
    with pytest.raises(CommandError, match="cannot reach"):
        await find_targets([f"http://127.0.0.1:{free_port()}"], [], [""])
    locked = await backend(api_key="right")
    for keys, fault in (
        ([""], "needs a key"),
        (["no"], "refuses the key"),
        (["right", "no"], "refuses key 1"),
    ):
        with pytest.raises(CommandError, match=fault):
            await find_targets([locked.url], ["m"], keys)
    with pytest.raises(CommandError, match="lists no model"):
        await find_targets([(await backend(models=[])).url], [], [""])


async def test_addresses_that_are_compared_get_the_same_model(backend):
    urls = [(await backend(models=models)).url for models in (["a", "b", "c"], ["c", "b"])]
    assert [target.models[0].name for target in await find_targets(urls, [], [""])] == ["b", "b"]


async def test_an_empty_event_and_other_choices_make_no_gap(backend):
    async def two_choices(received):
        second = b'data: {"choices": [{"index": 1, "delta": {"content": "b"}}]}\n\n'
        await received.stream(b"data:\n\n", second, event("a", "length"), second, DONE)

    report = await play(await backend(script=two_choices), Line(0, 5, 2, sequences=2))
    assert (report.errors, report.token_gap) == (0, None)


async def test_turns_that_ran_side_by_side_wait_for_the_same_one(backend):
    trace = [Line(at, 5, 1, conversation=1, total_ms=5) for at in (0, 10, 11, 20)]
    assert (await play(await backend(), *trace)).requests == 4


@pytest.mark.parametrize(
    "flags",
    [["--speed", "0"], ["--speed", "nan"], ["--url", "gpu:80"], ["--url", "http://a:b@c"], ["--first", "0"]],
)
def test_a_bad_flag_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(["replay", "trace", "--url", "http://127.0.0.1:1", *flags])
    assert f"argument {flags[0]}" in capsys.readouterr().err


async def start_replay(*words):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "llmproxy", "replay", *map(str, words), **pipes
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_a_run_that_is_set_up_wrong_says_so_at_once_and_reports_when_stopped(backend, tmp_path, stop):
    async def refusing(received):
        await received.reply({"error": {"message": "No such model."}}, 404)

    server, path, saved = await backend(script=refusing), tmp_path / "trace", tmp_path / "saved"
    lines = [{"timestamp": 0, "status": 400}, {"timestamp": 0, "status": 429}, {"timestamp": 10**9}]
    lines += [{"timestamp": 0, "criticality": "background"}, {"timestamp": 0, "api": "pooling"}]
    path.write_text("\n".join(json.dumps({"input_length": 5, "output_length": 1, **line}) for line in lines))
    process = await start_replay(path, "--url", server.url, "--model", "typo", "-o", saved)
    try:
        said = await process.stderr.readuntil(b"A request failed (status 404): No such model.")
    finally:
        process.send_signal(stop)
        await process.communicate()
    assert b"does not list the model typo" in said and b"Leaving out 1 of 5 requests, refused" in said
    report = json.loads(saved.read_text())
    assert (process.returncode, report["errors"], report["models"]) == (128 + stop, 1, ["typo"])
    assert report["warnings"] == ["It was stopped after 1 of 2 requests."]


async def replay(*words):
    process = await start_replay(*words)
    output, errors = await process.communicate()
    assert process.returncode == 0, errors
    return output.decode()


async def test_a_recording_is_replayed_with_its_hits_and_runs_do_not_warm_each_other(proxy, tmp_path):
    path, saved = tmp_path / "traffic.jsonl", tmp_path / "saved.json"
    server = SimServer(SimSettings(model="m", speed=100, block_size=16))
    url = await server.start()
    try:
        pool = {"discovery": [{"type": "static", "endpoints": [url]}]}
        gateway = await proxy(pools={"default": pool}, record={"path": str(path)})
        messages = []
        for turn in range(4):
            messages += [{"role": "user", "content": made_up_text(str(turn), 300)}]
            await gateway.chat(messages=messages, max_tokens=9, stream=True)
            messages += [{"role": "assistant", "content": "Yes."}]
        await eventually(lambda: path.exists() and path.read_text().count("\n") == 4)
        trace = read_trace(path)
        output = await replay(
            path, "--url", url, "--url", f"{url}/v1/", "--speed", 100, "--json", "-o", saved
        )
        shown = await replay(path, "--url", url, "--speed", 100, "--compare", saved)
    finally:
        await server.close()
    tokens = sum(line.input_length for line in trace)
    first, second = map(json.loads, output.splitlines())
    assert (first["requests"], first["errors"], first["output_tokens"]) == (4, 0, 36)
    assert first["input_tokens"] == pytest.approx(tokens, rel=0.03)
    for report in (first, second):
        assert report["hit_rate"] == pytest.approx(
            sum(line.cached_tokens for line in trace) / tokens, abs=0.03
        )
    rows = [row.split() for row in shown.splitlines()]
    assert rows[:2] == [["saved.json", "saved.json", url], ["Requests", "4", "4", "4"]]
