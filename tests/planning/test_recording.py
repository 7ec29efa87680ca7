import asyncio
import json
import re
import resource
import signal

import aiohttp
import pytest

from llmproxy.planning.trace import read_trace
from tests.support.backend import DONE, event
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

SECRET = "The launch code is swordfish. " * 200
USAGE = {"prompt_tokens": 1234, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 16}}


async def counting(received):
    """It tells a stream's usage only when asked, as engines do."""
    usage = b"data: %b\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()
    is_asked = received.json.get("stream_options", {}).get("include_usage")
    await received.stream(event("Hello"), event("!", "stop"), *[usage] * bool(is_asked), DONE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.jsonl"


async def recorded(path, count):
    await eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == count
    return lines


async def test_a_line_has_the_engines_counts_though_the_client_asked_for_none(proxy, backend, path):
    a = await backend(script=counting)
    gateway = await proxy(
        a,
        await backend("b", script=counting),
        pool={"scheduler": "least-requests"},
        record={"path": str(path)},
    )
    reply = await gateway.chat(SECRET, stream=True, max_tokens=50)
    assert await reply.read() == event("Hello") + event("!", "stop") + DONE
    await recorded(path, 1)
    (line,) = read_trace(path)
    assert (line.input_length, line.output_length, line.cached_tokens) == (1234, 7, 16)
    assert (line.hash_ids, line.max_tokens, line.status, line.api) == ((0, 1, 2), 50, 200, "chat")
    assert (line.servers, line.scheduler, line.holds, line.endpoint) == (2, "least-requests", False, 0)
    assert line.is_whole and line.stream and not (line.is_estimated or line.has_session)
    assert 0 <= line.queued_ms <= line.first_token_ms <= line.total_ms


async def test_nothing_in_a_line_follows_from_a_text_or_a_name(proxy, backend, tmp_path):
    async def record(name):
        path, keys = tmp_path / name, [{"name": name, "key": f"sk-{name}"}]
        server = await backend(script=counting, models=[name])
        gateway = await proxy(server, record={"path": str(path)}, auth={"keys": keys})
        headers = {"Authorization": f"Bearer sk-{name}"}
        await gateway.chat(name * 999, model=name, user=name, session=name, headers=headers, stream=True)
        (line,) = await recorded(path, 1)
        await eventually(lambda: f"In the recording, key 0 is {name}" in gateway.log)
        return {key: value for key, value in line.items() if not key.endswith(("_ms", "timestamp", "run"))}

    assert await record("alice") == await record("carol")


async def test_only_keys_that_share_a_cache_share_blocks(proxy, backend, path):
    keys = [{"name": name, "key": name, "cache_group": group} for name, group in ("ax", "bx", "cy")]
    gateway = await proxy(await backend(script=counting), record={"path": str(path)}, auth={"keys": keys})
    for key in "abc":
        await gateway.chat(SECRET, stream=True, session="same", headers={"Authorization": f"Bearer {key}"})
    lines = await recorded(path, 3)
    assert [line["key"] for line in lines] == [0, 1, 2]
    assert lines[0]["hash_ids"] == lines[1]["hash_ids"]
    assert not set(lines[0]["hash_ids"]) & set(lines[2]["hash_ids"])
    assert len({line["conversation"] for line in lines}) == 3


async def test_a_failed_request_is_recorded_but_one_that_needs_no_engine_is_not(proxy, backend, path):
    async def refusing(received):
        await received.reply({"error": {"message": SECRET}}, 400)

    gateway = await proxy(await backend(script=refusing), record={"path": str(path)})
    await gateway.chat(model="unknown")
    await (await gateway.http.post("/tokenize", json={"model": "m", "prompt": "Hi"})).read()
    await gateway.chat(SECRET, max_tokens=10**30)
    assert None not in (await recorded(path, 1))[0].values()
    (line,) = read_trace(path)
    assert line.cached_tokens is line.first_token_ms is line.shared_id is line.max_in_flight is None
    assert (line.status, line.is_whole, line.is_estimated, line.output_length) == (400, False, True, 1)
    assert line.input_length > 1000


async def test_reloads_start_and_stop_it_and_a_later_run_goes_on_from_the_last(proxy, backend, path):
    gateway = await proxy(a := await backend(script=counting))
    for record in ({"path": str(path)}, None, {"path": str(path)}, None):
        await gateway.reload(pools={"default": pool_of(a)}, record=record)
        await gateway.chat(SECRET, stream=True)
    assert gateway.proxy.dispatcher.services.on_close is None
    await eventually(lambda: gateway.log.count("Stopped recording") == 2)
    first, second = await recorded(path, 2)
    assert (first["hash_ids"], second["hash_ids"]) == ([0, 1, 2], [3, 4, 5])
    assert first["run"] != second["run"] and first["timestamp"] <= second["timestamp"]


async def test_a_full_file_stays_whole_and_recording_goes_on_when_it_is_moved(proxy, backend, path):
    gateway = await proxy(await backend(), record={"path": str(path), "max_size": 700})
    for _ in range(5):
        await gateway.chat()
    await eventually(lambda: "max_size" in gateway.proxy.recording.problem())
    await recorded(path, 2)
    path.rename(path.with_suffix(".1"))
    await eventually(lambda: not gateway.proxy.recording.problem())
    await gateway.chat(max_tokens=9)
    await eventually(lambda: '"max_tokens":9' in path.read_text() or gateway.proxy.recording.problem())
    assert read_trace(path)


@pytest.mark.parametrize("cure", ["a higher limit", "copytruncate"])
async def test_what_follows_a_full_file_is_a_new_run(proxy, backend, path, cure):
    gateway = await proxy(a := await backend(), record={"path": str(path), "max_size": 100})
    await gateway.chat()
    await eventually(gateway.proxy.recording.problem)
    (first,) = await recorded(path, 1)
    if cure == "copytruncate":
        path.write_text("")
    else:
        await gateway.reload(pools={"default": pool_of(a)}, record={"path": str(path)})
    await eventually(lambda: not gateway.proxy.recording.problem())
    await gateway.chat()
    assert (await recorded(path, 1 if cure == "copytruncate" else 2))[-1]["run"] != first["run"]


@pytest.mark.parametrize(
    "content", ["pools: {}\n", "no line break", '{"timestamp": 0, "input_length": 1, "output_length": 1}\n']
)
async def test_a_file_that_is_no_recording_is_left_alone(proxy, backend, path, content):
    path.write_text(content)
    gateway = await proxy(await backend(), record={"path": str(path)})
    await eventually(lambda: "something other than a recording" in gateway.log)
    assert (await gateway.chat()).status == 200
    assert path.read_text() == content


async def test_a_path_that_cannot_be_written_is_a_problem_until_it_can(proxy, backend, tmp_path):
    path = tmp_path / "missing" / "traffic.jsonl"
    gateway = await proxy(await backend(), record={"path": str(path)}, admin={"listen": "127.0.0.1:0"})
    await eventually(lambda: "cannot be written (No such file or directory)" in gateway.log)
    admin = await eventually(lambda: re.search(r"admin API at (\S+)", gateway.log))
    async with aiohttp.request("GET", f"{admin[1]}/api/endpoints") as reply:
        assert f"Nothing is being recorded to {path}" in await reply.text()
    assert (await gateway.chat()).status == 200
    path.parent.mkdir()
    await eventually(lambda: not gateway.proxy.recording.problem())
    await gateway.chat("last", max_tokens=9)
    await eventually(lambda: '"max_tokens":9' in path.read_text())


async def test_two_gateways_do_not_write_to_one_file(proxy, backend, path):
    first = await proxy(a := await backend(), record={"path": str(path)})
    await eventually(lambda: "Recording to" in first.log)
    second = await proxy(a, record={"path": str(path)})
    await eventually(lambda: "another gateway records to it" in second.proxy.recording.problem())


async def test_it_survives_a_kill_and_a_full_disk_and_is_flushed_at_a_stop(serve, backend, path):
    flags = ("--backend", (await backend()).url, "--record", path, "--data-dir", "none")
    killed = await serve(*flags, "--workers", 2)
    await killed.chat()
    await recorded(path, 1)
    killed.process.kill()
    await killed.process.wait()
    whole = path.read_bytes() * 50  # The limit below is on the log's size too.
    path.write_bytes(whole + whole[:40])

    gateway = await serve(*flags)
    limit = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (len(whole) + 100, limit[1]))
    assert (await gateway.chat()).status == 200
    await eventually(lambda: "cannot be written (File too large)" in gateway.log)
    assert path.read_bytes() == whole
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, limit)
    await gateway.chat()
    gateway.process.send_signal(signal.SIGINT)
    await gateway.process.wait()
    assert len(read_trace(path)) == 51


async def test_every_request_of_a_burst_has_its_line(proxy, backend, path):
    gateway = await proxy(await backend(), record={"path": str(path)})
    await asyncio.gather(*(gateway.chat(max_tokens=number) for number in range(1, 101)))
    assert sorted(line["max_tokens"] for line in await recorded(path, 100)) == list(range(1, 101))
