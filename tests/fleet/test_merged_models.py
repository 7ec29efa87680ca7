"""A pool's models are the same, in whatever order its endpoints' lists came and went."""

import math

import orjson
from hypothesis import given
from hypothesis import strategies as st

from llmproxy.fleet.merged_models import MergedModels
from llmproxy.protocol.model_list import ListedModel, parse_model_list

ENDPOINTS = range(4)
LISTS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([None, 10, 20]))


@given(st.lists(st.tuples(st.sampled_from(ENDPOINTS), LISTS)))
def test_changes_add_up_to_the_present_lists(changes):
    merged = MergedModels()
    for endpoint, lengths in changes:
        merged.update(endpoint, {name: ListedModel(None, length, {}) for name, length in lengths.items()})
        merged.names(ENDPOINTS)
    merged.forget_unlisted()
    present = [pair for _, lengths in sorted(dict(changes).items()) for pair in lengths.items()]
    longest = {name: max(length or 0 for other, length in present if other == name) for name, _ in present}
    assert merged.names(ENDPOINTS) == list(longest)
    assert {name: model.max_tokens or 0 for name, model in merged.by_name.items()} == longest
    assert merged.shortest_context == min((length for _, length in present if length), default=math.inf)


def test_an_entry_is_kept_once_unless_it_really_differs():
    def page(**fields):
        return orjson.dumps({"data": [{"id": "m", **fields}]})

    known = parse_model_list(page(root="a", created=1))
    assert parse_model_list(page(root="a", created=2), known)["m"] is known["m"]
    other = parse_model_list(page(root="b", created=1), known)
    assert (other != known, other["m"].root) == (True, "b")
