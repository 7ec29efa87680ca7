"""What readers make of replies: the same facts for any split, and none from text that a client chose."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmproxy.protocol.replies import document, reader_for
from llmproxy.protocol.replies.document import Document
from llmproxy.protocol.replies.facts import Kind
from llmproxy.protocol.replies.stream import EventStream
from llmproxy.protocol.routes import Api
from tests.support.recordings import RECORDINGS, api_of, recorded

STREAMS = [
    str(path.relative_to(RECORDINGS).with_suffix(""))
    for path in sorted(RECORDINGS.rglob("*.http"))
    if b"\ndata: " in path.read_bytes()
]
MISLEADING = [
    '"finish_reason":"abort"',
    '"usage":{"prompt_tokens":7,"completion_tokens":7}',
    'data: {"error":{"code":500}}\n\n',
    "\n\ndata: [DONE]\n\n",
    '"id":"resp_stolen"',
    '"type":"response.completed"',
    '"content":"',
    "\\",
    '"}]}',
]
texts = st.lists(st.sampled_from(MISLEADING) | st.text(max_size=5), min_size=1, max_size=4).map("".join)
values = st.recursive(
    st.sampled_from([None, "abort", 0, 500, True, "resp_stolen"]) | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["finish_reason", "usage", "error", "id", "type", "choices"]), inner
        )
    ),
    max_leaves=8,
)


def facts_of(reader):
    return reader.id, reader.usage, reader.error, reader.aborted, reader.has_output, reader.finished


def split(data, cuts):
    places = sorted(cut % (len(data) + 1) for cut in cuts)
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


def read_stream(api, pieces):
    """Tries the short path first for each piece, as an attempt does."""
    stream, events = EventStream(reader_for(api)), []
    for piece in pieces:
        if stream.take_text_event(piece):
            events.append((Kind.CONTENT, piece))
        else:
            events += [event[:2] for event in stream.feed(piece)]
    events += [event[:2] for event in stream.end()]
    return stream.reader, events


def read_body(api, pieces):
    whole, reader = Document(), reader_for(api)
    for piece in pieces:
        whole.feed(piece)
    reader.read_body(whole.value())
    return reader


def events_of(body):
    return [text + b"\n\n" for text in body.split(b"\n\n") if text]


def with_edited_events(body, edit):
    def edited(line):
        return b"data: " + json.dumps(edit(json.loads(line[6:]))).encode() if line[:7] == b"data: {" else line

    return b"\n".join(map(edited, body.split(b"\n")))


@pytest.mark.parametrize("name", STREAMS)
@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, 10_000), max_size=30), line_end=st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_any_split_gives_the_same_events_and_facts(name, cuts, line_end):
    api, body = api_of(name), recorded(name).body
    reader, events = read_stream(api, [body])
    assert b"".join(raw for _, raw in events) == body
    by_event, same_events = read_stream(api, events_of(body))
    assert (facts_of(by_event), same_events) == (facts_of(reader), events)
    other, split_events = read_stream(api, split(body.replace(b"\n", line_end), cuts))
    assert facts_of(other) == facts_of(reader)
    assert [kind for kind, _ in split_events] == [kind for kind, _ in events]


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize("name", ["chat_stream_usage", "messages_stream", "responses_stream"])
@settings(max_examples=25)
@given(text=texts, echo=values)
def test_nothing_that_a_stream_echoes_changes_its_facts(engine, name, text, echo):
    def edit(data):
        if "response" in data:
            data["response"] = {"metadata": echo, "instructions": text, **data["response"], "tools": [echo]}
        for holder in (data, data.get("delta"), *(choice["delta"] for choice in data.get("choices", ()))):
            for member in ("content", "text", "delta"):
                if isinstance(holder, dict) and isinstance(holder.get(member), str) and holder[member]:
                    holder[member] = text or "x"
        return data

    api, body = api_of(name), recorded(f"{engine}/{name}").body
    plain, plain_events = read_stream(api, [body])
    echoing, events = read_stream(api, events_of(with_edited_events(body, edit)))
    assert facts_of(echoing) == facts_of(plain)
    assert [kind for kind, _ in events] == [kind for kind, _ in plain_events]
    assert (plain.usage[:2], plain.failed) == ((33, 6), False)


@pytest.mark.parametrize("name", ["chat", "completions", "messages", "responses"])
@settings(max_examples=40)
@given(echo=values, cuts=st.lists(st.integers(0, 10_000), max_size=20), indent=st.sampled_from([None, 1]))
def test_an_outline_has_the_facts_of_the_whole_body(name, echo, cuts, indent):
    api, body = api_of(name), recorded(f"vllm/{name}").body
    expected = facts_of(read_body(api, [body]))
    echoing = json.dumps({"first": echo, **json.loads(body), "metadata": echo}, indent=indent).encode()
    assert facts_of(read_body(api, [echoing])) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "PARSED_WHOLE", 0)
        assert facts_of(read_body(api, split(echoing, cuts))) == expected
    assert expected[1].output == 6


@pytest.mark.parametrize(
    ("name", "aborted", "status", "has_output"),
    [
        ("abort_chat_stream_queued", True, None, False),
        ("abort_chat_stream_with_stop", True, None, True),
        ("abort_messages_stream_queued", True, None, False),
        ("abort_responses_stream_queued", True, None, False),
        ("killed_chat_stream", False, 500, True),
        ("killed_messages_stream", False, 500, True),
        ("killed_messages_stream_queued", False, 500, False),
    ],
)
def test_each_way_in_which_vllm_stops_is_a_failure(name, aborted, status, has_output):
    reader, events = read_stream(api_of(name), [recorded(f"vllm/sigterm/{name}").body])
    assert (reader.aborted, reader.error and reader.error.status) == (aborted, status)
    assert (reader.has_output, events[-1][0]) == (has_output, Kind.FAILURE)
    assert (Kind.CONTENT in dict(events)) == has_output


def test_a_message_that_stops_with_no_reason_was_aborted():
    body = recorded("vllm/messages_stream").body.replace(b'"max_tokens"', b"null")
    reader, events = read_stream(Api.MESSAGES, [body])
    assert reader.aborted
    assert [kind for kind, _ in events[-2:]] == [Kind.PRELUDE, Kind.FAILURE]


def test_a_reply_that_ends_at_its_first_token_was_not_aborted():
    body = recorded("vllm/sigterm/abort_messages_stream_queued").body
    assert not read_stream(Api.MESSAGES, [body.replace(b'"output_tokens":0,', b'"output_tokens":1,')])[
        0
    ].failed


def test_usage_is_found_however_much_surrounds_it():
    fields = json.loads(recorded("vllm/chat").body)
    logprobs = [{"token": "]}", "bytes": [1, 2], "top": [{"bytes": [3]}]}] * 20_000
    fields["choices"][0]["logprobs"] = {"content": logprobs}
    body = json.dumps({**fields, "prompt_token_ids": list(range(200_000))}).encode()
    assert read_body(Api.CHAT, split(body, range(0, len(body), 65_521))).usage[:2] == (33, 6)


def test_a_large_opening_event_is_no_token():
    def edit(data):
        return {**data, "response": {"instructions": "x\n" * 300_000, **data["response"]}}

    opening = with_edited_events(events_of(recorded("llamacpp/responses_stream").body)[0], edit)
    for pieces in ([opening], split(opening, range(0, len(opening), 50_000))):
        reader, events = read_stream(Api.RESPONSES, pieces)
        assert (events, reader.has_output) == ([(Kind.PRELUDE, opening)], False)
        assert reader.id.startswith("resp_")


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize("name", ["chat_stream", "completions_stream", "messages_stream", "responses_stream"])
def test_text_events_after_the_first_need_no_parsing(engine, name):
    stream, taken = EventStream(reader_for(api_of(name))), 0
    for event in events_of(recorded(f"{engine}/{name}").body):
        if stream.take_text_event(event):
            taken += 1
        else:
            stream.feed(event)
    assert taken >= 4
    assert stream.reader.finished


@pytest.mark.parametrize("api", list(Api))
@given(
    data=st.dictionaries(st.sampled_from(["choices", "usage", "error", "type", "delta", "response"]), values)
)
def test_no_shape_makes_a_reader_raise(api, data):
    body = json.dumps(data).encode()
    read_body(api, [body])
    assert read_stream(api, [b"data: %b\n\n" % body] * 2)[1][1][1] == b"data: %b\n\n" % body


@pytest.mark.parametrize("piece", [1, 7, 50, 1000])
def test_brackets_in_strings_do_not_end_what_an_outline_leaves_out(monkeypatch, piece):
    monkeypatch.setattr(document, "PARSED_WHOLE", 0)
    data = [{"object": "]}" * index + "[", "embedding": [[0.5] * 40, []]} for index in range(9)]
    body = json.dumps({"data": data, "usage": {"prompt_tokens": 3}}).encode()
    outline = document.Document()
    for start in range(0, len(body), piece):
        outline.feed(body[start : start + piece])
    assert outline.value() == {"data": None, "usage": {"prompt_tokens": 3}}
