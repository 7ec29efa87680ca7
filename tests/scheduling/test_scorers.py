import pytest

from llmproxy.protocol.prompt import hash_blocks
from llmproxy.scheduling.scheduler import Decision
from tests.support.fleet import gauges as g
from tests.support.fleet import make_pool, make_request, make_scheduler, plugin, scores, winners


def turns(scheduler, pool, models, candidates=None):
    served = ""
    for model in models:
        request = make_request(pool, model)
        chosen = scheduler.pick(request, Decision(candidates or pool.endpoints))
        scheduler.scorers[0].scorer.picked(request, chosen)
        served += chosen.name
    return served


def test_round_robin_takes_turns_for_each_model_apart():
    served = turns(make_scheduler("round-robin"), make_pool(None, None, None, None), "xy" * 12)
    for of_one_model in (served[::2], served[1::2]):
        assert sorted(of_one_model[:4]) == list("ABCD") and of_one_model == of_one_model[:4] * 3


def test_round_robin_gives_an_endpoint_that_was_away_one_turn_and_no_burst():
    scheduler, pool = make_scheduler("round-robin"), make_pool(None, None, None)
    turns(scheduler, pool, "x" * 10, pool.endpoints[:2])
    assert turns(scheduler, pool, "x" * 6)[::3] == "CC"


def test_a_dry_run_takes_no_turn():
    scheduler, pool = make_scheduler("round-robin"), make_pool(None, None)
    first = turns(scheduler, pool, "x")
    assert winners(scheduler, pool) == "AB".replace(first, "")


async def test_round_robin_through_the_proxy(backend, proxy):
    gateway = await proxy(*[await backend(name) for name in "abc"], pool={"scheduler": "round-robin"})
    served = [await gateway.served_by() for _ in range(9)]
    assert sorted(served[:3]) == list("abc") and served == served[:3] * 3


def test_least_requests_counts_ours_and_what_others_sent():
    pool = make_pool(g(), g(running=3), g())
    pool.by_name["A"].sequences = 2
    pool.by_name["C"].sequences = 1
    assert winners(make_scheduler("least-requests"), pool) == "C"
    pool.by_name["C"].set_peer_load(5, 0)
    assert winners(make_scheduler("least-requests"), pool) == "A"


def test_least_requests_does_not_take_unknown_for_idle():
    assert winners(make_scheduler("least-requests"), make_pool(None, g(running=2), g(running=8))) == "B"


def test_prefix_cache_is_the_cached_share_of_the_prompt():
    pool, text = make_pool(g(), g(), g()), bytes(range(256)) * 4
    pool.by_name["A"].prefixes.touch(hash_blocks([text, text])[::-1], 10**6, now=1)
    pool.by_name["B"].prefixes.touch(hash_blocks([text, b"?" * 1024])[::-1], 10**6, now=1)
    found = scores("prefix-cache", pool, blocks=hash_blocks([text, text])[::-1], prompt_tokens=512)
    assert found == pytest.approx([1, 0.5, 0], abs=0.01)


def test_queue_depth_spans_the_shortest_to_the_longest():
    assert scores("queue-depth", make_pool(g(2), g(4), g(10), None)) == [1, 0.75, 0, 0]
    assert scores("queue-depth", make_pool(g(3), g(3))) == [1, 1]


def test_kv_cache_is_the_free_share():
    assert scores("kv-cache", make_pool(g(0, 0.25), g(0, 0.5), None, g(0, None))) == [0.75, 0.5, 0.5, 0.5]


def test_session_affinity_holds_until_the_endpoint_is_saturated():
    pool = make_pool(g(5), g(6), g())
    assert scores("session-affinity", pool, session_endpoint="A") == [1, 0, 0]
    assert scores("session-affinity", pool, session_endpoint="B") == [1, 0, 1]
    assert scores("session-affinity", pool, session_endpoint="gone") is None
    staying = plugin("scorer", "session-affinity", leave_saturated=False)
    assert scores(staying, pool, session_endpoint="B") == [0, 1, 0]
