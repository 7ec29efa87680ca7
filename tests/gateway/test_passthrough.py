"""Bytes pass untouched, both ways, on every route."""

import asyncio
import gzip
import json
import random
import zlib

import pytest

from tests.gateway.wire import CHAT, connected, exchange, parse_reply, replying, request
from tests.support.backend import DONE, STREAM_HEAD, event
from tests.support.proxy import chat_body
from tests.support.recordings import RECORDINGS

STREAMING = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages?beta=true"]
OTHERS = ["/v1/embeddings", "/v1/messages/count_tokens", "/v1/audio/speech", "/tokenize", "/detokenize"]
OTHERS += ["/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"]
OTHERS += ["/v2/embed", "/v1/responses/compact", "/v1/chat/completions/batch", "/inference/v1/generate"]
ALIAS = {"chat": {"targets": [{"name": "m"}]}}


async def test_every_route_goes_to_the_endpoint_with_the_model(backend, proxy):
    a, b = await backend("a", models=["other"]), await backend("b", script=replying(200, b'{ "ok":1 }'))
    gateway = await proxy(a, b)
    for target in STREAMING + OTHERS:
        body = b'{ "input" : "x",\n"model":"m" }'
        reply = await exchange(gateway, request(body, "anthropic-version: 2023-06-01", target=target))
        assert (reply.status, reply.body) == (200, b'{ "ok":1 }'), target
        assert reply.headers["Session-ID"] and reply.headers["X-Request-Id"]
        seen = b.requests[-1]
        assert (seen.target, seen.body, seen.headers["anthropic-version"]) == (target, body, "2023-06-01")
    assert not a.requests


@pytest.mark.parametrize("target", [*STREAMING, "/v1/audio/speech"])
async def test_each_event_reaches_the_client_before_the_next_is_sent(backend, proxy, target):
    events = [b'event: ping\ndata: {"type":"ping"}\n\n', b": note\n\n", b"data: 1\n\n", b"data: 2\n\n"]
    seen = asyncio.Queue()

    async def lockstep(received):
        await received.start_stream()
        for piece in events:
            await received.send(piece)
            await seen.get()
        await received.end_stream()

    gateway = await proxy(await backend(script=lockstep))
    reply = await gateway.http.post(target, json=chat_body(stream=True))
    assert reply.headers["X-Accel-Buffering"] == "no"
    for piece in events:
        assert await reply.content.readexactly(len(piece)) == piece
        seen.put_nowait(None)
    assert await reply.read() == b""


@pytest.mark.parametrize("model", [b"m", b"chat"])
@pytest.mark.parametrize("size", [1000, 3 * 2**20])
async def test_a_multipart_upload_is_routed_by_its_model_field(backend, proxy, model, size):
    def form(name):
        part = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
        fields = {b"file": random.Random(1).randbytes(size), b"model": name, b"stream": b"true"}
        return b"".join(part % field for field in fields.items()) + b"--edge--\r\n"

    a, b = await backend("a", models=["other"]), await backend("b", script=lambda r: r.stream(event(), DONE))
    gateway = await proxy(a, b, models=ALIAS)
    kind = "Content-Type: multipart/form-data; boundary=edge"
    reply = await exchange(gateway, request(form(model), kind, target="/v1/audio/transcriptions"))
    assert (reply.body, b.requests[0].body) == (event() + DONE, form(b"m"))


@pytest.mark.parametrize("model", [b"m", b"chat"])
async def test_unknown_fields_order_and_numbers_survive(backend, proxy, model):
    a = await backend()
    gateway = await proxy(a, models=ALIAS)
    for rest in (
        b'"messages":[{"role":"narrator","content":"x"}],"return_token_ids":true,"new":{"model":"chat"}',
        b'"schema":{"z":1,"a":2,"m":3},"seed":9007199254740993,"big":1180591620717411303424,"t":1.0e0',
        b'"temperature":NaN,"messages":[{"role":"user","content":"\\ud800"}]',
        b'"messages":7',
    ):
        template = b'{%b, "model" : "%b"}'
        assert (await exchange(gateway, request(template % (rest, model)))).status == 200
        assert a.requests[-1].body == template % (rest, b"m")


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
async def test_recorded_replies_pass_byte_for_byte(backend, proxy, engine):
    a = await backend()
    gateway = await proxy(a)
    paths = [path for path in sorted((RECORDINGS / engine).glob("*.http")) if "sigterm" not in path.name]
    assert len(paths) > 20
    for path in paths:
        recorded = path.read_bytes()
        a.script = lambda received, recorded=recorded: received.write(recorded)
        routes = {"completions": "/v1/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
        target = routes.get(path.stem.partition("_")[0], CHAT)
        got = await exchange(gateway, request(chat_body(stream="stream" in path.stem), target=target))
        sent = await parse_reply(recorded)
        assert (got.status, got.body) == (sent.status, sent.body), path.name
        for name in ("Content-Type", "Content-Length", "Server"):
            assert got.headers.get(name) == sent.headers.get(name), path.name


async def usage_of(gateway, send):
    """What `send` gives, and the usage that the proxy recorded for it."""
    records = []
    gateway.proxy.recorder.on_end.append(records.append)
    body = await send()
    while not records:
        await asyncio.sleep(0)
    gateway.proxy.recorder.on_end.pop()
    return body, records[0].usage


def in_pieces(data, cuts, chunked):
    async def script(received):
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        if chunked:
            pieces = [STREAM_HEAD, *map(chunk, pieces), b"0\r\n\r\n"]
        for piece in pieces:
            await received.write(piece)
            await asyncio.sleep(0)

    return script


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("chat", CHAT),
        ("chat_stream_usage", CHAT),
        ("responses", "/v1/responses"),
        ("responses_stream", "/v1/responses"),
        ("messages_stream", "/v1/messages"),
    ],
)
async def test_any_split_of_a_reply_gives_the_same_bytes_and_usage(backend, proxy, engine, name, target):
    recorded, draw = (RECORDINGS / engine / f"{name}.http").read_bytes(), random.Random(name)
    a = await backend()
    gateway = await proxy(a)
    results = set()
    for count in (0, 1, 1, 2, 3, 5, 10, 30, 100, 400):
        a.script = in_pieces(recorded, sorted(draw.sample(range(1, len(recorded)), count)), chunked=False)
        sending = request(chat_body(stream="stream" in name), target=target)
        reply, usage = await usage_of(gateway, lambda data=sending: exchange(gateway, data))
        results.add((reply.body, usage))
    ((body, usage),) = results
    assert body == (await parse_reply(recorded)).body
    assert (usage.prompt, usage.output) == (33, 6)


@pytest.mark.parametrize(("colon", "end"), [("data: ", "\n\n"), ("data:", "\r\n\r\n")])
@pytest.mark.parametrize("step", [1, 7, 10_000])
async def test_characters_and_usage_may_straddle_chunks(backend, proxy, colon, end, step):
    lines = [
        '{"choices":[{"delta":{"content":"你好🙂"}}]}',
        '{"usage":{"prompt_tokens":12,"completion_tokens":34}}',
    ]
    data = "".join(colon + line + end for line in [*lines, "[DONE]"]).encode()
    gateway = await proxy(await backend(script=in_pieces(data, range(step, len(data), step), chunked=True)))
    assert await (await gateway.open_chat(stream=True)).read() == data
    await gateway.until_metric("llmproxy_prompt_tokens_total", 12)
    assert await gateway.metric("llmproxy_output_tokens_total") == 34


def chunk(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece)


def reads_that_look_like_chunks(draw):
    """Gives a stream's body, and its chunks as reads that end inside them, between them or not at all."""
    parts = [event(), b"\n\n", b"\r\n", b"\n\n\r\n", b"2", chunk(event()), chunk(b"\n\n")]
    usage = b'\n\ndata: {"usage":{"prompt_tokens":12,"completion_tokens":34}}\n\n'
    sized = [[b"x" * (size - 2), b"\n\n"] for size in (15, 16, 255, 256, 257, 2047, 2048)]
    contents = [draw.choices(parts, k=draw.randint(1, 3)) for _ in range(20)]
    contents = [[event()], *draw.sample(contents + sized, 27), [usage], [DONE]]
    reads = [b""]
    for content in contents:
        split = draw.random() < 0.5
        for part in (b"%x\r\n" % len(b"".join(content)), *content, b"\r\n"):
            reads[-1] += part
            reads += [b""] * (split and draw.random() < 0.7)
        reads += [b""] * (draw.random() < 0.9)
    return b"".join(map(b"".join, contents)), [read for read in reads if read]


@pytest.mark.parametrize("version", ["1.1", "1.0"])
@pytest.mark.parametrize("seed", range(8))
async def test_content_that_looks_like_framing_stays_content(backend, proxy, version, seed):
    body, reads = reads_that_look_like_chunks(random.Random(seed))

    async def script(received):
        for read in (STREAM_HEAD, *reads, b"0\r\n\r\n"):
            await received.write(read)
            await asyncio.sleep(0.001)

    gateway = await proxy(await backend(script=script))
    sending = request(chat_body(stream=True), version=version)
    reply, usage = await usage_of(gateway, lambda: exchange(gateway, sending))
    assert reply.body == body
    assert (usage.prompt, usage.output) == (12, 34)


async def test_a_client_that_leaves_at_the_last_event_has_had_a_whole_reply(backend, proxy):
    async def late_last_chunk(received):
        await received.start_stream()
        await received.send(event(), b'data: {"usage":{"prompt_tokens":12,"completion_tokens":1}}\n\n', DONE)
        await received.hang()

    gateway = await proxy(await backend(script=late_last_chunk))
    async with connected(gateway, request(chat_body(stream=True))) as (reader, _):
        await reader.readuntil(DONE)
    await gateway.until_metric("llmproxy_requests_total", 1)
    assert await gateway.metric("llmproxy_prompt_tokens_total") == 12
    assert await gateway.metric("llmproxy_errors_total") == 0


@pytest.mark.parametrize("place", [0, 1])
async def test_a_huge_event_passes(backend, proxy, place):
    events = [event(), event(), DONE]
    events.insert(place, event("x" * 2**21))
    gateway = await proxy(await backend(script=lambda received: received.stream(*events)))
    assert await (await gateway.open_chat(stream=True)).read() == b"".join(events)


@pytest.mark.parametrize("status", [400, 401, 404, 422, 429])
async def test_an_error_for_a_stream_passes_unchanged_and_only_a_429_is_retried(backend, proxy, status):
    script = replying(status, b'{"why": 1}', {"retry-after": 7, "content-type": "application/problem+json"})
    a, b = await backend("a", script=script), await backend("b", script=script)
    reply = await exchange(await proxy(a, b), request(chat_body(stream=True)))
    assert (reply.status, reply.body, reply.headers["Retry-After"]) == (status, b'{"why": 1}', "7")
    assert reply.headers["Content-Type"] == "application/problem+json"
    assert len(a.requests + b.requests) == (2 if status == 429 else 1)


@pytest.mark.parametrize(
    ("status", "kind", "body"),
    [
        (200, "application/json", b"{}"),
        (200, "text/event-stream", event() + DONE),
        (400, "text/plain", b"no"),
    ],
    ids=["json", "events", "error"],
)
async def test_a_client_gets_only_an_encoding_it_accepts(backend, proxy, status, kind, body):
    script = replying(status, gzip.compress(body), {"content-encoding": "gzip", "content-type": kind})
    gateway = await proxy(await backend(script=script))
    for accepted, takes_gzip in [
        ("gzip, br", True),
        ("*", True),
        ("", False),
        ("br", False),
        ("gzip;q=0, *", False),
    ]:
        reply = await exchange(gateway, request(None, *[f"Accept-Encoding: {accepted}"] * bool(accepted)))
        zipped = takes_gzip and status == 200  # An error is decoded, because it must be read.
        assert (reply.status, "Content-Encoding" in reply.headers) == (status, zipped), accepted
        assert (gzip.decompress(reply.body) if zipped else reply.body) == body


async def test_an_empty_reply_that_is_labelled_gzip_passes(backend, proxy):
    gateway = await proxy(await backend(script=replying(404, b"", {"content-encoding": "gzip"})))
    assert (await exchange(gateway, request())).status == 404


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_request_arrives_plain(backend, proxy, coding, compress):
    a, body = await backend(), json.dumps(chat_body()).encode()
    assert (
        await exchange(await proxy(a), request(compress(body), f"Content-Encoding: {coding}"))
    ).status == 200
    assert a.requests[0].body == body
    assert "Content-Encoding" not in a.requests[0].headers
