import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmproxy.sim.engine import Engine
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings


def small_blocks(**given):
    """These tests count in blocks of 16 tokens."""
    return SimSettings(block_size=16, **given)


def prompt(letter, tokens):
    return letter.encode() * 4 * tokens


def run(engine, *sequences):
    """Gives the simulated seconds until all are finished."""
    for sequence in sequences:
        engine.add(sequence)
    total = 0
    while (seconds := engine.begin_step()) is not None:
        total += seconds
        engine.end_step()
    return total


def step(engine, count=1):
    for _ in range(count):
        engine.begin_step()
        engine.end_step()


def cached(engine, text, **options):
    sequence = Sequence(text, 1, **options)
    run(engine, sequence)
    return sequence.cached_tokens


def test_a_step_costs_what_the_documented_formula_says():
    engine = Engine(small_blocks())
    engine.add(Sequence(prompt("a", 1000), 2))
    assert engine.begin_step() == pytest.approx(6.5e-3 + 1000 * (20e-6 + 500 * 1e-9))
    engine.end_step()
    assert engine.begin_step() == pytest.approx(6.5e-3 + 25e-6 + 1000 * 45e-9)


def test_a_cached_prefix_shortens_the_prefill():
    engine = Engine(small_blocks())
    cold = run(engine, Sequence(prompt("a", 8000), 1))
    assert run(engine, Sequence(prompt("a", 8000) + b"more", 1)) < cold / 10


def test_the_next_turn_reuses_the_reply():
    engine = Engine(small_blocks())
    first = Sequence(prompt("a", 32), 65)
    run(engine, first)
    assert cached(engine, prompt("a", 32) + first.reply + b"next") == 96


def test_adapters_and_salts_share_no_cache():
    engine = Engine(small_blocks())
    ways = [{}, {"adapter": "x"}, {"cache_salt": "x"}]
    assert [cached(engine, prompt("a", 33), **way) for way in ways * 2] == [0, 0, 0, 32, 32, 32]


def test_eviction_takes_the_tail_of_the_oldest_prompt():
    engine = Engine(small_blocks(kv_tokens=16 * 25))
    for letter in "abc":
        cached(engine, prompt(letter, 161))
    assert cached(engine, prompt("b", 161)) == 160
    assert cached(engine, prompt("a", 161)) == 64


def test_a_batch_takes_little_longer_than_one_request_and_speed_divides_time():
    alone = run(Engine(small_blocks()), Sequence(b"hi", 100))
    assert alone < run(Engine(small_blocks()), *(Sequence(b"hi", 100) for _ in range(20))) < 1.5 * alone
    assert run(Engine(small_blocks(speed=2)), Sequence(b"hi", 100)) == pytest.approx(alone / 2)


def test_decoding_goes_on_during_a_long_prefill():
    engine = Engine(small_blocks())
    short = Sequence(b"hi", 100)
    long = Sequence(prompt("a", 20_000), 1)
    engine.add(short)
    engine.add(long)
    step(engine, 5)
    assert (short.output_tokens, long.output_tokens) == (5, 0)


def test_an_adapter_waits_for_a_slot_and_pays_to_load():
    engine = Engine(small_blocks(max_loras=1))
    for adapter in ("x", "y", None):
        engine.add(Sequence(b"hi", 2, adapter))
    engine.begin_step()
    assert [sequence.adapter for sequence in engine.waiting] == ["y"]
    engine.end_step()
    run(engine)
    assert run(engine, Sequence(b"hi", 1, "y")) < run(engine, Sequence(b"hi", 1, "x"))


def test_blocks_are_allocated_as_tokens_come():
    engine = Engine(small_blocks(kv_tokens=1600, max_num_batched_tokens=160))
    engine.add(Sequence(prompt("a", 320), 1000))
    usage = []
    for steps in (1, 1, 160):
        step(engine, steps)
        usage.append(engine.cache.usage)
    assert usage == pytest.approx([0.1, 0.2, 0.3])


def test_a_request_waits_until_its_whole_prompt_fits():
    engine = Engine(small_blocks(kv_tokens=320, max_num_batched_tokens=32))
    late = Sequence(prompt("b", 300), 1)
    engine.add(Sequence(prompt("a", 30), 100))
    engine.add(late)
    step(engine, 50)
    assert engine.waiting == [late]
    assert engine.totals.preemptions == 0


def test_the_newest_request_is_preempted_and_goes_to_the_head_of_the_queue():
    engine = Engine(small_blocks(kv_tokens=320, max_num_seqs=2))
    oldest, newest, queued = (Sequence(prompt(letter, 64), 200) for letter in "abc")
    for sequence in (oldest, newest, queued):
        engine.add(sequence)
    step(engine, 110)
    assert (engine.running, engine.waiting) == ([oldest], [newest, queued])
    assert (engine.totals.preemptions, newest.output_tokens) == (1, 97)


def test_a_preempted_request_is_recomputed_and_counted_once():
    def outcome(kv_tokens):
        engine = Engine(small_blocks(kv_tokens=kv_tokens))
        sequences = [Sequence(prompt(letter, 1000), 600) for letter in "ab"]
        seconds = run(engine, *sequences)
        assert [(each.output_tokens, each.cached_tokens) for each in sequences] == [(600, 0)] * 2
        return seconds, engine.totals

    roomy_seconds, roomy = outcome(4000)
    tight_seconds, tight = outcome(2400)
    assert tight_seconds > roomy_seconds
    assert tight.seconds_between_tokens > roomy.seconds_between_tokens
    assert tight == replace(roomy, preemptions=1, seconds_between_tokens=tight.seconds_between_tokens)


def evicted(offload_tokens):
    """Gives an engine whose GPU has computed 8,000 tokens of "a", and then lost them."""
    engine = Engine(small_blocks(kv_tokens=8016, offload_tokens=offload_tokens))
    for letter in "ab":
        cached(engine, prompt(letter, 8001))
    return engine


def test_an_offload_hit_costs_more_than_a_gpu_hit_and_less_than_a_prefill():
    engine = evicted(20_000)
    offloaded, on_gpu = (run(engine, Sequence(prompt("a", 8001), 1)) for _ in range(2))
    assert 2 * on_gpu < offloaded < run(evicted(0), Sequence(prompt("a", 8001), 1)) / 4


@pytest.mark.parametrize(
    ("offload_tokens", "queries", "hits"), [(0, 0, 0), (12_000, 24_004, 4000), (20_000, 24_004, 8000)]
)
def test_the_offload_tier_is_asked_only_for_what_the_gpu_lacks(offload_tokens, queries, hits):
    engine = evicted(offload_tokens)
    assert [cached(engine, prompt("a", 8001)) for _ in range(2)] == [hits, 8000]
    totals = engine.totals
    assert (totals.cache_hits, totals.offload_queries, totals.offload_hits) == (8000, queries, hits)


def test_others_decode_while_a_request_loads_from_the_offload_tier():
    engine = Engine(small_blocks(kv_tokens=9000, offload_tokens=20_000))
    for letter in "ab":
        cached(engine, prompt(letter, 8001))
    loading = Sequence(prompt("a", 8001), 1)
    other = Sequence(b"hi", 100)
    engine.add(loading)
    engine.add(other)
    step(engine, 3)
    assert (engine.queued, other.output_tokens) == ([loading], 3)


REQUEST = st.tuples(
    st.sampled_from("abc"),
    st.integers(1, 200),
    st.integers(0, 120),
    st.sampled_from([None, None, None, *"xyz"]),
    st.integers(0, 30),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(REQUEST, max_size=20), st.sampled_from([0, 160, 2000]))
def test_any_mix_of_requests_and_aborts_ends_with_all_memory_free(requests, offload_tokens):
    engine = Engine(small_blocks(kv_tokens=320, max_num_batched_tokens=64, offload_tokens=offload_tokens))
    sequences = []
    for letter, length, reply, adapter, steps, abort in requests:
        step(engine, steps)
        sequences.append(Sequence(prompt(letter, length), reply, adapter))
        engine.add(sequences[-1])
        engine.begin_step()
        if abort:
            engine.abort(random.Random(length).choice(sequences[-3:]))
        engine.end_step()
        assert 0 <= engine.cache.usage <= 1
    run(engine)
    assert all(each.ending is Ending.ABORTED or each.output_tokens == each.max_tokens for each in sequences)
    assert all(each.finished for each in sequences)
    assert engine.cache.usage == 0
