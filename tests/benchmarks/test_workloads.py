import gzip
import json

import pytest

from benchmarks.workloads import WORKLOADS, Scale, build_workload, trace_workload


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_seed_fixes_the_workload(name):
    first, again, other = (build_workload(name, Scale(seconds=15, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    times = [call.at for call in first.calls]
    assert times == sorted(times) and 0 < times[0] < times[-1] < 15


def test_outside_traffic_goes_to_some_servers_only():
    assert {call.server for call in build_workload("outside-bursts", Scale(seconds=30)).calls} == {None, 0, 1}


@pytest.mark.parametrize(("name", "pack"), [("t.jsonl", bytes), ("t.jsonl.gz", gzip.compress)])
def test_a_trace_keeps_its_times_lengths_and_shared_blocks(tmp_path, name, pack):
    records = [
        {"timestamp": 5000, "input_length": 600, "output_length": 7, "hash_ids": [1, 2]},
        {"timestamp": 8000, "input_length": 1024, "output_length": 0, "hash_ids": [1, 3]},
        {"timestamp": 99_000, "input_length": 10, "output_length": 1, "hash_ids": [4]},
    ]
    (tmp_path / name).write_bytes(pack("\n\n".join(map(json.dumps, records)).encode()))
    calls = trace_workload(tmp_path / name, Scale(seconds=10, load=2)).calls
    first, second = (json.loads(call.chat().body)["messages"][0]["content"] for call in calls)
    assert [(call.at, call.max_tokens) for call in calls] == [(0, 7), (1.5, 1)]
    assert (len(first), len(second)) == (2400, 4096)
    assert first[:2048] == second[:2048] and first[2048:2060] != second[2048:2060]
