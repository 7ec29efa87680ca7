"""An engine's `/metrics` and `/v1/models`."""

import json
from pathlib import Path

import pytest

from llmproxy.protocol.engine_metrics import parse_engine_metrics
from llmproxy.protocol.model_list import parse_model_list

RECORDINGS = Path(__file__).parents[1] / "recordings"
IDLE = "vllm:num_requests_waiting 0"


def recorded(engine, name):
    return (RECORDINGS / engine / f"{name}.http").read_bytes().partition(b"\r\n\r\n")[2]


def parse(*lines):
    return parse_engine_metrics("\n".join(lines).encode())


def lora(running, waiting, at):
    labels = f'max_lora="4",running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"'
    return f"vllm:lora_requests_info{{{labels}}} {at}"


def test_a_busy_vllm():
    found = parse_engine_metrics(recorded("vllm", "metrics_busy"))
    assert (found.engine, found.running, found.waiting, found.kv_tokens) == ("vllm", 2, 3, 23296)
    assert (found.cache_hits, found.cache_queries, found.work) == (1792, 4307, 4307 + 105)
    assert found.kv_use == pytest.approx(0.01105, abs=1e-5)
    assert found.started_at == 1798175772.4 and found.prefix_caching and not found.asleep


def test_a_busy_llama_cpp_has_unknown_kv_use():
    found = parse_engine_metrics(recorded("llamacpp", "metrics_busy"))
    assert (found.engine, found.running, found.waiting, found.kv_use) == ("llamacpp", 2, 3, None)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_fresh_and_idle_engines(engine):
    fresh, idle = (parse_engine_metrics(recorded(engine, f"metrics_{when}")) for when in ("fresh", "idle"))
    assert (fresh.running, fresh.waiting, idle.running, idle.waiting) == (0, 0, 0, 0)
    assert idle.work > fresh.work


def test_old_names_are_read_and_never_added_to_the_new():
    old = (IDLE, "vllm:gpu_cache_usage_perc 0.5", "vllm:gpu_prefix_cache_hits_total 7")
    assert (parse(*old).kv_use, parse(*old).cache_hits) == (0.5, 7)
    both = parse(*old, "vllm:kv_cache_usage_perc 0.25", "vllm:prefix_cache_hits_total 8")
    assert (both.kv_use, both.cache_hits) == (0.25, 8)


def test_several_engines_sum_their_counts_and_average_their_use():
    found = parse(
        *(f'vllm:num_requests_waiting{{engine="{n}"}} {n + 2}.0' for n in (0, 1)),
        *(f'vllm:kv_cache_usage_perc{{engine="{n}"}} {use}' for n, use in enumerate((0.25, 0.75))),
        *(f'vllm:cache_config_info{{block_size="16",engine="{n}",num_gpu_blocks="200"}} 1.0' for n in (0, 1)),
    )
    assert (found.waiting, found.kv_use, found.kv_tokens) == (5, 0.5, 3200)


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
@pytest.mark.parametrize(
    "size", ['cache_config_info{page_size="4",num_pages="50"} 1', "max_total_num_tokens 200"]
)
def test_sglang(prefix, size):
    lines = ('num_queue_reqs{model_name="m"} 4.0', "num_running_reqs 2.0", "token_usage 0.5", size)
    found = parse(*(prefix + line for line in lines))
    assert (found.engine, found.waiting, found.running, found.kv_use, found.kv_tokens) == (
        "sglang",
        4,
        2,
        0.5,
        200,
    )


def test_the_newest_lora_series_counts_even_when_it_is_empty():
    found = parse(IDLE, lora("old", "", 1.7e9), lora("a, b,", "c", "1.8e+09"), lora("older", "", 1.6e9))
    assert (found.max_adapters, found.running_adapters, found.waiting_adapters) == (4, {"a", "b"}, {"c"})
    idle = parse(IDLE, lora("a", "a", 1), lora("", "", 2))
    assert (idle.max_adapters, idle.running_adapters) == (4, set())


def test_sleep_and_a_cache_that_is_off_or_of_unknown_size():
    cache = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="None",enable_prefix_caching="False"} 1'
    found = parse(IDLE, cache, 'vllm:engine_sleep_state{sleep_state="awake"} 0.0')
    assert found.asleep and not found.prefix_caching and found.kv_tokens is None


@pytest.mark.parametrize("rest", [" 3\r", " 3e0 1700000000000", '{model_name="a} 9 \\"b"} 3', "{}\t3.0"])
def test_spellings_of_a_sample(rest):
    assert parse(f"vllm:num_requests_waiting{rest}").waiting == 3


@pytest.mark.parametrize(
    "page",
    [
        "",
        "<html>Not found</html>",
        "# HELP vllm:num_requests_waiting 3",
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 3',
        *(f"vllm:num_requests_waiting {value}" for value in ("NaN", "+Inf", "-1", "many", "")),
    ],
)
def test_a_page_without_request_gauges_is_unknown_and_not_idle(page):
    assert parse(page) is None


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_recorded_model_lists(engine):
    models = parse_model_list(recorded(engine, "models"))
    assert {name: (m.parent, m.max_tokens) for name, m in models.items()} == {"smol": (None, 2048)}


def test_an_adapter_has_the_context_length_of_its_base():
    data = [{"id": "sql", "parent": "base", "max_model_len": None}, {"id": "base", "max_model_len": 4096}]
    adapter = parse_model_list(json.dumps({"data": data}).encode())["sql"]
    assert (adapter.parent, adapter.max_tokens, adapter.entry) == ("base", 4096, data[0])


@pytest.mark.parametrize(
    "page",
    [
        *(b"", b"<html>", b"[]", b'{"error": "no"}', b'{"data": null}', b'{"data": {}}', b'{"data": ["m"]}'),
        pytest.param(
            b'{"data": [{"id": "m", "a": %b}]}' % (b"[" * 300 + b"]" * 300), id="too deep to pass on"
        ),
    ],
)
def test_what_is_no_list_of_models(page):
    assert parse_model_list(page) is None
