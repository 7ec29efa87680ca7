import pytest

from llmproxy.planning.plan.fit import fit
from llmproxy.planning.plan.traffic import traffic_of
from llmproxy.sim import timing
from tests.planning.plan.recordings import KV_TOKENS, SPEED, changed, recording

CROWD = 12  # No server runs so many of the usual conversations at once.


def fitted(lines):
    recorded = traffic_of(lines, None)
    return fit(recorded, recorded.cache_size, 0, lambda _: None)


@pytest.mark.parametrize(
    "untold", [{}, {"cached_tokens": None}, {"cache_size": 0}, {"cached_tokens": None, "cache_size": 0}]
)
def test_the_costs_and_the_cache_are_found_whatever_the_engines_report(untold):
    engine, is_lower_bound, *_ = fitted(changed(recording(), **untold))
    assert engine.timing.step == pytest.approx(timing.STEP / SPEED, rel=0.1)
    assert engine.timing.prefill(4000, 0) == pytest.approx(timing.prefill_seconds(4000, 0) / SPEED, rel=0.1)
    assert engine.caching.tokens == pytest.approx(KV_TOKENS, rel=0.15)
    assert not is_lower_bound and engine.batch_sequences >= 256


def test_a_limit_on_sequences_is_found():
    assert fitted(recording(max_num_seqs=2)).engine.batch_sequences == 2


def test_one_wait_shows_a_limit_that_is_otherwise_unknown():
    assert fitted(recording(max_num_seqs=CROWD, crowd=CROWD + 1)).engine.batch_sequences == CROWD
    unlimited = fitted(recording(crowd=CROWD + 1))
    assert (unlimited.engine.batch_sequences, unlimited.sequences_at_least) == (256, CROWD + 1)


def test_a_cache_is_found_to_be_larger_than_reported():
    engine = fitted(changed(recording(), cache_size=KV_TOKENS // 2)).engine
    assert engine.caching.tokens == pytest.approx(KV_TOKENS, rel=0.15)
    assert engine.kv_tokens == KV_TOKENS // 2


@pytest.mark.parametrize("untold", [{}, {"cached_tokens": None}])
def test_conversations_that_began_before_the_recording_are_not_taken_for_misses(untold):
    lines = recording(kv_tokens=10**6)[60:]
    recorded = traffic_of(changed(lines, **untold), None)
    engine = fit(recorded, recorded.cache_size, 0, lambda _: None).engine
    assert engine.timing.prefill(1000, 0) == pytest.approx(timing.prefill_seconds(1000, 0) / SPEED, rel=0.1)
    warm = [(each.warm, real) for each, real in zip(recorded.requests, lines, strict=True) if each.warm]
    assert len(warm) >= 2
    assert all(tokens == pytest.approx(real.cached_tokens, rel=0.25) for tokens, real in warm)
