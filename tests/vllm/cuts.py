"""Replays the beginning of a real server's stream as a server that dies, and has a real one take over."""

import asyncio
import json
import re
from collections import Counter
from typing import NamedTuple

import pytest

from llmproxy.protocol.routes import Api
from tests.resume.conftest import FORGIVING
from tests.resume.streams import ask, split_events
from tests.support.recordings import PATHS

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {
    Api.CHAT: [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    Api.MESSAGES: [{"name": "weather", "input_schema": SCHEMA}],
    Api.RESPONSES: [{"type": "function", "name": "weather", "parameters": SCHEMA}],
}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_ID = re.compile(r'"(?:chatcmpl|cmpl|msg|resp|rs|fc|call)[-_][0-9a-z-]{8,}"')
# These depend on the time, on chance, and on the server and its cache.
_VARYING = ("created", "created_at", "signature", "system_fingerprint", "sequence_number", "usage")
_CALL_FINISHED = re.compile(rb'"finish_reason":"tool_calls"')
_PIECES = ("content", "reasoning", "text", "thinking", "delta", "arguments", "partial_json")


def request_for(api, script, limit=200, **fields):
    """Thinking is switched off unless the script has it."""
    turn = [{"role": "user", "content": script}]
    usage = {"stream_options": {"include_usage": True}}
    body = {
        Api.CHAT: {"messages": turn, "max_tokens": limit, **usage},
        Api.COMPLETIONS: {"prompt": script, "max_tokens": limit, **usage},
        Api.MESSAGES: {"messages": turn, "max_tokens": limit},
        Api.RESPONSES: {"input": script, "max_output_tokens": limit},
    }[api]
    if "[[tool]]" in script:
        body["tools"] = TOOLS[api]
    if "[[think]]" not in script and api is not Api.COMPLETIONS:
        body |= _NO_THINKING
    return {"model": "m", "stream": True, **body, **fields}


def data_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


class Meaning(NamedTuple):
    content: object
    usage: tuple  # It has the tokens of the prompt, of the output and of its reasoning.


def meaning_of(api, stream):
    return Meaning(_content_of(api, stream), _usage_of(stream))


def _usage_of(stream):
    usages = [usage for data in data_of(stream) if (usage := data.get("response", data).get("usage"))]
    if not usages:
        return ()
    [usage] = usages
    prompt = sum(usage.get(name) or 0 for name in usage if name.endswith(("prompt_tokens", "input_tokens")))
    name = "completion_tokens" if "completion_tokens" in usage else "output_tokens"
    return prompt, usage[name], (usage.get(f"{name}_details") or {}).get("reasoning_tokens", 0)


def _content_of(api, stream):
    """Reduces a stream to what does not depend on how the engine grouped its tokens into events."""
    numbers = [data["sequence_number"] for data in data_of(stream) if "sequence_number" in data]
    assert numbers == list(range(len(numbers)))
    lines = [line[6:] for line in stream.decode().splitlines() if line.startswith("data: {")]
    events = [json.loads(_ID.sub('"id"', line), object_hook=_without_varying) for line in lines]
    if api in (Api.CHAT, Api.COMPLETIONS):
        assert stream.endswith(b"data: [DONE]\n\n") and stream.count(b"[DONE]") == 1
        assert len({data["id"] for data in data_of(stream)}) == 1
        return _whole_choice(events)
    merged = []
    for event in events:
        holder = event["delta"] if event["type"] == "content_block_delta" else event
        name = next((name for name in _PIECES if isinstance(holder.get(name), str)), None)
        piece = holder.pop(name) if name and "delta" in event else ""
        if piece and merged[-1][0] == event:
            merged[-1][1] += piece
        else:
            merged.append([event, piece])
    return merged


def _whole_choice(chunks):
    whole = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta = choice.get("delta", {})
        for part in (choice, delta, *(call["function"] for call in delta.get("tool_calls", ()))):
            for name in (*_PIECES, "role", "name", "finish_reason", "stop_reason"):
                if isinstance(part.get(name), str):
                    whole[name] = whole.get(name, "") + part[name]
    return {name: value for name, value in whole.items() if value}


def _without_varying(fields):
    return {name: value for name, value in fields.items() if name not in _VARYING}


class Cutting:
    """`gateway` sends every request to a back end that dies, whose name sorts first, and then to `server`."""

    async def start(self, backend, proxy, server, **config):
        self._server, self._streams = server, {}
        models = (await (await server.get("/v1/models")).json())["data"]
        dying = await backend("0-dying", script=self._die, models=models)
        self.gateway = await proxy(dying, server, pool=FORGIVING, log={"access": False}, **config)
        return self

    async def _die(self, received):
        await received.start_stream()
        await received.send(*self._streams[received.headers["X-Cuts"]])
        received.close()

    async def uncut(self, api, body):
        async with self.gateway.http.post(self._server.url + PATHS[api], json=body) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.read()

    async def after(self, api, body, events):
        self._streams[key := str(len(self._streams))] = events
        got = await ask(self.gateway, api, body, key)
        assert got.stream.startswith(events[0]), "the back end that dies was not asked"
        return got

    async def sweep(self, api, body, step=1):
        """Cuts after every event, and counts the results by what the last event was a part of.

        A result is `same` as the uncut reply, or `error`. Anything else fails here.
        """
        uncut = await self.uncut(api, body)
        events, expected, results = split_events(uncut), meaning_of(api, uncut), Counter()
        assert b"DIVERGED" not in uncut

        async def check(count):
            got = await self.after(api, body, events[:count])
            if got.is_cut:
                assert split_events(got.stream)[:-1] == events[: len(split_events(got.stream)) - 1]
            else:
                meant = meaning_of(api, got.stream)
                assert meant.content == expected.content, f"cut after {count} events"
                if meant.usage or not _CALL_FINISHED.search(events[count - 1]):
                    # The output is counted again from its text, in which two newlines may be one token.
                    assert meant.usage == pytest.approx(expected.usage, abs=2), (
                        count,
                        meant.usage,
                        expected.usage,
                    )
                    assert meant.usage[0] == expected.usage[0]
            results[_part_at(events[:count]), "error" if got.is_cut else "same"] += 1

        counts = [count for count in range(1, len(events), step) if _part_at(events[:count])]
        await asyncio.gather(*map(check, counts))
        return results


def _part_at(events):
    """Names the part that the latest output belongs to."""
    marks = {
        "call": rb'"tool_calls":\[|"tool_use","|"function_call"',
        "text": rb'"(content|text)":"[^"]|"delta":"[^"].*output_text\.delta',
        "reasoning": rb'"(reasoning|thinking)":"[^"]|reasoning_text\.delta',
    }
    output = [
        each for each in events if b'"choices"' in each or re.search(rb'delta"|"tool_use|"function_c', each)
    ]
    return next((part for part, mark in marks.items() if re.search(mark, b"".join(output))), "")
