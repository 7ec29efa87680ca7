import json
import sys

import msgspec
import pytest

from llmproxy.fleet.problems import problems_of
from llmproxy.kv_events.addresses import reachable
from llmproxy.kv_events.decoding import Decoder
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.kv_events import Removed, Stored
from tests.support.backend import vllm_metrics
from tests.support.proxy import pool_of
from tests.support.recordings import RECORDINGS
from tests.support.waiting import eventually

PROMPT = "word " * 512  # The scripted engine takes it as 40 blocks of 16 tokens.
BLOCKS = list(range(1, 41))
MARKER = [10**9]  # A block of nobody's, whose removal shows that all before it has been read.


def stored(hashes, parent=None, tag=None, medium="GPU"):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": [7] * 16 * len(hashes)}
    return {"type": "BlockStored", **fields, "block_size": 16, "medium": medium, "session_id": tag}


def removed(hashes, medium="GPU"):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}


def has_read_marker(applied):
    return any(isinstance(event, Removed) and MARKER[0] in event.keys for event in applied)


def decoded(*events):
    return [event for piece in Decoder().pieces(msgspec.msgpack.encode([1, events])) for event in piece]


@pytest.fixture
def rig(followed, applied):
    class Rig:
        async def start(self, **options):
            self.gateway, self.server, self.events = await followed(**options)
            return self

        async def send(self, *events):
            applied.clear()
            await self.events.send(*events, removed(MARKER))
            await eventually(lambda: has_read_marker(applied))

        async def ask(self, text=PROMPT):
            """Gives the request's tag."""
            await self.gateway.chat(text)
            return self.server.requests[-1].headers["X-Session-ID"]

        async def warm(self):
            await self.send(stored(BLOCKS, tag=await self.ask()))
            assert self.share() > 0.95

        def share(self):
            """How much of the first prompt the cache view takes to be cached."""
            endpoint, pool = self.gateway.endpoint("a"), self.gateway.proxy.runners["default"].pool
            self.blocks = getattr(self, "blocks", None) or next(iter(endpoint.prefixes._cached)).blocks
            return pool.cache.cached_tokens(endpoint, self.blocks) / (len(PROMPT) / 4)

    return Rig()


async def test_predictions_match_what_real_vllm_reported(followed, applied):
    gateway, server, events = await followed(models=["smol"])
    records = []
    gateway.proxy.recorder.on_end.append(records.append)
    errors = {}
    for line in (RECORDINGS / "vllm/kv_events.jsonl").read_text().splitlines():
        step = json.loads(line)
        if step.get("body"):
            await (await gateway.http.post(step["path"], json=step["body"])).read()
        for batch in step.get("batches", ()):
            timestamp, batch_events, rank = msgspec.msgpack.decode(bytes.fromhex(batch["frames_hex"][2]))
            for event in batch_events:
                if event.get("session_id") not in (None, "from-body"):
                    event["session_id"] = server.requests[-1].headers["X-Session-ID"]
            applied.clear()
            await events.send_payload(
                msgspec.msgpack.encode([timestamp, [*batch_events, removed(MARKER)], rank])
            )
            await eventually(lambda: has_read_marker(applied))
        if details := (step.get("usage") or {}).get("prompt_tokens_details"):
            errors[step["step"]] = records[-1].predicted_cached - details["cached_tokens"]
    for step in ("cold store", "full hit", "full report", "eviction", "first prompt after eviction"):
        assert errors[step] == 0, errors


async def test_evictions_that_others_cause_are_seen(rig):
    await rig.start()
    await rig.warm()
    await rig.send(removed(BLOCKS[:19:-1]), stored([100, 101]))
    assert rig.share() == pytest.approx(0.5, abs=0.03)
    await rig.send(removed(BLOCKS[19::-1]))
    assert rig.share() == 0
    await rig.send(stored(BLOCKS))  # Another client sends the same prompt.
    assert rig.share() > 0.95


async def test_an_evicted_prompt_counts_as_cached_from_when_it_is_sent_again(rig):
    await rig.start()
    await rig.warm()
    await rig.send(removed(BLOCKS))
    await rig.ask()
    assert rig.share() > 0.95


async def test_each_copy_of_a_block_is_removed_on_its_own_but_a_full_report_is_no_copy(rig):
    await rig.start()
    await rig.warm()
    whole = rig.share()
    await rig.send(stored([40], parent=39), removed([40]))
    assert rig.share() == whole
    await rig.send(stored(BLOCKS), removed(BLOCKS))
    assert rig.share() == 0


async def test_an_offloaded_block_is_worth_less_than_one_on_the_gpu_and_more_than_a_miss(rig):
    await rig.start(metrics=vllm_metrics(extra='vllm:cache_config_info{kv_cache_size_tokens="800"} 1\n'))
    await rig.warm()
    placeholders = {**stored(BLOCKS, medium="CPU"), "block_size": 0, "token_ids": []}
    await rig.send(placeholders, removed(BLOCKS))
    assert rig.share() == pytest.approx(0.8, abs=0.03)
    await rig.send(stored(list(range(100, 300)), medium="CPU"), removed(BLOCKS, medium="CPU"))
    assert rig.share() == 0
    endpoint = rig.gateway.endpoint("a")
    await eventually(lambda: endpoint.cache_tokens >= 200 * 16)
    assert not endpoint.capacity.is_lower_bound


@pytest.mark.parametrize("replay_head", [[b""], []])
async def test_a_gap_is_filled_by_replay(rig, replay_head):
    await rig.start()
    rig.events.replay_head = replay_head
    await rig.warm()
    await rig.events.send(removed(BLOCKS[30:]), lost=True)
    await rig.events.send(removed(BLOCKS[20:30]), lost=True)
    await rig.send()
    assert rig.share() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("replay", [True, False])
async def test_after_a_gap_that_stays_the_guess_stands_until_events_tell_more(rig, replay):
    await rig.start(replay=replay)
    await rig.warm()
    await rig.send(removed(BLOCKS))
    await rig.events.send(stored(BLOCKS), lost=True)
    rig.events.kept.clear()
    await rig.send()
    assert rig.share() > 0.95
    await rig.warm()
    await rig.send(removed(BLOCKS))
    assert rig.share() == 0


async def test_numbers_that_begin_again_mean_an_empty_cache(rig):
    await rig.start()
    await rig.warm()
    rig.events.number = 0
    await rig.send(stored([100]))
    assert rig.share() == 0


async def test_a_late_reset_spares_the_request_that_brought_it(rig):
    await rig.start()
    await rig.warm()
    other = "else " * 512
    await rig.send({"type": "AllBlocksCleared"}, stored(list(range(101, 141)), tag=await rig.ask(other)))
    assert rig.share() == 0
    records = []
    rig.gateway.proxy.recorder.on_end.append(records.append)
    await rig.ask(other)
    assert (await eventually(lambda: records))[0].predicted_cached == 640


async def test_after_a_late_start_a_prompt_hangs_from_a_parent_that_was_never_seen(rig):
    await rig.start()
    rig.events.number = 5000
    await rig.send(stored(BLOCKS[30:], parent=30, tag=await rig.ask()))
    assert rig.share() > 0.95
    await rig.send(removed(BLOCKS[30:]))
    assert rig.share() == pytest.approx(0.75, abs=0.05)
    await rig.send(removed(BLOCKS[:30]))
    assert rig.share() == 0


@pytest.mark.parametrize("payload", [b"\xc1", b"\x93\x01\x91\x90\x00", b"\x91" * 100_000])
async def test_unreadable_events_leave_the_guess_and_a_problem(rig, payload):
    await rig.start()
    await rig.warm()
    await rig.send(removed(BLOCKS))
    await rig.events.send_payload(payload)
    await eventually(lambda: "KV events cannot be read" in rig.gateway.log)
    assert rig.share() > 0.95
    assert (await rig.gateway.chat()).status == 200


async def test_a_lost_publisher_leaves_the_guess_and_a_problem(rig):
    await rig.start()
    rig.events.close()
    endpoint = rig.gateway.endpoint("a")
    await eventually(lambda: any("cannot be reached" in problem for problem in problems_of(endpoint)))
    assert endpoint.cache_source == "estimate"
    await rig.gateway.chat(headers={"X-Session-ID": "mine"})
    assert rig.server.requests[-1].headers.getall("X-Session-ID") == ["mine"]


async def test_a_new_connection_goes_on_where_the_last_one_ended(rig):
    await rig.start()
    await rig.warm()
    await rig.events.send(removed(BLOCKS[20:]), lost=True)
    await rig.events.drop_connections()
    await rig.events.until_subscribed()
    await rig.send()
    assert rig.share() == pytest.approx(0.5, abs=0.03)


async def test_events_that_never_show_our_requests_are_a_problem_until_one_does(rig, monkeypatch):
    monkeypatch.setattr("llmproxy.fleet.mirror.mirror.IGNORED_AFTER", 0)
    await rig.start()
    endpoint = rig.gateway.endpoint("a")
    tags = [await rig.ask(f"{number} {PROMPT}") for number in range(8)]
    await eventually(lambda: any("X-Session-ID" in problem for problem in problems_of(endpoint)))
    assert endpoint.cache_source == "estimate"
    await rig.send(stored(BLOCKS, tag=tags[0]))
    await eventually(lambda: endpoint.cache_source == "events" and not problems_of(endpoint))


async def test_a_server_too_old_for_tags_is_estimated(rig):
    await rig.start()
    await rig.events.send(["BlockStored", BLOCKS, None, [7] * 640, 16, None])
    await eventually(lambda: "Upgrade vLLM" in rig.gateway.log)
    assert rig.gateway.endpoint("a").cache_source == "estimate"


async def test_a_reload_turns_events_off_and_on(rig):
    await rig.start()
    endpoint = rig.gateway.endpoint("a")
    for enabled, source in ((False, "estimate"), (True, "events")):
        await rig.gateway.reload(pools={"default": pool_of(rig.server, kv_events=enabled)})
        await eventually(lambda source=source: endpoint.cache_source == source)


async def test_without_the_extra_the_problem_says_what_to_install(backend, proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "llmproxy.kv_events.feed", None)
    a = await backend("a")
    a.pages["/kv_event_sources"] = lambda received: received.reply({"0": {"endpoint": "tcp://*:1"}})
    gateway = await proxy(a)
    await eventually(lambda: "pip install '.[events]'" in gateway.log)
    assert (await gateway.chat()).status == 200


@pytest.mark.parametrize("hashes", [[2**64 - 1, 5], [-3, 5], [b"\x00" * 32, b"\x01" * 32]])
def test_maps_and_arrays_read_alike_whatever_the_hashes(hashes):
    maps = decoded(stored(hashes, parent=hashes[0]), removed(hashes, "CPU"), {"type": "New", "more": 1})
    arrays = decoded(
        ["BlockStored", hashes, hashes[0], [7], 16], ["BlockRemoved", hashes, "CPU", 0, 1], ["New"]
    )
    keys = maps[0].keys
    assert maps == arrays == [Stored(keys, keys[0], 16, "", ""), Removed(keys, "CPU")]
    assert len(set(keys)) == 2


def test_of_a_hybrid_model_only_the_group_with_full_attention_counts():
    events = [
        {**stored([1]), "group_idx": 0, "kv_cache_spec_kind": "sliding_window"},
        {**stored([1]), "group_idx": 1, "kv_cache_spec_kind": "full_attention"},
        {**removed([1]), "group_idx": 0},
    ]
    assert decoded(*events) == [Stored([1], None, 16, "", "")]


@pytest.mark.parametrize(
    ("listed", "server", "expected"),
    [
        ("tcp://*:5557", "gpu-1", "tcp://gpu-1:5557"),
        ("tcp://[::]:5557", "fd00::1", "tcp://[fd00::1]:5557"),
        ("tcp://127.0.0.1:5557", "192.0.2.1", "tcp://192.0.2.1:5557"),
        ("tcp://192.0.2.2:40001", "192.0.2.1", "tcp://192.0.2.2:40001"),
        ("ipc:///run/kv.socket", "127.0.0.1", "ipc:///run/kv.socket"),
        ("ipc:///run/kv.socket", "192.0.2.1", None),
        ("inproc://events", "127.0.0.1", None),
    ],
)
def test_a_listed_address_is_seen_from_here(listed, server, expected):
    assert reachable(listed, EndpointSpec(server, 8000, "a")) == expected
