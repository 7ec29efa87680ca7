import asyncio
import json
import sys
from collections import Counter
from signal import SIGKILL, SIGTERM

import openai
import pytest

from llmproxy.cli.batch_job import run_job
from llmproxy.errors import CommandError
from tests.batches.jobs import KEYS, User, answering, echo, line, lines, said, text_of
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually


def error_codes(results):
    return Counter((each["error"] or {}).get("code") for each in results.values())


async def test_a_cancelled_job_keeps_what_it_has(backend, proxy):
    gateway = await proxy(server := await backend(script=answering(3)))
    user = User(gateway)
    batch = await user.completed(await user.submit(lines(10)), 3)
    with pytest.raises(openai.BadRequestError, match="needs this file"):
        await user.sdk.files.delete(batch.input_file_id)
    assert (await user.sdk.batches.cancel(batch.id)).status in ("cancelling", "cancelled")
    batch, results = await user.results(batch)
    assert (batch.status, error_codes(results)) == ("cancelled", {None: 3, "batch_cancelled": 7})
    await eventually(lambda: all(received.closed.is_set() for received in server.requests[-1:]))


async def test_a_job_expires(backend, proxy):
    user = User(await proxy(await backend(script=answering(0))))
    batch, results = await user.run(lines(3), window="1s")
    assert (batch.status, error_codes(results)) == ("expired", {"batch_expired": 3})


async def test_a_spent_budget_pauses_a_job(backend, proxy):
    def auth(limit):
        return {"keys": [{"name": "ann", "key": "ann", "requests_per_minute": limit}]}

    gateway = await proxy(server := await backend(script=echo), auth=auth(3))
    user = User(gateway)
    batch = await user.completed(await user.submit(lines(6)), 3)
    await eventually(lambda: "rate_limit_exceeded" in gateway.log)
    assert len(server.requests) == 3
    await gateway.reload(pools={"default": pool_of(server)}, auth=auth(1000))
    assert (await user.ended(batch)).request_counts.completed == 6


async def test_a_revoked_key_stops_its_job(backend, proxy):
    gateway = await proxy(server := await backend(script=answering(2)), auth=KEYS)
    user = User(gateway)
    batch = await user.completed(await user.submit(lines(5)), 2)
    await gateway.reload(pools={"default": pool_of(server)}, auth={"keys": [{"name": "ann", "key": "new"}]})
    batch, results = await User(gateway, "new").results(batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "key_revoked")
    assert error_codes(results) == {None: 2, "batch_cancelled": 3}


async def test_a_fleet_that_is_down_only_delays_a_job(backend, proxy):
    server, other = await backend(script=echo), await backend(models=("other",))
    await server.stop()
    gateway = await proxy(pools={"a": pool_of(server), "b": pool_of(other)})
    user = User(gateway)
    batch = await user.submit(lines(5))
    await eventually(lambda: gateway.log.count("model_not_found") > 6)
    await server.start()
    await user.completed(batch, 5)
    await server.stop()
    batch = await user.submit(lines(1))
    await eventually(lambda: gateway.log.count("upstream_refused") > 8)
    await server.start()
    assert (await user.ended(batch)).request_counts.completed == 1


@pytest.mark.parametrize("fault", ["error", "reset"])
async def test_a_poisonous_line_fails_alone(backend, proxy, fault):
    async def script(received):
        if text_of(received) != "poison":
            await echo(received)
        elif fault == "error":
            await received.reply({"error": {"message": "Boom"}}, 500)
        else:
            received.reset()

    user = User(await proxy(await backend(script=script)))
    batch, results = await user.run(line("poison") + lines(10))
    assert (batch.status, batch.request_counts.completed) == ("completed", 10)
    assert results["poison"]["response"]["status_code"] >= 500


@pytest.mark.parametrize(("home", "stop"), [("folder", SIGKILL), ("store", SIGKILL), ("folder", SIGTERM)])
async def test_another_process_finishes_the_job_of_one_that_was_killed(
    backend, proxy, serve, valkey, tmp_path, home, stop
):
    shared = (
        {"state": {"url": (await valkey()).url}} if home == "store" else {"data_dir": str(tmp_path / "d")}
    )
    shared["timeouts"] = {"grace": 0}
    server = await backend(script=answering(30))
    config = write_config(tmp_path / "first.yaml", pools={"default": pool_of(server)}, auth=KEYS, **shared)
    first = await serve("--config", config, "--workers", 2 if (home, stop) == ("folder", SIGKILL) else 1)
    texts = {str(number): f"{number} " * 2000 for number in range(50)}
    batch = await User(first).submit(b"".join(line(*each) for each in texts.items()))
    await User(first).completed(batch, 30)
    first.process.send_signal(stop)
    await first.process.wait()
    second = await proxy(server := await backend(script=echo), auth=KEYS, **shared)
    batch, results = await User(second).results(batch)
    assert {name: said(result) for name, result in results.items()} == texts
    assert (batch.status, len(server.requests)) == ("completed", 20)


async def test_two_replicas_run_a_job_once(backend, proxy, valkey):
    state, server = {"url": (await valkey()).url}, await backend(script=echo)
    one, other = await proxy(server, state=state), await proxy(server, state=state)
    batch, _ = await User(other).results(await User(one).submit(lines(40)))
    assert batch.request_counts.completed == 40


async def test_the_command_picks_up_its_job_and_writes_results_in_order(backend, proxy, tmp_path):
    gateway = await proxy(server := await backend(script=answering(2)), auth=KEYS)
    (source := tmp_path / "job.jsonl").write_bytes(
        b"\xef\xbb\xbf" + lines(6) + line("x", body={"model": "no"})
    )

    def start():
        command = [
            sys.executable,
            "-m",
            "llmproxy",
            "batch",
            source,
            "--url",
            gateway.url,
            "--key",
            "ann",
            "--json",
        ]
        return asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    first = await start()
    await eventually(lambda: len(server.requests) == 6 and list(tmp_path.glob("*.job")), timeout=60)
    first.kill()
    await first.wait()
    for received in server.requests[2:]:
        await echo(received)
    output, _ = await (second := await start()).communicate()
    assert (second.returncode, json.loads(output)["request_counts"]["failed"]) == (1, 1)
    written = (tmp_path / "job.results.jsonl").read_text().splitlines()
    assert [json.loads(each)["custom_id"] for each in written] == [*"012345x"]
    assert len(server.requests) == 6


async def test_a_job_waits_while_its_results_have_no_room(backend, proxy):
    auth = {"keys": [{"name": "ann", "key": "ann", "max_concurrent": 1}]}

    async def at_length(received):
        await received.reply({"text": "x" * 20_000})

    gateway = await proxy(
        server := await backend(script=at_length), auth=auth, batches={"max_storage": 120_000}
    )
    user = User(gateway)
    batch = await user.submit(lines(150))
    await eventually(lambda: "waits until its results can be stored" in gateway.log)
    assert (await user.sdk.batches.retrieve(batch.id)).status == "in_progress"
    assert [job["obstacle"] for job in gateway.proxy.batches.progress()] == ["storage_full"]
    server.script = echo
    await gateway.reload(pools={"default": pool_of(server)}, auth=auth)
    assert (await user.ended(batch)).request_counts.completed == 150


async def test_jobs_that_are_each_due_sooner_do_not_all_run_and_say_why_they_wait(backend, proxy):
    await (down := await backend()).stop()
    user = User(gateway := await proxy(down))
    progress = gateway.proxy.batches.progress
    for hours in range(40, 24, -1):
        batch = await user.submit(lines(1), window=f"{hours}h")
        await eventually(lambda batch=batch: any(job["id"] == batch.id for job in progress()))
    await user.submit(lines(1), window="2h")
    await user.sdk.batches.cancel((cancelled := await user.submit(lines(1))).id)
    await user.ended(cancelled)
    await eventually(lambda: [job["obstacle"] for job in progress()] == ["no_endpoint"] * 16)


async def test_a_job_near_its_deadline_goes_first(backend, proxy):
    auth = {"keys": [{"name": "ann", "key": "ann", "max_concurrent": 1}]}
    user = User(await proxy(server := await backend(script=answering(0)), auth=auth))
    later = await user.submit(lines(5))
    await eventually(lambda: server.requests)
    urgent = await user.submit(b"".join(line(number, "urgent") for number in range(3)), window="10m")
    await user.until(urgent, lambda now: now.status == "in_progress")
    server.script = echo
    await echo(server.requests[0])
    await user.ended(later)
    assert list(map(text_of, server.requests[1:4])) == ["urgent"] * 3


async def test_a_line_that_must_wait_does_not_hold_up_the_others(backend, proxy):
    server, down = await backend(script=echo), await backend(models=("other",))
    await down.stop()
    user = User(await proxy(pools={"a": pool_of(server), "b": pool_of(down)}))
    typos = b"".join(line(name, body={"model": name}) for name in "abcdef")
    batch = await user.completed(await user.submit(typos + lines(5)), 5)
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)


async def test_the_command_leaves_no_upload_if_its_job_is_refused(backend, proxy, tmp_path):
    gateway = await proxy(await backend())
    (source := tmp_path / "job.jsonl").write_bytes(line("a", url="v1/chat/completions"))
    with pytest.raises(CommandError, match="must be one of"):
        await asyncio.to_thread(run_job, source, tmp_path / "out", gateway.url, "", False)
    assert (await User(gateway).sdk.files.list()).data == list(tmp_path.glob("*.job")) == []
