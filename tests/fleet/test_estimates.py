import pytest

from llmproxy.fleet.estimates import TokenLength


@pytest.mark.parametrize(
    ("size", "tokens", "expected"),
    [(25_000, 10_000, 2.5), (25_000, 1, 8), (25_000, 10**9, 1), (100, 90, 4), (25_000, 0, 4)],
    ids=["learned", "upper bound", "lower bound", "short prompts say nothing", "no count"],
)
def test_bytes_per_token(size, tokens, expected):
    length = TokenLength()
    for _ in range(50):
        length.observe(size, tokens)
    assert length.bytes_per_token == pytest.approx(expected, rel=0.01)
