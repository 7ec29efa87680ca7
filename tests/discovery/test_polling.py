import pytest

from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.polling import PollResult, poll


# A letter is a set of one endpoint, 0 is an empty set and ! is a failure.
@pytest.mark.parametrize(
    ("readings", "updates"),
    [
        pytest.param("aabb", "ab", id="only changes"),
        pytest.param("0a", "0a", id="empty at first is reported at once"),
        pytest.param("a0a0b", "ab", id="empty once is ignored"),
        pytest.param("a000", "a0", id="empty twice is believed"),
        pytest.param("a0!0", "a!", id="a failure does not confirm emptiness"),
        pytest.param("a!!aa", "a!!a", id="recovery repeats the set"),
        pytest.param("a!0a", "a!a", id="recovery after a moment of emptiness"),
        pytest.param("0!0", "0!0", id="recovery of an empty set"),
    ],
)
async def test_what_is_reported(readings, updates):
    script = [
        PollResult(0, failure="!") if each == "!" else PollResult(0, tuple(each.strip("0")))
        for each in readings
    ]

    async def read():
        return script.pop(0)

    seen = ""
    with pytest.raises(IndexError):
        async for update in poll(read):
            seen += update.reason if isinstance(update, DiscoveryFailure) else "".join(update) or "0"
    assert seen == updates
