import random

import pytest

from llmproxy.fleet.estimates import TokenLength


def taught(samples):
    length = TokenLength()
    for size, tokens in samples:
        length.observe(size, tokens)
    return length


@pytest.mark.parametrize(
    ("size", "tokens", "expected"),
    [
        pytest.param(25_000, 10_000, 2.5, id="CJK"),
        pytest.param(1100, 1000, 1.1, id="digits in short prompts"),
        pytest.param(25_000, 1, 8, id="upper bound"),
        pytest.param(25_000, 10**9, 1, id="lower bound"),
        pytest.param(100, 90, 4, id="short prompts say nothing"),
        pytest.param(25_000, 0, 4, id="no count"),
        pytest.param(25_000, -5, 4, id="negative count"),
    ],
)
def test_bytes_per_token_is_learned_in_some_tens_of_replies(size, tokens, expected):
    assert taught([(size, tokens)] * 60).bytes_per_token == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("replies_before", [0, 100])
@pytest.mark.parametrize("size", [2000, 10**9])
@pytest.mark.parametrize("tokens", [1, 10**9, 10**400], ids=["one", "huge", "past a float"])
def test_no_reply_moves_the_estimate_far_or_for_long(replies_before, size, tokens):
    length = taught([(2000, 500)] * replies_before)
    length.observe(size, tokens)
    assert length.bytes_per_token == pytest.approx(4, rel=0.031)
    for _ in range(30):
        length.observe(2000, 500)
    assert length.bytes_per_token == pytest.approx(4, rel=0.005)


def test_long_prompts_outweigh_as_many_short_ones():
    assert taught([(1200, 600), (100_000, 20_000)] * 50).bytes_per_token == pytest.approx(5, rel=0.05)


def test_a_steady_trickle_of_wrong_counts_does_not_add_up():
    dice = random.Random(1)
    samples = [(8000, 10**9 if dice.random() < 0.1 else 2000) for _ in range(500)]
    assert taught(samples).bytes_per_token == pytest.approx(4, rel=0.1)
