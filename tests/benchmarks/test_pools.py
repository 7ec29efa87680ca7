import math
import random
import time

import pytest

from benchmarks import cache, split
from benchmarks.closed_loop import Window, running
from benchmarks.lanes import Lane
from benchmarks.routers import Replica, Router
from llmproxy.planning.replay.client import new_session
from llmproxy.sim.server import SimServer, SimSettings
from tests.support.waiting import eventually


async def test_each_token_is_a_first_token_or_ends_a_gap():
    server = SimServer(SimSettings(speed=100))
    url = await server.start()
    lane = Lane(Router("balanced"), [Replica(url, program=None)], [url], random.Random(1))
    streams = split.Streams(lane, Window(time.monotonic(), math.inf), long_share=0.5, seed=1)
    async with new_session(60) as session, running([streams.keep_one_open(session, 0, 0)]):
        await eventually(lambda: streams.long_first_tokens and streams.short_first_tokens)
    await server.close()
    first_tokens = len(streams.long_first_tokens) + len(streams.short_first_tokens)
    assert streams.tokens == first_tokens + len(streams.gaps)
    assert first_tokens - server.model.engine.totals.completed in (0, 1)
    assert streams.failures == 0


def test_every_setup_has_the_same_servers_and_each_zone_can_prefill():
    setups = {name: split.build_setup(name, split.parse_arguments([])) for name in split.SETUPS}
    assert all(setup.servers == setups["unsplit"].servers for setup in setups.values())
    assert not any("llm-d.ai/role" in labels for labels in setups["unsplit"].labels)
    prefillers = [each for each in setups["by-topology"].labels if each["llm-d.ai/role"] == "prefill"]
    assert [each["topology.kubernetes.io/zone"] for each in prefillers] == ["zone-0", "zone-1"]


@pytest.mark.parametrize("name", cache.CASES)
def test_both_sides_of_a_case_have_as_many_engines(name):
    setups = cache.CASES[name].setups(8)
    assert [sum(server.ranks for server in setup.servers) for setup in setups] == [8, 8]
