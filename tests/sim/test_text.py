import re

from hypothesis import given, settings
from hypothesis import strategies as st

from llmproxy.sim.text import generate, tokens_to_natural_end
from llmproxy.sim.tokens import from_token_ids, token_ids


@settings(derandomize=True, deadline=None)
@given(st.text(), st.integers(0, 80))
def test_a_prompt_with_the_start_of_its_reply_gets_the_rest(text, cut):
    prompt = text.encode()
    reply = generate(prompt, 80)
    delivered = reply[: 4 * cut]
    as_ids = from_token_ids([*token_ids(prompt), *token_ids(delivered)])
    for resumed in (prompt + delivered, as_ids):
        assert delivered + generate(resumed, 80 - cut) == reply
        assert tokens_to_natural_end(resumed, 64) == max(0, tokens_to_natural_end(prompt, 64) - cut)


def test_prompts_that_differ_in_one_early_byte_get_different_replies():
    replies = {generate(b"%03d" % number + b"same " * 1000, 32) for number in range(1000)}
    assert len(replies) == 1000


def test_a_lost_or_repeated_token_changes_what_follows():
    reply = generate(b"Hello", 100)
    for cut in range(8, 200, 4):
        for wrong in (reply[4:cut], reply[:cut] + reply[cut - 4 : cut]):
            assert generate(b"Hello" + wrong, 30) not in reply


def test_a_long_reply_is_whole_sentences_and_does_not_repeat_itself():
    *sentences, _ = generate(b"Hello", 50_000).decode().split(".")
    assert all(re.fullmatch(r" [A-Z][a-z]+( [a-z]+){5}", sentence) for sentence in sentences)
    assert len({word for sentence in sentences for word in sentence.split()}) == 63
    triples = list(zip(sentences, sentences[1:], sentences[2:], strict=False))
    assert len(set(triples)) == len(triples)
