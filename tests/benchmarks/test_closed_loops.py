import json
import math
import random
import time
from itertools import islice, pairwise

import pytest

from benchmarks.closed_loop import Window, running
from benchmarks.crowd.agents import LONGEST_REQUEST, agent_turns
from benchmarks.crowd.run import Crowd
from benchmarks.flood.report import share_table
from benchmarks.flood.run import Flood
from benchmarks.headroom import Headroom
from benchmarks.lanes import Lane
from benchmarks.report import jain_fairness
from benchmarks.routers import Replica, Router
from llmproxy.planning.replay.client import new_session
from llmproxy.sim.server import SimServer, SimSettings
from tests.support.waiting import eventually


@pytest.fixture
async def server():
    server = SimServer(SimSettings(speed=100, tokens_per_event=32))
    yield server
    await server.close()


@pytest.fixture
async def lane(server):
    """The simulator stands in for the router too."""
    url = await server.start()
    return Lane(Router("balanced"), [Replica(url, program=None)], [url], random.Random(1))


def hour_from_now():
    return Window(time.monotonic(), time.monotonic() + 3600)


def test_an_agent_extends_its_history_until_it_starts_a_new_task():
    turns = list(islice(agent_turns(1, 0), 100))
    assert turns == list(islice(agent_turns(1, 0), 100))
    assert turns[0] not in (next(agent_turns(1, 1)), next(agent_turns(2, 0)))
    assert max(turn.prompt_tokens + turn.output_tokens for turn in turns) <= LONGEST_REQUEST
    new_tasks = 0
    for turn, following in pairwise(turns):
        before, after = (json.loads(each.body)["messages"] for each in (turn, following))
        if len(after) == 2:
            new_tasks += 1
            assert after[0] == before[0]
        else:
            assert after[:-1] == [*before, {"role": "assistant", "content": turn.text}]
    assert 1 <= new_tasks <= 5


async def test_a_crowd_that_fits_hits_the_cache(lane):
    crowd = Crowd(lane, hour_from_now(), agents=2, tool_seconds=0.001, seed=1)
    async with new_session(60) as session, running(crowd.play_agent(session, each) for each in range(2)):
        await eventually(lambda: crowd.score().turns_per_second * 3600 > 30)
    score = crowd.score()
    assert score.failures == 0
    assert 0.7 < score.hit_rate < 1


async def test_an_agent_that_is_never_answered_counts_in_the_worst_wait(server, lane):
    server.model.sleep(1)
    crowd = Crowd(lane, hour_from_now(), agents=1, tool_seconds=1, seed=1)
    async with new_session(60) as session, running([crowd.play_agent(session, 0)]):
        await eventually(lambda: server.model.engine.waiting)
    assert crowd.score().worst_wait > 3000


async def test_a_flood_counts_each_token_once_and_for_its_own_key(server, lane):
    flood = Flood(lane, hour_from_now(), seed=1)
    totals = server.model.engine.totals
    async with new_session(60) as session, running([flood.keep_one_open(session, "a", 0)]):
        await eventually(lambda: totals.completed > 3)
        server.model.sleep(1)
        await eventually(lambda: flood.output_tokens["a"] == totals.generation_tokens)
    assert flood.prompt_tokens == {"a": totals.prompt_tokens}
    assert "| 100.0% | 0.0% |" in share_table([flood], 1, {"first": "a", "second": "b"})


async def test_a_client_that_breaks_fails_the_run():
    async def client():
        started.append(True)
        raise KeyError

    started = []
    with pytest.raises(KeyError):
        async with running([client()]):
            await eventually(lambda: started)


@pytest.mark.parametrize(("turns", "index"), [([5, 5], 1), ([8, 0, 0, 0], 0.25), ([0, 0], math.nan)])
def test_jains_fairness(turns, index):
    assert jain_fairness(turns) == pytest.approx(index, nan_ok=True)


@pytest.mark.parametrize(
    ("lateness", "cpu", "warns"), [(0.01, 0.5, False), (0.2, 0.5, True), (0.01, 0.95, True)]
)
def test_late_timers_or_a_full_cpu_give_a_warning(lateness, cpu, warns):
    assert ("did not keep up" in Headroom(lateness, cpu).describe()) is warns
