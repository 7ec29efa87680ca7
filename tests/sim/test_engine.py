from hypothesis import given, settings
from hypothesis import strategies as st

from llmproxy.sim.engine import Engine, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import reply_text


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


def cached(engine, text, **options):
    sequence = Sequence(text, 1, **options)
    run(engine, sequence)
    return sequence.cached_tokens


def test_a_cached_prefix_shortens_the_prefill():
    engine = Engine(SimSettings())
    cold = run(engine, Sequence(prompt("a", 8000), 1))
    assert run(engine, Sequence(prompt("a", 8000) + b"more", 1)) < cold / 10


def test_the_next_turn_reuses_the_reply():
    engine = Engine(SimSettings())
    run(engine, Sequence(prompt("a", 32), 64))
    assert cached(engine, prompt("a", 32) + reply_text(0, 64).encode() + b"next") == 96


def test_adapters_and_salts_share_no_cache():
    engine = Engine(SimSettings())
    ways = [{}, {"adapter": "x"}, {"cache_salt": "x"}]
    assert [cached(engine, prompt("a", 33), **way) for way in ways * 2] == [0, 0, 0, 32, 32, 32]


def test_eviction_takes_the_tail_of_the_oldest_prompt():
    engine = Engine(SimSettings(kv_tokens=16 * 25))
    for letter in "abc":
        cached(engine, prompt(letter, 161))
    assert cached(engine, prompt("b", 161)) == 160
    assert cached(engine, prompt("a", 161)) == 64


def test_a_batch_takes_little_longer_than_one_request_and_speed_divides_time():
    alone = run(Engine(SimSettings()), Sequence(b"hi", 100))
    assert alone < run(Engine(SimSettings()), *(Sequence(b"hi", 100) for _ in range(20))) < 1.5 * alone
    assert run(Engine(SimSettings(speed=2)), Sequence(b"hi", 100)) == alone / 2


def test_decoding_goes_on_during_a_long_prefill():
    engine, short, long = Engine(SimSettings()), Sequence(b"hi", 100), Sequence(prompt("a", 20_000), 1)
    engine.add(short)
    engine.add(long)
    for _ in range(5):
        engine.begin_step()
        engine.end_step()
    assert (short.output_tokens, long.output_tokens) == (5, 0)


def test_an_adapter_waits_for_a_slot_and_pays_to_load():
    engine = Engine(SimSettings(max_loras=1))
    for adapter in ("x", "y", None):
        engine.add(Sequence(b"hi", 2, adapter))
    engine.begin_step()
    assert [sequence.adapter for sequence in engine.waiting] == ["y"]
    engine.end_step()
    run(engine)
    assert run(engine, Sequence(b"hi", 1, "y")) < run(engine, Sequence(b"hi", 1, "x"))


REQUEST = st.tuples(
    st.sampled_from("ab"),
    st.integers(1, 200),
    st.integers(0, 40),
    st.sampled_from([None, *"xyz"]),
    st.booleans(),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(REQUEST, max_size=20))
def test_any_mix_of_requests_and_aborts_ends_with_all_memory_free(requests):
    engine, sequences = Engine(SimSettings(kv_tokens=320, max_num_batched_tokens=64)), []
    for letter, length, reply, adapter, abort in requests:
        sequences.append(Sequence(prompt(letter, length), reply, adapter))
        engine.add(sequences[-1])
        engine.begin_step()
        if abort:
            engine.abort(sequences[len(sequences) // 2])
        engine.end_step()
        assert 0 <= engine.cache.usage <= 1
    run(engine)
    assert all(sequence.finished for sequence in sequences)
    assert engine.cache.usage == 0
