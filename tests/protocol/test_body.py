"""Reading a body, and rewriting its model."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmproxy.protocol.body import MAX_SEQUENCES, read_body
from llmproxy.protocol.errors import Refused, error_body
from llmproxy.protocol.rewrite import add_members, edit_members, set_form_model
from llmproxy.protocol.routes import find_route

JSON, FORM = "application/json", "multipart/form-data; boundary=b0undary"
CHAT, AUDIO = find_route("/v1/chat/completions"), find_route("/v1/audio/transcriptions")
ROUTES = [
    CHAT,
    AUDIO,
    *(find_route(f"/v1/{name}") for name in ("completions", "responses", "messages", "score")),
]
WORDS = st.sampled_from(
    [
        "model",
        "messages",
        "prompt",
        "input",
        "output",
        "role",
        "content",
        "type",
        "text",
        "tool_result",
        "tool_use",
        "tools",
        "system",
        "cache_salt",
        "n",
        "priority",
        "documents",
        "chat_template_kwargs",
        "reasoning",
        "suffix",
        "tool_choice",
        "tool_addition",
        "x-anthropic-billing-header",
        "max_tokens",
        "previous_response_id",
        '"model":"old"',
        "\\",
        "{",
        "}",
        "é",
        "�",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
SPACE = st.sampled_from(["", " ", "\r\n\t"])
NAMES = st.text(min_size=1, max_size=8)


def part(name, value, before=b""):
    return b'--b0undary\r\nContent-Disposition: form-data; %bname="%b"\r\n\r\n%b\r\n' % (before, name, value)


def form(*parts):
    return b"".join(parts) + b"--b0undary--\r\n"


def test_the_facts_of_a_json_body():
    body = json.dumps({"model": "m", "stream": True, "max_output_tokens": 9, "previous_response_id": "r"})
    facts = read_body(body.encode(), "", find_route("/v1/responses"))
    assert (facts.model, facts.stream, facts.max_tokens, facts.previous_response) == ("m", True, 9, "r")


@pytest.mark.parametrize(
    ("path", "limit"),
    [("/v1/chat/completions", 1), ("/v1/completions", 2), ("/v1/messages", 2), ("/v1/responses", 3)],
)
def test_each_api_has_its_own_name_for_the_limit(path, limit):
    body = b'{"max_completion_tokens": 1, "max_tokens": 2, "max_output_tokens": 3}'
    assert read_body(body, JSON, find_route(path)).max_tokens == limit


@pytest.mark.parametrize("limit", ["-1", "1e400", '"nine"', "[9]", "9" * 30])
def test_an_odd_limit_is_left_for_the_back_end_to_judge(limit):
    assert read_body(b'{"max_tokens": %b}' % limit.encode(), JSON, CHAT).max_tokens == 0


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("chat/completions", {"messages": [{}, {}]}, 1),
        ("chat/completions", {"n": 64}, 64),
        ("chat/completions", {"n": "64"}, 64),
        *(("chat/completions", {"n": odd}, 1) for odd in (None, 0, -3, 2.5, "many", [2])),
        ("chat/completions", {"n": 10**18}, MAX_SEQUENCES),
        ("chat/completions/batch", {"messages": [[{}], [{}]]}, 2),
        ("completions", {"n": 2, "best_of": 5, "prompt": "abc"}, 5),
        ("completions", {"n": 2, "prompt": ["a", "b", "c"]}, 6),
        ("completions", {"prompt": [1, 2, 3]}, 1),
        ("completions", {"prompt": [[1, 2, 3], [4]]}, 2),
        ("completions", {"prompt": []}, 1),
        ("messages", {"n": 64}, 1),
        ("responses", {"n": 64}, 1),
    ],
)
def test_sequences_are_choices_times_prompts(path, body, expected):
    assert read_body(json.dumps(body).encode(), JSON, find_route(f"/v1/{path}")).sequences == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((spelling, -50) for spelling in (-50, -50.0, "-50", " -5_0 ", "-50.0")),
        (0, 0),
        (True, 1),
        *((odd, None) for odd in (None, -1.5, "high", [1], float("nan"), float("inf"), "\ud800")),
    ],
    ids=ascii,
)
def test_priority_is_read_in_every_spelling_that_vllm_takes(value, expected):
    assert read_body(json.dumps({"priority": value}).encode(), JSON, CHAT).priority == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_what_pythons_json_reads_is_read(encoding):
    assert read_body('{"model": "é", "a": NaN, "b": "\\ud800"}'.encode(encoding), JSON, CHAT).model == "é"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "m"', "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        *(('{"model": "m"}'.encode(each), "JSON in UTF-8") for each in ("utf-16", "utf-16-be", "utf-32")),
        (b"[]", "must be a JSON object"),
        (b'{"model": 5}', "must be a string"),
        pytest.param(b'{"model": "%b"}' % (b"m" * 2000), "at most 1024", id="long name"),
        pytest.param(b"[" * 100_000, "nested too deeply|not valid JSON", id="deep"),
        pytest.param(b"[NaN," + b"[" * 100_000, "nested too deeply|not valid JSON", id="deep and lenient"),
    ],
)
def test_a_bad_body_gets_400_with_the_cause(body, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        read_body(body, JSON, CHAT)
    assert refusal.value.status == 400


@pytest.mark.parametrize("content_type", [FORM, 'Multipart/Form-Data; charset=utf-8; Boundary="b0undary"'])
def test_the_facts_of_a_form(content_type):
    body = form(
        part(b"model", b"first"), part(b"file", b"\0\r\n"), part(b"model", b"m"), part(b"stream", b"True")
    )
    facts = read_body(body, content_type, AUDIO)
    assert (facts.model, facts.stream) == ("m", True)


def test_a_files_name_cannot_pass_for_a_field():
    body = form(part(b"model", b"m"), part(b"file", b"sound", before=b'filename="a\\"; name=model;.wav"; '))
    assert read_body(body, FORM, AUDIO).model == "m"


@given(
    st.binary() | st.dictionaries(WORDS, VALUES).map(lambda value: json.dumps(value).encode()),
    st.sampled_from([JSON, FORM, "multipart/form-data"]),
    st.none() | st.integers(0, 60),
)
def test_reading_raises_nothing_but_a_refusal_that_can_be_sent(body, content_type, cut):
    for route in ROUTES:
        for sent in (body[:cut], form(part(b"model", body))[:cut]):
            try:
                read_body(sent, content_type, route)
            except Refused as refusal:
                assert json.loads(error_body(refusal))["error"]["message"]


@given(
    before=st.lists(st.tuples(WORDS, VALUES), max_size=3),
    after=st.lists(st.tuples(WORDS.filter(lambda key: key != "model"), VALUES), max_size=3),
    key=st.sampled_from(['"model"', '"\\u006Dode\\u006c"']),
    names=st.tuples(NAMES, NAMES),
    space=SPACE,
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_a_json_rewrite_changes_one_value_and_no_other_byte(before, after, key, names, space, mark):
    def members(pairs):
        return [f"{json.dumps(name)}:{space}{json.dumps(value, ensure_ascii=False)}" for name, value in pairs]

    def body(model):
        inside = f"{space},".join([*members(before), f"{key}{space}:{space}{model}", *members(after)])
        return f"{mark}{space}{{{inside}{space}}}{space}".encode("utf-8", "surrogatepass")

    old, new = body(json.dumps(names[0], ensure_ascii=False)), body(json.dumps(names[1]))
    assert read_body(old, JSON, CHAT).model == names[0]
    assert edit_members(old, {"model": names[1]}, present=["model"]) == new


UPLOADS = st.lists(
    st.binary()
    | st.sampled_from([b"\r\n", b"--", b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nx']),
    max_size=4,
).map(b"".join)
PARTS = st.lists(
    st.builds(part, st.sampled_from([b"file", b"model_name", b"the_model"]), UPLOADS), max_size=3
)


@given(PARTS, PARTS, NAMES, NAMES)
def test_a_form_rewrite_changes_one_value_and_no_other_byte(before, after, old, new):
    def body(model):
        return form(*before, part(b"model", model.encode()), *after)

    assert read_body(body(old), FORM, AUDIO).model == old
    assert set_form_model(body(old), b"b0undary", new) == body(new)


def test_a_rewrite_of_a_deep_body_works_or_is_refused():
    body = b'{"a":%b{"model":"inner"}%b,"model":"old"}' % (b"[" * 1000, b"]" * 1000)
    with suppress(Refused):  # how deep Python's own parser goes depends on its version
        assert edit_members(body, {"model": "new"}, present=["model"]) == body.replace(b"old", b"new")


@pytest.mark.parametrize(
    ("body", "changes", "expected"),
    [
        (b'{ "a" : 1.0e0 , "b":{"a":2} }', {"a": [3]}, b'{ "a" : [3] , "b":{"a":2} }'),
        (b'{"a":1, "b":"\xc3\xa9", "a":3}', {"a": None}, b'{"b":"\xc3\xa9"}'),
        (b'{"a":1,\n"b":2\n}', {"b": None, "c": "\xe9"}, b'{"a":1,"c":"\\u00e9"\n}'),
        (b'{"\\u0061":1}', {"a": None, "b": True}, b'{"b":true}'),
        (b"{ }", {"a": 1, "b": None}, b'{"a":1 }'),
    ],
)
def test_editing_members_leaves_the_other_bytes(body, changes, expected):
    assert edit_members(body, changes) == expected


@given(
    st.dictionaries(WORDS.filter(lambda name: name != "cache_salt"), VALUES, max_size=3),
    SPACE,
    st.sampled_from(["", "\ufeff"]),
)
def test_a_member_is_added_to_any_object(members, space, mark):
    body = f"{mark}{space}{json.dumps(members)[:-1]}{space}}}{space}".encode()
    assert json.dumps(json.loads(add_members(body, {"cache_salt": "s"}))) == json.dumps(
        members | {"cache_salt": "s"}
    )
