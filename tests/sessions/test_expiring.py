from hypothesis import given
from hypothesis import strategies as st

from llmproxy.sessions import state_key
from llmproxy.sessions.expiring import ExpiringMap


def key(number):
    return state_key("", str(number))


def test_an_entry_ends_a_ttl_after_its_last_write():
    entries = ExpiringMap(10, ttl=5)
    entries.put(key(1), b"first", now=0)
    entries.put(key(1), b"second", now=3)
    assert entries.get(key(1), now=7.9) == b"second"
    assert entries.get(key(1), now=8) is None


def test_sweeps_free_the_ended_entries_of_every_shard_and_no_others():
    entries = ExpiringMap(100_000, ttl=5)
    for number in range(200):
        entries.put(key(number), b"v", now=0)
    for number in range(50):
        entries.put(key(number), b"v", now=4)
    for _ in range(256):
        entries.sweep(now=6)
    assert set(entries.walk()) == {key(number) for number in range(50)}


def test_a_full_map_drops_what_was_written_longest_ago():
    entries = ExpiringMap(3, ttl=100)
    for now, number in enumerate([1, 2, 3, 1, 4]):
        entries.put(key(number), b"v", now)
    assert [number for number in (1, 2, 3, 4) if entries.get(key(number), 5)] == [1, 3, 4]


def test_a_map_made_smaller_shrinks_as_it_is_written():
    entries = ExpiringMap(1000, ttl=100)
    for number in range(2000):
        entries.put(key(number), b"v", 0)
        if number == 1000:
            entries.resize(100)
    assert len(entries) <= 100


@given(st.integers(1, 20), st.lists(st.integers(0, 50)))
def test_the_bound_holds_and_the_latest_write_is_kept(capacity, numbers):
    entries = ExpiringMap(capacity, ttl=1000)
    for now, number in enumerate(numbers):
        entries.put(key(number), b"%d" % now, now)
        assert len(entries) <= capacity
        assert entries.get(key(number), now) == b"%d" % now
