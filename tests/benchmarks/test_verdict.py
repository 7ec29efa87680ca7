from collections import Counter
from dataclasses import replace

import pytest
from aiohttp import web

from benchmarks.client import Ending, chat, new_session
from benchmarks.verdict import GAUGES, Observations, problems, read_gauges
from llmproxy.sim.streaming import DONE, data_event
from llmproxy.sim.tokens import reply_text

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
        ({"endings": GOOD.endings + Counter([Ending.TRUNCATED])}, "looking whole"),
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


def tokens(start, end):
    return data_event({"choices": [{"delta": {"content": reply_text(start, end)}}]})


ERROR = data_event({"error": {"message": "lost"}})


@pytest.mark.parametrize(
    ("status", "body", "clean_end", "ending"),
    [
        (200, tokens(0, 1) + tokens(1, 2) + DONE, True, Ending.WHOLE),
        (200, tokens(0, 1), True, Ending.TRUNCATED),
        (200, tokens(0, 1) + DONE, True, Ending.TRUNCATED),
        (200, tokens(0, 1) + tokens(0, 2) + DONE, True, Ending.TRUNCATED),
        (200, tokens(0, 1) + ERROR, True, Ending.CUT),
        (200, tokens(0, 1), False, Ending.CUT),
        (200, b"", False, Ending.FAILED),
        (200, ERROR, True, Ending.FAILED),
        (502, b"{}", True, Ending.FAILED),
    ],
)
async def test_the_client_tells_how_a_reply_ended(aiohttp_server, status, body, clean_end, ending):
    async def answer(request):
        await request.read()
        response = web.StreamResponse(status=status, headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(body)
        if not clean_end:
            request.transport.close()
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    server = await aiohttp_server(app)
    async with new_session(30) as session:
        assert (await chat(session, f"http://127.0.0.1:{server.port}", b"{}", 2)).ending is ending
