"""What cannot be continued safely is cut visibly, and the metric says why."""

import json
import re

import pytest

from llmproxy.fleet.problems import problems_of
from llmproxy.protocol.routes import Api
from tests.resume.streams import ask, body_for, canonical, split_events, text_of
from tests.support.backend import event
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "look"}}
TOOL_CALL = {"index": 0, "delta": {"tool_calls": [{"index": 0, "function": {"name": "look"}}]}}


async def assert_cut(gateway, result, body=None, events=4):
    """The client has had the first server's events and then an error, and nothing else."""
    got = await ask(gateway, Api.CHAT, body or body_for(Api.CHAT), f"e{events}")
    *delivered, error = split_events(got.stream)
    assert (got.is_cut, len(delivered), b"upstream_reset" in error) == (True, events, True)
    await gateway.until_metric("llmproxy_resumes_total", 1, result=result)


@pytest.mark.parametrize(
    ("result", "fields"),
    [
        ("several_choices", {"n": 2}),
        ("structured_output", {"response_format": {"type": "json_object"}}),
        ("structured_output", {"structured_outputs": {"regex": ".*"}}),
        ("structured_output", {"tools": [TOOL], "tool_choice": "required"}),
        ("structured_output", {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}),
        ("media", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("parameter", {"echo": True}),
        ("parameter", {"bad_words": ["no"]}),
        ("parameter", {"stop": ["END" * 1000]}),
        ("needs_opt_in", {"seed": 1}),
        ("needs_opt_in", {"presence_penalty": 0.5}),
    ],
)
async def test_a_request_that_cannot_be_continued_goes_to_no_other_server(cutting, result, fields):
    gateway, relay = await cutting()
    await assert_cut(gateway, result, body_for(Api.CHAT, **fields))
    assert [len(each.requests) for each in relay.backends] == [1, 0, 0]


async def test_a_begun_tool_call_is_not_continued(cutting):
    gateway, relay = await cutting()
    call = b"data: %b\n\n" % json.dumps({"choices": [TOOL_CALL]}).encode()
    relay.edit = lambda stream, earlier: b"".join(split_events(stream)[:3]) + call
    await assert_cut(gateway, "tool_call", body_for(Api.CHAT, tools=[TOOL]))


@pytest.mark.parametrize(("api", "cut"), [(Api.CHAT, "e4"), (Api.MESSAGES, "e4"), (Api.RESPONSES, "e6")])
async def test_a_prompt_of_the_right_length_and_another_text_is_refused(cutting, api, cut):
    gateway, relay = await cutting()
    relay.edit_request = lambda body: re.sub(
        rb'("role":"assistant".*?"(?:content|text)":")(\w| \w)',
        lambda found: found[1] + found[2].swapcase(),
        body,
    )
    got = await ask(gateway, api, body_for(api), cut)
    assert (got.is_cut, len(split_events(got.stream))) == (True, int(cut[1:]) + 1)
    await gateway.until_metric("llmproxy_resumes_total", 1, result="needs_flag")
    assert "--enable-prompt-token-ids" in " ".join(problems_of(gateway.endpoint("b")))


async def test_text_that_ends_inside_a_character_is_not_sent_on(cutting):
    gateway, relay = await cutting()
    relay.edit = lambda stream, earlier: b"".join(split_events(stream)[:3]) + event("\ufffd")
    await assert_cut(gateway, "not_plain_text")


async def test_another_model_never_continues_a_stream(cutting):
    gateway, relay = await cutting()
    relay.edit = lambda stream, earlier: stream.replace(b'"model":"m"', b'"model":"x"') if earlier else stream
    await assert_cut(gateway, "other_weights")


async def test_another_checkpoint_under_the_same_name_never_continues_a_stream(cutting):
    gateway, relay = await cutting()
    relay.backends[0].models = [{"id": "m", "root": "/checkpoints/old"}]
    await eventually(lambda: gateway.endpoint("a").models["m"].root)
    await assert_cut(gateway, "other_weights")


@pytest.mark.parametrize("config", [{"resume": {"enabled": False}}, {"pool": {"resume": {"enabled": False}}}])
async def test_resuming_can_be_turned_off(cutting, config):
    gateway, _ = await cutting(**config)
    await assert_cut(gateway, "disabled")


async def test_with_no_other_server_the_stream_is_cut(cutting):
    gateway, relay = await cutting()
    await gateway.reload(pools={"default": pool_of(relay.backends[0])})
    await assert_cut(gateway, "no_endpoint")


async def test_a_server_that_fails_while_it_takes_over_is_passed_by(cutting):
    gateway, relay = await cutting()
    relay.backends[1].script = lambda received: received.reply(status=503)
    body = body_for(Api.CHAT)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert canonical(got.stream) == canonical(await relay.uncut(Api.CHAT, body))
    assert [len(each.requests) for each in relay.backends] == [1, 1, 7]


@pytest.mark.parametrize("fields", [{"seed": 1}, {"frequency_penalty": 0.5}])
async def test_an_operator_can_allow_more(cutting, fields):
    gateway, relay = await cutting(resume={"allow": ["stop", "seed", "penalties"]})
    body = body_for(Api.CHAT, **fields)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert (text_of(got.stream), got.is_cut) == (text_of(await relay.uncut(Api.CHAT, body)), False)


async def test_nothing_is_resumed_for_a_client_that_has_left(cutting):
    gateway, relay = await cutting()
    relay.ending = lambda received: received.hang()
    reply = await gateway.open_chat(stream=True, headers={"X-Cuts": "e4"})
    reply.close()
    await relay.backends[0].requests[0].closed.wait()
    await gateway.until_metric("llmproxy_in_flight_requests", 0)
    assert [len(each.requests) for each in relay.backends] == [1, 0, 0]


@pytest.mark.parametrize("status", [401, 404, 429])
async def test_a_server_that_refuses_to_take_over_is_passed_by(cutting, status):
    gateway, relay = await cutting()
    relay.backends[1].script = lambda received: received.reply(status=status)
    body = body_for(Api.CHAT)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert canonical(got.stream) == canonical(await relay.uncut(Api.CHAT, body))


@pytest.mark.parametrize(
    ("api", "whole", "aborted"),
    [(Api.CHAT, b'"length"', b'"abort"'), (Api.MESSAGES, b'"max_tokens"', b"null")],
)
async def test_an_abort_ends_in_an_error_if_it_cannot_go_on(cutting, api, whole, aborted):
    gateway, relay = await cutting(resume={"enabled": False})
    relay.edit = lambda stream, earlier: stream.replace(whole, aborted)
    got = await ask(gateway, api, body_for(api))
    assert got.is_cut and b'"error"' in split_events(got.stream)[-1]
    assert not re.search(rb'message_stop|\[DONE]|"abort"', got.stream)


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES])
async def test_a_continuation_that_is_aborted_never_looks_whole(cutting, api):
    gateway, relay = await cutting(resume={"attempts": 1})
    relay.edit = lambda stream, earlier: stream.replace(b'"length"', b'"abort"')
    got = await ask(gateway, api, body_for(api), "e4")
    assert got.is_cut and b'"error"' in split_events(got.stream)[-1]
    assert not re.search(rb'message_stop|\[DONE]|"abort"', got.stream)


@pytest.mark.parametrize(("other_words", "result"), [(3, "resumed"), (99, "mismatch")])
async def test_with_stop_the_last_word_must_be_written_again(cutting, other_words, result):
    gateway, relay = await cutting()

    def sample(stream, earlier):
        role, *rest = split_events(stream)
        other = role.replace(b'"content":""', b'"content":"?"')
        return b"".join([other, *rest]) if 0 < earlier <= other_words else stream

    relay.edit = sample
    body = body_for(Api.CHAT, stop=["END"])
    got = await ask(gateway, Api.CHAT, body, "e4")
    await gateway.until_metric("llmproxy_resumes_total", 1, result=result)
    assert got.is_cut == (result == "mismatch") and "?" not in text_of(got.stream)
    assert got.is_cut or text_of(got.stream) == text_of(await relay.uncut(Api.CHAT, body))


async def test_a_proper_end_with_no_finish_reason_is_an_error_if_it_cannot_go_on(cutting):
    gateway, relay = await cutting()
    relay.ending = lambda received: received.end_stream()
    await assert_cut(gateway, "parameter", body_for(Api.CHAT, echo=True))


async def test_a_resumed_response_is_known_not_to_be_stored(cutting):
    gateway, _ = await cutting()
    got = await ask(gateway, Api.RESPONSES, body_for(Api.RESPONSES), "e6")
    created = json.loads(split_events(got.stream)[0].partition(b"data: ")[2])
    reply = await gateway.http.get(f"/v1/responses/{created['response']['id']}")
    assert (reply.status, "was not stored" in await reply.text()) == (404, True)
