from llmproxy.fleet.popularity import Popularity


def test_hits_fade_with_time():
    popularity = Popularity()
    for _ in range(16):
        popularity.count(1, now=100)
    popularity.count(2, now=131)
    assert popularity.hits == {1: 8, 2: 1}
    popularity.count(3, now=1000)
    assert popularity.hits == {3: 1}


def test_one_off_prefixes_are_bounded_and_leave_a_common_one():
    popularity = Popularity()
    for block in range(1, 50_000):
        popularity.count(block, now=1)
        popularity.count(0, now=1)
    assert len(popularity.hits) <= 8192
    assert popularity.hits[0] > 1000
