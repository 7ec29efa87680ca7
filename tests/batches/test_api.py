import asyncio
import json
import os
import random
from collections import namedtuple
from itertools import groupby

import anthropic
import openai
import pytest

from tests.batches.jobs import KEYS, User, echo, line, lines, said, text_of
from tests.support.proxy import chat_body
from tests.support.waiting import eventually


async def test_a_job_is_ordinary_background_work_of_its_key(backend, proxy):
    gateway = await proxy(server := await backend(script=echo), auth=KEYS)
    batch, results = await User(gateway).run(lines(20) + line("lost", body=chat_body(model="other")))
    assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == ("completed", 20, 1)
    assert results.pop("lost")["response"]["status_code"] == 404
    assert all(said(result) == name for name, result in results.items())
    assert batch.usage.total_tokens == 100
    assert not any("Authorization" in received.headers for received in server.requests)
    assert await gateway.metric("llmproxy_batch_results_total", key="ann", result="succeeded") == 20


@pytest.mark.parametrize(
    ("url", "body", "member"),
    [
        ("/v1/chat/completions", chat_body(stream=True, stream_options={"include_usage": True}), "choices"),
        ("/v1/completions", {"prompt": "Hi"}, "choices"),
        ("/v1/embeddings", {"input": "Hi"}, "data"),
        ("/v1/responses", {"input": "Hi"}, "output"),
        ("/v1/messages", chat_body(max_tokens=3), "content"),
    ],
)
async def test_every_endpoint_gives_a_whole_reply(sim, proxy, url, body, member):
    user = User(await proxy(await sim()))
    _, results = await user.run(line("a", url=url, body={"model": "m", **body}), endpoint=url)
    assert results["a"]["response"]["body"][member]


async def test_files_and_jobs_belong_to_their_key(backend, proxy):
    gateway = await proxy(await backend(script=echo), auth=KEYS)
    batch, _ = await User(gateway).run(lines(1))
    bob = User(gateway, "bob").sdk
    for call in (bob.files.retrieve, bob.files.content, bob.files.delete):
        with pytest.raises(openai.NotFoundError):
            await call(batch.output_file_id)
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(batch.id)
    assert (await bob.files.list()).data == (await bob.batches.list()).data == []
    with pytest.raises(openai.AuthenticationError):
        await User(gateway, "eve").upload(b"x")


async def test_files_come_back_whole_and_are_listed_in_pages(backend, proxy):
    user, data = User(await proxy(await backend())), os.urandom(700_000)
    ids = [(await user.upload(each)).id for each in (data, b"", b"c", b"d", b"e")]
    assert [(await user.sdk.files.content(name)).content for name in ids[:2]] == [data, b""]
    assert [file.id async for file in user.sdk.files.list(limit=2, order="asc")] == ids
    assert [(await user.sdk.files.delete(file.id)).id async for file in user.sdk.files.list(limit=2)] == ids[
        ::-1
    ]


async def test_a_file_as_people_save_it_gives_the_same_results(backend, proxy):
    texts = {"a": "one\u2028two\x85", "b": "long " * 60_000, "c": "é"}
    saved = b"\xef\xbb\xbf" + b"\r\n \r\n".join(line(name, text).rstrip() for name, text in texts.items())
    _, results = await User(await proxy(await backend(script=echo))).run(saved)
    assert {name: said(result) for name, result in results.items()} == texts


@pytest.mark.parametrize(
    ("data", "problems"),
    [
        (
            line("a") + b"\n{oops\n" + line("a") + line("b", url="/sleep"),
            [(3, "invalid_json_line"), (4, "duplicate_custom_id"), (5, "mismatched_url")],
        ),
        (lines(2).decode().encode("utf-16"), [(1, "invalid_encoding")]),
        (line("a") + line("b", "x" * 2000), [(2, "line_too_large")]),
        (b"\n", [(None, "empty_file")]),
    ],
    ids=["lines", "utf-16", "long", "empty"],
)
async def test_a_bad_file_fails_with_its_lines_and_causes(backend, proxy, data, problems):
    batch, _ = await User(await proxy(server := await backend(), limits={"max_body": 1000})).run(data)
    assert (batch.status, [(each.line, each.code) for each in batch.errors.data]) == ("failed", problems)
    assert not server.requests


async def test_lines_that_share_a_prefix_are_sent_together(backend, proxy):
    texts = [f"Document {document}. " * 100 + str(question) for document in range(6) for question in range(4)]
    random.Random(1).shuffle(texts)
    auth = {"keys": [{"name": "ann", "key": "ann", "max_concurrent": 1}]}
    user = User(await proxy(server := await backend(script=echo), auth=auth))
    await user.run(b"".join(line(number, text) for number, text in enumerate(texts)))
    assert len(list(groupby(text_of(received)[:11] for received in server.requests))) == 6


async def test_no_key_takes_all_the_storage(backend, proxy):
    gateway = await proxy(await backend(), auth=KEYS, batches={"max_storage": 1_000_000})
    ann, bob = User(gateway), User(gateway, "bob")
    file = await ann.upload(b"x" * 700_000)
    with pytest.raises(openai.APIStatusError, match=r"batches\.max_storage"):
        await ann.upload(b"x" * 100_000)
    await bob.upload(b"x" * 100_000)
    await ann.sdk.files.delete(file.id)
    await ann.upload(b"x" * 600_000)


async def test_cancelled_jobs_stay_within_the_storage(backend, proxy):
    await (down := await backend()).stop()
    user = User(await proxy(down, batches={"max_storage": 200_000}))
    file = await user.upload(b"".join(map(line, range(100))))
    order = {"input_file_id": file.id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    answers = await asyncio.gather(
        *(user.sdk.batches.create(**order) for _ in range(20)), return_exceptions=True
    )
    batches = [each for each in answers if not isinstance(each, Exception)]
    assert {each.code for each in answers if each not in batches} == {"storage_full"}
    for batch in batches:
        await user.sdk.batches.cancel(batch.id)
    assert {(await user.ended(batch)).request_counts.failed for batch in batches} == {100}
    assert 80_000 < sum([each.bytes async for each in user.sdk.files.list()]) < 200_000


async def test_the_last_tenth_of_the_disk_stays_free(backend, proxy, tmp_path, monkeypatch):
    user = User(await proxy(await backend(), data_dir=str(tmp_path / "data")))
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "used free")(9000, 1100))
    await user.upload(b"x" * 50)
    with pytest.raises(openai.APIStatusError, match="last tenth"):
        await user.upload(b"x" * 500)


async def test_bad_requests_name_their_cause(backend, proxy):
    gateway = await proxy(await backend())
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for path, options, code in (
        ("/v1/files", {"json": {}}, "invalid_form"),
        ("/v1/files", {"data": b"--b\r\nno end", "headers": form}, "invalid_form"),
        ("/v1/batches", {"data": b"{"}, "invalid_body"),
        ("/v1/batches", {"json": {"input_file_id": "a", "endpoint": "/sleep"}}, "invalid_endpoint"),
    ):
        reply = await gateway.http.post(path, **options)
        assert (reply.status, (await reply.json())["error"]["code"]) == (400, code)
    await gateway.reload(pools=json.loads(gateway.path.read_text())["pools"], batches={"enabled": False})
    assert (await gateway.http.get("/v1/batches")).status == 404


async def test_message_batches(sim, proxy):
    gateway = await proxy(await sim(), auth=KEYS)
    requests = [{"custom_id": name, "params": chat_body(model=name, max_tokens=3)} for name in ("m", "other")]
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="ann", max_retries=0) as sdk:
        batches = sdk.messages.batches
        with pytest.raises(anthropic.BadRequestError, match=r"requests\.2"):
            await batches.create(requests=requests * 2)
        batch = await batches.create(requests=requests)
        assert batch.request_counts.processing == 2

        async def has_ended():
            return (await batches.retrieve(batch.id)).processing_status == "ended"

        await eventually(has_ended)
        results = {each.custom_id: each.result async for each in await batches.results(batch.id)}
        assert results["m"].message.content[0].text
        assert results["other"].error.error.type == "not_found_error"
        assert [each.request_counts.succeeded async for each in batches.list()] == [1]
        await batches.delete(batch.id)
        assert (await batches.list()).data == []


async def test_a_line_that_is_nested_too_deeply_fails_alone(backend, proxy):
    deep = b'{"custom_id": "deep", "body": {"model": %s}}' % (b"[" * 1000 + b"]" * 1000)
    batch, results = await User(await proxy(await backend(script=echo))).run(lines(2) + deep)
    assert (batch.request_counts.completed, results["deep"]["response"]["status_code"]) == (2, 400)


async def test_validation_does_not_read_endless_blank_lines(backend, proxy, monkeypatch):
    monkeypatch.setattr("llmproxy.batches.order._MAX_WITH_BLANKS", 10, raising=False)
    batch, _ = await User(await proxy(await backend())).run(b"\n" * 100)
    assert [(each.line, each.code) for each in batch.errors.data] == [(11, "too_many_lines")]


async def test_an_input_that_is_kept_for_its_job_can_still_be_deleted(backend, proxy):
    user = User(await proxy(await backend(script=echo), batches={"keep": 1, "max_storage": 1_000_000}))
    batch = await user.ended(await user.submit(line("a") + b" " * 700_000))
    assert (await user.sdk.files.retrieve(batch.input_file_id)).expires_at > batch.expires_at
    await user.sdk.files.delete(batch.input_file_id)
    await user.upload(b"x" * 700_000)
