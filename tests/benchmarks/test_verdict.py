from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.chats import build_chat
from benchmarks.checked_chat import Ending, Outcome
from benchmarks.verdict import GAUGES, Observations, problems, read_gauges

GOOD = Observations(
    endings=Counter({Ending.WHOLE: 90, Ending.CUT: 5, Ending.DROPPED: 5}),
    faults=Counter(killed=1),
    memory_mb=[40, 60] + [80] * 6,
    descriptors=[10, 500] + [1000] * 6,
    gauges=dict.fromkeys(GAUGES, 0),
)
UNBALANCED = f'# TYPE {GAUGES[0]} gauge\n{GAUGES[0]}{{endpoint="a"}} 1\n{GAUGES[0]}{{endpoint="b"}} -1\n'


def test_visible_cuts_and_growth_while_warming_up_pass():
    assert problems(GOOD) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"endings": GOOD.endings + Counter([Ending.FAILED])}, "before the first body byte"),
        ({"endings": GOOD.endings + Counter([Ending.WRONG_TEXT])}, "looking whole"),
        ({"endings": GOOD.endings + Counter([Ending.MALFORMED])}, "wrong id"),
        ({"gauges": {**GOOD.gauges, "llmproxy_held_requests": 1}}, "held_requests is 1"),
        ({"endings": GOOD.endings + Counter([Ending.HUNG])}, "never finished"),
        ({"faults": Counter()}, "proves nothing"),
        ({"gauges": {**GOOD.gauges, **read_gauges(UNBALANCED)}}, "in_flight_requests is 2"),
        ({"gauges": dict.fromkeys(GAUGES[:2], 0)}, "demand_requests is missing"),
        ({"memory_mb": list(range(80, 120, 5))}, "memory"),
        ({"descriptors": list(range(1000, 1800, 100))}, "descriptors"),
    ],
)
def test_each_fault_fails_the_run(change, message):
    [problem] = problems(replace(GOOD, **change))
    assert message in problem


@pytest.mark.parametrize(("cut", "require_resume", "count"), [(1, True, 0), (2, True, 1), (2, False, 0)])
def test_resuming_can_be_required_of_999_streams_in_1000(cut, require_resume, count):
    seen = replace(GOOD, resumable=Counter({Ending.WHOLE: 1000 - cut, Ending.CUT: cut}))
    assert len(problems(seen, require_resume=require_resume)) == count


def test_only_streams_of_one_choice_that_the_client_kept_count_as_resumable():
    seen = Observations()
    for options, ending in [
        ({}, Ending.WHOLE),
        ({}, Ending.CUT),
        ({}, Ending.DROPPED),
        ({"choices": 2}, Ending.CUT),
        ({"stream": False}, Ending.WHOLE),
    ]:
        seen.record(build_chat([("user", "Hello")], 2, **options), Outcome(ending))
    assert seen.whole_share == 0.5
