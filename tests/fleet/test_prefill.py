import pytest

from llmproxy.fleet.lease import Lease
from llmproxy.fleet.prefill import Pace, PrefillQueue
from tests.support.fleet import make_pool, make_request


def test_a_stream_is_queued_until_its_first_token_however_long_that_takes():
    queue = PrefillQueue(Pace())
    first, second = queue.add(1000, True, now=1), queue.add(500, True, now=1)
    assert queue.backlog(now=1000) == 1500
    queue.done(first, now=1001)
    queue.drop(first)
    assert queue.backlog(now=1001) == 500
    queue.drop(second)
    assert queue.backlog(now=1001) == 0


def test_whole_replies_leave_in_turn_at_the_measured_pace():
    queue = PrefillQueue(Pace())
    queue.done(queue.add(100_000, True, now=1), now=101)  # a millisecond a token
    queue.add(1000, False, now=200)
    queue.add(2000, False, now=200)
    assert [queue.backlog(now) for now in (200.9, 201.1, 202.9, 203.1)] == [3000, 2000, 2000, 0]


def test_time_spent_behind_another_prompt_is_not_taken_for_slowness():
    queue = PrefillQueue(Pace())
    first, second = queue.add(100_000, True, now=1), queue.add(100_000, True, now=1)
    queue.done(first, now=6)
    queue.done(second, now=11)
    assert queue.pace.seconds_per_token == pytest.approx(50e-6)


def paces(*seconds, tokens=20_000):
    pool = Pace()
    found = [Pace(pool) for _ in seconds]
    for now in range(1, 30):
        for pace, taken in zip(found, seconds, strict=True):
            pace.observe(taken, tokens, now)
    return found


def test_a_slow_endpoint_is_found_and_in_time_forgiven():
    fast, slow = paces(0.5, 2.0)
    assert slow.slowness / fast.slowness > 2.5
    slow.age(now=1000)
    assert slow.slowness == 1


@pytest.mark.parametrize(("seconds", "tokens"), [((1.0, 1.1), 20_000), ((0.001, 0.004), 2000)])
def test_small_differences_and_brief_samples_are_noise(seconds, tokens):
    assert [pace.slowness for pace in paces(*seconds, tokens=tokens)] == [1, 1]


def test_speed_is_learned_from_whole_replies_too():
    pool = Pace()
    fast, slow = Pace(pool), Pace(pool)
    for now in range(1, 100):
        fast.observe_whole_reply(2, 1000, 200, now)
        slow.observe_whole_reply(7, 1000, 200, now)
    assert slow.slowness / fast.slowness > 2


@pytest.mark.parametrize(("peer_tokens", "looks_slow"), [(0, True), (50_000, False)])
def test_time_spent_behind_another_replicas_prompts_is_not_taken_for_slowness(peer_tokens, looks_slow):
    pool = make_pool(None, None)
    quick, late = pool.endpoints
    late.set_peer_load(1, peer_tokens)
    for now in range(10, 200, 10):
        for endpoint, seconds in ((quick, 0.5), (late, 3)):
            Lease(pool, endpoint, make_request(pool, prompt_tokens=10_000, stream=True), now).first_token(
                now + seconds
            )
    assert (late.prefill.pace.slowness > 1) == looks_slow
    assert late.prefill.tokens == 0
