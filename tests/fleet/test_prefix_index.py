from hypothesis import given
from hypothesis import strategies as st

from llmproxy.fleet import prefix_index
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.protocol.prompt import BLOCK_END, hash_blocks

ROOMY = 10**9


def blocks(*messages):
    return hash_blocks(messages)[::-1]


def paragraphs(letter, count):
    """A prompt of that many blocks of 256 bytes."""
    return blocks(*[letter * 256] * count)


def test_a_match_is_the_bytes_up_to_the_first_difference():
    index = PrefixIndex()
    index.touch(blocks(b"s" * 1000, b"first"), ROOMY, now=1)
    assert index.match(blocks(b"s" * 1000, b"first", b"more")).cached == 1005
    assert index.match(blocks(b"s" * 1000, b"other")).cached == 1000
    assert index.match(blocks(b"s" * 600 + b"x" * 400)).cached == 256 + 288
    assert index.match(blocks(b"x" + b"s" * 999, b"first")).cached == 0
    assert index.match([]).cached == 0


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    index, old, used, new = PrefixIndex(), paragraphs(b"a", 4), paragraphs(b"b", 4), paragraphs(b"c", 2)
    for prompt in (used, old, used, new):
        index.touch(prompt, 2048, now=1)
    assert [index.match(prompt).cached for prompt in (old, used, new)] == [512, 1024, 512]


def test_generated_tokens_take_room():
    index, prompt = PrefixIndex(), paragraphs(b"a", 4)
    index.touch(prompt, 1024, now=1)
    index.touch(paragraphs(b"b", 1), 1280, now=2, generated=256)
    assert index.match(prompt).cached == 768


def test_forgetting_a_prompt_keeps_what_was_cached_before_it():
    index, prompt = PrefixIndex(), blocks(b"s" * 300, b"u" * 700)
    index.touch(prompt, ROOMY, now=1)
    index.forget([block for block in prompt if block & BLOCK_END > 300])
    assert (index.match(prompt).cached, index.size) == (300, 300)


def test_the_number_of_blocks_is_bounded_whatever_the_capacity(monkeypatch):
    monkeypatch.setattr(prefix_index, "MAX_BLOCKS", 50)
    index = PrefixIndex()
    for number in range(500):
        index.touch(blocks(b"%d" % number), ROOMY, now=1)
    assert len(index) == 50
    assert index.match(blocks(b"499")).cached == 3


@given(st.lists(st.lists(st.sampled_from([b"a" * 5, b"b" * 10, b"c" * 25]), max_size=5), max_size=30))
def test_it_agrees_with_a_plain_model_of_the_engine(prompts):
    index, held = PrefixIndex(), []  # `held` has a (prefix, byte) pair for each byte, the oldest first.
    for messages in prompts:
        wanted = [(messages[: n + 1], at) for n, message in enumerate(messages) for at in range(len(message))]
        assert index.match(blocks(*messages)).cached == sum(entry in held for entry in wanted)
        index.touch(blocks(*messages), 100, now=1)
        held = ([entry for entry in held if entry not in wanted] + wanted[::-1])[-100:]
        assert index.size == len(held)


@given(st.lists(st.integers(0, 6), max_size=12))
def test_searching_many_indexes_gives_what_each_holds(depths):
    messages = [b"%d" % number * 100 for number in range(6)]
    indexes = [PrefixIndex() for _ in depths]
    for index, depth in zip(indexes, depths, strict=True):
        index.touch(blocks(*messages[:depth]), ROOMY, now=1)
    expected = [([0, *hash_blocks(messages)][depth], 100 * depth) for depth in depths]
    assert PrefixIndex.search(indexes, blocks(*messages)) == expected


def test_an_evicted_prompt_is_remembered_and_returns_with_a_larger_capacity():
    index, old, new = PrefixIndex(), paragraphs(b"a", 4), paragraphs(b"b", 4)
    index.touch(old, 1024, now=1)
    index.touch(new, 1024, now=2)
    assert index.match(old) == (old[0], 0, 1024, 1)
    index.resize(1536)
    assert (index.match(old).cached, index.size) == (512, 1536)
    index.resize(1024)
    index.forget_evicted(used_before=2)
    assert (index.match(old).remembered, len(index)) == (0, 4)


def test_the_working_set_counts_a_shared_prefix_once_and_leaves_out_the_old_and_the_parked():
    index, system = PrefixIndex(), b"s" * 200
    first, second, third = (blocks(system, letter * 100) for letter in (b"a", b"b", b"c"))
    for now, prompt in enumerate((first, second, third)):
        index.touch(prompt, ROOMY, now)
    assert [index.working_set(since) for since in (0, 1, 3)] == [500, 400, 0]
    assert [index.in_working_set(prompt[0], since=1) for prompt in (first, second)] == [200, 300]
    index.park(second[0])
    assert (index.working_set(0), index.in_working_set(second[0], since=0)) == (400, 200)


@given(st.lists(st.tuples(st.integers(0, 4), st.lists(st.sampled_from([b"a" * 9, b"b" * 20]), max_size=4))))
def test_any_sequence_of_changes_keeps_the_books(steps):
    index = PrefixIndex()
    for now, (step, messages) in enumerate(steps):
        prompt = blocks(*messages)
        if step == 0:
            index.forget(prompt[:2])
        elif step == 1:
            index.resize(30 * len(messages))
        elif step == 2:
            index.add_reply(prompt, 7, 80)
        else:
            index.touch(prompt, 80, now)
        assert 0 <= index.match(prompt).cached <= index.size <= index.working_set(0)
    index.resize(0)
    index.forget_evicted(len(steps))
    assert (index.size, len(index)) == (0, 0)
