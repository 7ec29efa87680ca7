from hypothesis import given
from hypothesis import strategies as st

from llmproxy.planning.record.block_ids import BlockIds
from llmproxy.planning.trace import BLOCK_TOKENS
from llmproxy.protocol.prompt_blocks import hash_blocks


def number(ids, *messages, tokens=None, session=b"", is_named=False):
    tokens = tokens or sum(map(len, messages)) // 4
    return ids.number(hash_blocks(messages)[::-1], tokens, session, is_named)


SYSTEM, QUESTION, OTHER = b"s" * 4400, b"q" * 2000, b"o" * 3000


def test_prompts_share_the_ids_of_their_common_start():
    ids = BlockIds(10)
    assert number(ids, SYSTEM, QUESTION) == ((10, 11, 12, 13), 0, -1, 10)
    assert number(ids, SYSTEM, OTHER) == ((10, 11, 14, 15), 1100, 12, 14)
    assert number(ids, SYSTEM, QUESTION) == ((10, 11, 12, 13), 1600, 13, 16)
    assert number(ids, OTHER) == ((17, 18), 0, -1, 17)


def test_a_next_turn_shares_just_the_tokens_that_the_engine_counted_for_the_last():
    ids = BlockIds(0)
    number(ids, SYSTEM, QUESTION, tokens=2100)
    assert number(ids, SYSTEM, QUESTION, OTHER, tokens=2600) == ((0, 1, 2, 3, 5, 6), 2100, 4, 0)


def test_a_named_session_is_one_conversation_whatever_its_prompts():
    ids = BlockIds(0)
    minted = number(ids, QUESTION, session=b"a")[3]
    assert number(ids, OTHER, session=b"a", is_named=True)[3] == minted
    assert number(ids, QUESTION, OTHER, session=b"b", is_named=True)[3] != minted


def test_a_prompt_in_use_keeps_its_ids_and_an_unused_one_is_forgotten():
    ids = BlockIds(0, generation=100)
    used, unused = number(ids, SYSTEM)[0], number(ids, OTHER)[0]
    for other in range(100):
        number(ids, b"%8d" % other * 200)
        assert number(ids, SYSTEM)[0] == used
    assert not set(number(ids, OTHER)[0]) & set(unused)


PROMPTS = st.tuples(st.lists(st.sampled_from([SYSTEM, QUESTION, b"x"]), max_size=4), st.integers(1, 4000))


@given(st.lists(PROMPTS, max_size=20), st.sampled_from([20, 1000]))
def test_an_id_has_one_size_and_one_parent_whatever_the_engine_counts(prompts, generation):
    ids, seen = BlockIds(0, generation), {}
    for messages, tokens in prompts:
        blocks = number(ids, *messages, tokens=tokens)[0]
        assert len(blocks) == -(-tokens // BLOCK_TOKENS)
        for place, block in enumerate(blocks):
            meaning = blocks[:place], min(tokens - place * BLOCK_TOKENS, BLOCK_TOKENS)
            assert seen.setdefault(block, meaning) == meaning
