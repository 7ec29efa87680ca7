"""KV events over real ZeroMQ sockets, against those of vLLM 0.32.0."""

import asyncio
import json
import random
import subprocess
import sys
from collections import Counter

import msgspec
import pytest
import zmq
import zmq.asyncio

from llmproxy.sim.engine import Engine
from llmproxy.sim.sequence import Sequence
from llmproxy.sim.server import SimServer, SimSettings
from tests.sim.conftest import RECORDINGS, recorded_reply
from tests.support.waiting import eventually


class Follower:
    """A simulator with ten blocks of 32 tokens, as the recorded server had, and a subscriber to one rank."""

    def __init__(self, sim, publisher, context):
        self.sim = sim
        self.publisher = publisher
        self.live = context.socket(zmq.SUB)
        self.live.subscribe(b"")
        self.live.connect(f"tcp://127.0.0.1:{publisher.port}")
        self.dealer = context.socket(zmq.DEALER)
        self.dealer.connect(f"tcp://127.0.0.1:{publisher.replay_port}")

    async def ask(self, word, tokens, headers=None, **fields):
        body = {"prompt": word * tokens, "max_tokens": 1, **fields}
        assert (await self.sim.http.post("/v1/completions", json=body, headers=headers)).status == 200

    async def batch(self):
        topic, number, payload = await asyncio.wait_for(self.live.recv_multipart(), 10)
        assert topic == b""
        _, events, rank = msgspec.msgpack.decode(payload)
        return int.from_bytes(number), events, rank

    async def events(self, *args, **fields):
        await self.ask(*args, **fields)
        return (await self.batch())[1]

    async def replay(self, start):
        await self.dealer.send_multipart([b"", start.to_bytes(8)])
        replies = []
        while not replies or replies[-1][-1]:
            replies.append(await asyncio.wait_for(self.dealer.recv_multipart(), 10))
        return replies


@pytest.fixture
async def follow(start_sim):
    context = zmq.asyncio.Context()
    followers = []

    async def start(rank=0, **settings):
        sim = await start_sim(kv_events=True, block_size=32, kv_tokens=320, **settings)
        followers.append(Follower(sim, sim.server.publishers[rank], context))
        await eventually(lambda: followers[-1].publisher.has_subscriber)
        return followers[-1]

    yield start
    context.destroy(linger=0)


def recorded_events(step):
    steps = map(json.loads, (RECORDINGS / "kv_events.jsonl").read_text().splitlines())
    frames = next(each["frames_hex"] for each in steps if each["step"] == step)
    return msgspec.msgpack.decode(bytes.fromhex(frames[2]))[1]


def shape(events):
    """Keeps all but the values of hashes and tokens, which belong to one engine and one tokenizer."""
    opaque = {"block_hashes": len, "token_ids": len, "parent_block_hash": type}
    return [[(k, opaque[k](v) if k in opaque else v) for k, v in event.items()] for event in events]


async def test_events_are_as_recorded(follow):
    server = await follow()
    cold = await server.events("red ", 100, {"X-Session-ID": "t1"})
    assert shape(cold) == shape(recorded_events("cold store"))

    await server.events("blue", 250)
    again = await server.events("red ", 100, {"X-Session-ID": "t8"})
    assert shape(again) == shape(recorded_events("first prompt after eviction"))
    assert again[1]["parent_block_hash"] == cold[0]["block_hashes"][1]

    assert await server.sim.post("/reset_prefix_cache") == {"success": True}
    assert server.publisher.batches == 3
    assert shape(await server.events("one ", 35)) == shape(
        recorded_events("first request after reset (untagged)")
    )

    salted = await server.events("two ", 35, {"X-Session-ID": "t9"}, session_id="from-body", cache_salt="s1")
    assert shape(salted) == shape(recorded_events("body overrides header"))


async def test_a_full_hit_is_silent_unless_a_full_report_is_asked_for(follow):
    server = await follow()
    cold = await server.events("red ", 100)
    await server.ask("red ", 100)
    assert server.publisher.batches == 1
    assert await server.events("red ", 100, vllm_xargs={"kv_cache_report_mode": "full"}) == cold


async def test_a_block_stored_twice_is_removed_twice_and_tails_go_first(follow):
    server = await follow()
    first, second, last = (await server.events("sun ", 96))[0]["block_hashes"]
    assert (await server.events("sun ", 96))[0]["block_hashes"] == [last]
    *removals, store = await server.events("moon", 310)
    assert [event["block_hashes"] for event in removals] == [[last], [last], [second], [first]]
    assert store["type"] == "BlockStored"


async def test_the_older_form_has_arrays_no_tags_and_no_topic_in_a_replay(follow):
    server = await follow(kv_events_form="array")
    ((name, hashes, parent, tokens, size, _, medium, *rest),) = await server.events(
        "red ", 100, {"X-Session-ID": "tag"}
    )
    assert (name, len(hashes), parent, len(tokens), size, medium) == ("BlockStored", 3, None, 96, 32, "GPU")
    assert "tag" not in rest
    assert (await server.replay(0))[-1] == [b"", b"\xff" * 8, b""]


async def test_dropped_batches_leave_a_gap_that_replay_may_fill(follow):
    server = await follow()
    server.publisher.drop(2)
    for word in ("one ", "two ", "six "):
        await server.ask(word, 35)
    assert (await server.batch())[0] == 2
    *batches, end = await server.replay(1)
    assert [int.from_bytes(frames[2]) for frames in batches] == [1, 2]
    assert end == [b"", b"", b"\xff" * 8, b""]

    server.publisher.drop(1, replayable=False)
    for word in ("ten ", "red "):
        await server.ask(word, 35)
    assert [int.from_bytes(frames[2]) for frames in (await server.replay(3))[:-1]] == [4]


async def test_each_rank_lists_a_source_and_numbers_its_own_batches(follow):
    server = await follow(rank=1, ranks=2)
    sources = await (await server.sim.http.get("/kv_event_sources")).json()
    real = json.loads(recorded_reply("kv_event_sources")[1])
    assert {rank: list(source) for rank, source in sources.items()} == {r: list(s) for r, s in real.items()}
    assert sources["1"]["endpoint"] == f"tcp://*:{server.publisher.port}"
    for rank in "01":
        await server.ask("red ", 35, {"X-data-parallel-rank": rank})
    number, _, rank = await server.batch()
    assert (number, rank) == (0, 1)


async def test_offloaded_blocks_have_only_a_hash(follow):
    server = await follow(offload_tokens=640)
    on_gpu, *offloaded = await server.events("red ", 100, {"X-Session-ID": "tag"})
    assert [each["block_hashes"][0] for each in offloaded] == on_gpu["block_hashes"]
    assert {(each["medium"], each["block_size"], each.get("session_id")) for each in offloaded} == {
        ("CPU", 0, None)
    }


async def test_a_server_can_restart_on_its_ports_and_a_second_one_cannot_take_them(follow):
    old = await follow()
    await old.ask("red ", 35)
    ports = {"kv_events_port": old.publisher.port, "kv_replay_port": old.publisher.replay_port}
    with pytest.raises(OSError, match="in use"):
        await SimServer(SimSettings(kv_events=True, **ports)).start()
    await old.sim.server.close()
    new = await follow(**ports)
    await new.ask("red ", 35)
    assert (await new.batch())[0] == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_events_of_a_crowded_engine_predict_every_hit(seed):
    rng = random.Random(seed)
    engine = Engine(SimSettings(block_size=16, kv_events=True, kv_tokens=640, offload_tokens=960))
    copies = Counter()

    def run(*sequences):
        for sequence in sequences:
            engine.add(sequence)
        hashes = sequences[0].hashes
        before = +copies
        while engine.begin_step() is not None:
            engine.end_step()
        for event in engine.events.take():
            for block in event["block_hashes"]:
                copies[event["medium"], block] += 1 if event["type"] == "BlockStored" else -1
                assert copies[event["medium"], block] >= 0
        return [("GPU", block) in before for block in hashes[: (sequences[0].prompt_tokens - 1) // 16]]

    for _ in range(60):
        prompts = [rng.choice([b"aaaa", b"bbbb", b"cccc"]) * rng.randrange(16, 300, 8) for _ in range(4)]
        sequences = [Sequence(prompt, rng.randint(1, 120)) for prompt in prompts]
        present = run(*sequences)
        assert sequences[0].local_tokens == 16 * [*present, False].index(False)
        assert sum(count for (medium, _), count in copies.items() if medium == "CPU") <= 60
    assert engine.totals.preemptions


def test_only_events_need_the_extra():
    script = (
        "import runpy, sys; sys.modules['zmq'] = sys.modules['msgspec'] = None;"
        "runpy.run_module('llmproxy.sim', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--port", "0"]
    refused = subprocess.run([*command, "--kv-events"], capture_output=True, text=True, check=False)
    assert refused.returncode == 1
    assert "needs the `events` extra" in refused.stderr
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as plain:
        line = plain.stdout.readline()
        plain.terminate()
    assert line.startswith("Simulating")
