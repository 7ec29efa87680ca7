import pytest

from llmproxy.planning.plan.cache import Cache, Caching
from llmproxy.planning.plan.engine import EngineModel, Timing
from llmproxy.planning.plan.prompts import blocks_of, tokens_up_to
from llmproxy.planning.plan.simulation import Fleet, simulate
from llmproxy.planning.plan.workload import grown, requests_of
from llmproxy.planning.trace import Line
from tests.planning.plan.recordings import changed, conversations, line


def shared(one, other):
    return max(map(tokens_up_to, set(one) & set(other)), default=0)


def test_prompts_share_what_the_trace_says_even_if_the_later_was_recorded_first():
    forked = Line(0, 900, 1, (0, 2), shared_length=600, shared_id=1)
    first, longer, apart = Line(1, 1000, 1, (0, 1)), Line(2, 1500, 1, (0, 3, 4)), Line(3, 700, 1)
    a, b, c, d = blocks_of([forked, first, longer, apart])
    assert [tokens_up_to(each[-1]) for each in (a, b, c, d)] == [900, 1000, 1500, 700]
    assert (shared(a, b), shared(a, c), shared(b, c), shared(a, d)) == (600, 512, 512, 0)


def test_a_history_that_grows_within_one_message_goes_on_from_all_of_its_last_turn():
    turns = [
        Line(0, 9300, 1, range(19)),
        Line(1, 9500, 1, (*range(18), 19)),
        Line(2, 9700, 1, (*range(18), 20)),
    ]
    first, second, third, other = blocks_of([*turns, Line(3, 9400, 1, (*range(18), 21))])
    assert (shared(first, second), shared(second, third), shared(third, other)) == (9300, 9500, 18 * 512)


def test_a_cache_loses_the_end_of_its_oldest_prompt_first():
    old, new = blocks_of([line(0, (0, 1)), line(1, (2, 3))])
    cache = Cache(Caching(1500))
    for blocks in (old, new):
        assert cache.acquire(blocks, 0) == 0
        cache.release(blocks, 0, 0)
    assert (cache.used, cache.acquire(new, 0), cache.acquire(old, 0)) == (0, 1023, 1500 - 1024)


@pytest.mark.parametrize(("reuses_replies", "cached"), [(False, 512), (True, 612)])
def test_a_next_turn_may_find_the_last_reply(reuses_replies, cached):
    first, second = blocks_of([line(0, (0,)), line(1, (0, 1))])
    cache = Cache(Caching(10_000, reuses_replies))
    cache.acquire(first, 50)
    cache.release(first, 50, 100)
    assert cache.acquire(second, 0) == cached


@pytest.mark.parametrize("members", [{}, {"conversation": None}])
def test_new_users_share_the_system_prompt_and_no_history(members):
    requests = requests_of(changed(conversations(), **members))
    doubled = grown(requests, 2)
    assert doubled[: len(requests)] == requests
    for old, new in zip(requests, doubled[len(requests) :], strict=True):
        assert shared(old.blocks, new.blocks) == 1024
        assert new.at != old.at and 0 <= new.at <= requests[-1].at
        assert new.after == (None if old.after is None else old.after + len(requests))


@pytest.mark.parametrize("growth", [0.5, 1.5])
def test_a_share_of_the_users_is_whole_conversations(growth):
    assert len(grown(requests_of(conversations()), growth)) == 200 * growth


@pytest.mark.parametrize(("recorded_ms", "mean"), [(500, 0.1), (1500, 4.6)])
def test_a_next_turn_waits_for_the_last_unless_clients_were_seen_not_to(recorded_ms, mean):
    """The engine runs one request at a time, and takes 10 s for each."""
    members = {"output_length": 100, "conversation": 1, "first_token_ms": 1, "total_ms": recorded_ms}
    lines = [line(0, (0,), **members), line(1, (0, 1), shared_length=512, **members)]
    engine = EngineModel(Timing(0.1, 0, 0, 0, 0), Caching(10_000), 10_000, batch_sequences=1)
    figures = simulate(requests_of(lines), Fleet(1, engine, 0, "balanced", True, None), lambda _: None)
    assert figures.ttft_mean == pytest.approx(mean)


def test_a_fleet_that_falls_ever_further_behind_is_not_followed_to_the_end():
    lines = [line(at, (at,), first_token_ms=1, output_length=100) for at in range(1000)]
    engine = EngineModel(Timing(0.1, 0, 0, 0, 0), Caching(10_000), 10_000, batch_sequences=1)
    figures = simulate(requests_of(lines), Fleet(1, engine, 0, "balanced", True, None), lambda _: None)
    assert figures.overloaded and 250 < figures.ttft_p90 < 310


def test_a_long_silence_costs_nothing_and_keys_and_classes_are_served():
    lines = [
        line(0, (0,), first_token_ms=1, key=0, criticality="critical"),
        line(1, (1,), first_token_ms=1, key=1, criticality="background"),
        line(10**7, (0, 2), first_token_ms=1, key=2),
    ]
    engine = EngineModel(Timing(0.1, 0, 0, 0, 0), Caching(10_000), 10_000)
    figures = simulate(requests_of(lines), Fleet(2, engine, 10_000, "balanced", True, None), lambda _: None)
    assert figures == pytest.approx((0.1, 0.1, 0.25, 0, False))
