from hypothesis import given
from hypothesis import strategies as st

from llmproxy.fleet import prefix_index
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.protocol.prompt import hash_blocks

ROOMY = 10**9


def blocks(*messages):
    return hash_blocks(messages)[::-1]


def paragraphs(letter, count):
    """A prompt of that many blocks of 256 bytes."""
    return blocks(*[letter * 256] * count)


def test_a_match_is_the_bytes_up_to_the_first_difference():
    index = PrefixIndex()
    index.touch(blocks(b"s" * 1000, b"first"), ROOMY)
    assert index.match(blocks(b"s" * 1000, b"first", b"more")) == 1005
    assert index.match(blocks(b"s" * 1000, b"other")) == 1000
    assert index.match(blocks(b"s" * 600 + b"x" * 400)) == 256 + 288
    assert index.match(blocks(b"x" + b"s" * 999, b"first")) == 0
    assert index.match([]) == 0


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    index, old, used, new = PrefixIndex(), paragraphs(b"a", 4), paragraphs(b"b", 4), paragraphs(b"c", 2)
    for prompt in (used, old, used, new):
        index.touch(prompt, 2048)
    assert [index.match(prompt) for prompt in (old, used, new)] == [512, 1024, 512]


def test_generated_tokens_take_room():
    index, prompt = PrefixIndex(), paragraphs(b"a", 4)
    index.touch(prompt, 1024)
    index.displace(256, 1024)
    assert index.match(prompt) == 768


def test_forgetting_a_prompt_keeps_what_was_cached_before_it():
    index, prompt = PrefixIndex(), blocks(b"s" * 300, b"u" * 700)
    index.touch(prompt, ROOMY)
    index.forget(prompt, keep=300)
    assert (index.match(prompt), index.size) == (300, 300)


def test_the_number_of_blocks_is_bounded_whatever_the_capacity(monkeypatch):
    monkeypatch.setattr(prefix_index, "MAX_BLOCKS", 50)
    index = PrefixIndex()
    for number in range(500):
        index.touch(blocks(b"%d" % number), ROOMY)
    assert len(index) == 50
    assert index.match(blocks(b"499")) == 3


@given(st.lists(st.lists(st.sampled_from([b"a" * 50, b"b" * 100, b"c" * 256]), max_size=5), max_size=30))
def test_it_agrees_with_a_plain_model_of_the_engine(prompts):
    index, held, capacity = PrefixIndex(), [], 1000  # held: whole prefixes with their sizes, oldest first
    for messages in prompts:
        prefixes = [(messages[: n + 1], len(message)) for n, message in enumerate(messages)]
        assert index.match(blocks(*messages)) == sum(entry[1] for entry in prefixes if entry in held)
        index.touch(blocks(*messages), capacity)
        held = [entry for entry in held if entry not in prefixes] + prefixes[::-1]
        while sum(size for _, size in held) > capacity:
            del held[0]
        assert index.size == sum(size for _, size in held)


@given(st.lists(st.integers(0, 6), max_size=12))
def test_searching_many_indexes_gives_what_each_holds(depths):
    messages = [b"%d" % number * 100 for number in range(6)]
    indexes = [PrefixIndex() for _ in depths]
    for index, depth in zip(indexes, depths, strict=True):
        index.touch(blocks(*messages[:depth]), ROOMY)
    assert PrefixIndex.search(indexes, blocks(*messages)) == [[0, *hash_blocks(messages)][n] for n in depths]
