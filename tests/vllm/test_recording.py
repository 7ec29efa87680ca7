"""Replay and recording on a real server, with a real tokenizer."""

import pytest

from llmproxy.planning.replay.run import Options, Run
from llmproxy.planning.replay.target import find_targets
from llmproxy.planning.trace import Line, read_trace
from tests.support.waiting import eventually


async def test_a_replay_has_the_traces_lengths_and_hits_each_time(vllm):
    trace = [Line(0, 1100, 30, (0, 1, 2), conversation=0), Line(0, 1500, 90, (0, 1, 3), conversation=0)]
    for _ in range(2):
        (target,) = await find_targets([vllm.url], [], [""])
        run = Run(trace, target, Options())
        await run.play()
        report = run.tally.report(target, "trace", 1, 1)
        assert (report.errors, report.output_tokens) == (0, 120)
        assert report.input_tokens == pytest.approx(2600, rel=0.03)
        assert report.hit_rate == pytest.approx(1024 / 2600, abs=0.02)


async def test_a_stream_that_asks_for_no_usage_is_recorded_with_the_engines_counts(vllm, proxy, tmp_path):
    path = tmp_path / "traffic.jsonl"
    gateway = await proxy(vllm, record={"path": str(path)})
    text = "Count these words. " * 50
    usage = (await (await gateway.chat(text, max_tokens=8, ignore_eos=True)).json())["usage"]
    assert (
        "prompt_tokens"
        not in await (await gateway.chat(text, max_tokens=8, ignore_eos=True, stream=True)).text()
    )
    await eventually(lambda: path.exists() and path.read_text().count("\n") == 2)
    line = read_trace(path)[1]
    assert (line.input_length, line.output_length, line.is_estimated) == (usage["prompt_tokens"], 8, False)
    assert line.cached_tokens > 0 and line.cache_size > 0
