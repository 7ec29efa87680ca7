"""The samples are frozen. Replicas of earlier releases write them, so they must always be readable."""

import json

import pytest

from llmproxy.cluster import wire
from tests.cluster.fleet import create_response, home, stored_name
from tests.support.waiting import eventually

# NOW stands for the store's clock. The ids are those of the session "s" and the response "resp_1".
LOAD = '{"v":1,"at":NOW,"load":[["default","b",2,700]],"leaving":false}'
EVENTS = (
    '{"v":1,"entries":[["session","bba31fa2c2acb2905dfb2781d56ef10a",NOW,[["m","default","m","c"]]]],'
    '"prompts":[["default","c","WgEAwuM8W5YAAQCixseUTA=="]]}'
)
BLOCKS = '"default","c","WgEAwuM8W5YAAQCixseUTA=="'
WITHDRAWN = f'{{"v":1,"entries":[],"prompts":[[{BLOCKS}]],"withdrawn":[[1,{BLOCKS}]]}}'
SENT_AGAIN = f'{{"v":1,"entries":[],"prompts":[[{BLOCKS}],[{BLOCKS}]],"withdrawn":[[1,{BLOCKS}]]}}'
RESPONSE_KEY = "llmproxy:v1:response:7c909af0f240712d0a90b0e15759fcff"
RESPONSE = '{"at":NOW,"value":["m","default","m","b"]}'
PROMPT = "A frozen prompt. " * 20

GARBAGE = [
    b"",
    b"\xff\x00",
    b"[]",
    b"[" * 5000,
    b'{"v":2,"at":1,"load":[],"entries":[]}',
    b'{"v":1,"at":1,"load":[["default","a",-1,0]],"prompts":[["default","a","AAAA"]]}',
    b'{"v":1,"prompts":[["default","a","AQAAAAAAAAACAAAAAAAAAA=="]]}',
    b'{"v":1,"withdrawn":[[0,"default","a","AAAA"]]}',
    b'{"v":1,"withdrawn":[[1,"default","a",""]]}',
    b'{"v":1,"prompts":[["default","a",""]],"withdrawn":[[1,"default","a",""],[0,"default","a",""]]}',
    b'{"v":1,"at":1e99,"load":[],"entries":[["session","00",1,[]]]}',
    b'{"v":1,"entries":[["session","%b",1,[["too","short"]]]]}' % (b"0" * 32),
]


async def stamped(fleet, sample):
    seconds, microseconds = await fleet.store.client.time()
    return sample.replace("NOW", str(seconds * 10**6 + microseconds))


async def post(fleet, stream, data):
    await fleet.store.client.xadd(f"llmproxy:v1:{stream}", {"from": "0123456789abcdef", "data": data})


async def test_format_1_is_read(fleet):
    replica = await fleet.replica()
    await post(fleet, "events", await stamped(fleet, EVENTS))
    await eventually(lambda: home(replica, "s") == "c")
    await eventually(lambda: replica.endpoint("c").prefixes.size == 346)
    assert await replica.served_by(PROMPT) == "c"

    await post(fleet, "load", await stamped(fleet, LOAD))
    await eventually(lambda: (replica.endpoint("b").load, replica.endpoint("b").peer_prefill) == (2, 700))

    await fleet.store.client.set(RESPONSE_KEY, await stamped(fleet, RESPONSE))
    assert (await create_response(replica, previous_response_id="resp_1"))[1] == "b"


async def test_format_1_is_written_with_the_same_hashes(fleet):
    del fleet.backends[:2]
    replica = await fleet.replica()
    await replica.chat(PROMPT, session="s")
    await replica.proxy.close()
    [(_, fields)] = await fleet.store.client.xrange("llmproxy:v1:events")
    written = json.loads(fields[b"data"])
    sample = json.loads(EVENTS.replace("NOW", str(written["entries"][0][2])))
    assert written == sample


@pytest.mark.parametrize(("sample", "size"), [(WITHDRAWN, 0), (SENT_AGAIN, 346)], ids=["once", "sent again"])
async def test_a_withdrawal_is_read_at_its_position_among_the_prompts(fleet, sample, size):
    replica = await fleet.replica()
    await post(fleet, "events", sample)
    await post(fleet, "events", (await stamped(fleet, EVENTS)).replace('"default","c"', '"default","b"'))
    await eventually(lambda: replica.endpoint("b").prefixes.size)
    assert replica.endpoint("c").prefixes.size == size


def test_a_withdrawal_is_written_with_its_position_among_the_prompts():
    blocks = (0x965B3CE3C200015A, 0x4C94C7C6A2000100)
    events = [wire.PrefixEvent.of("default", "c", blocks, withdrawn=each) for each in (False, True, False)]
    assert wire.write_events([], events, store=None).decode() == SENT_AGAIN


def test_added_fields_are_passed_over():
    message = LOAD.replace("NOW", '1,"added":{"later":true}')
    assert wire.read_load(message.encode()).load == [("default", "b", 2, 700)]


async def test_garbage_and_other_versions_are_ignored_and_counted(fleet):
    replica = await fleet.replica()
    for stream in ("load", "events"):
        await fleet.store.client.xadd(f"llmproxy:v1:{stream}", {"other": "fields"})
        for data in GARBAGE:
            await post(fleet, stream, data)
    await fleet.store.client.set(stored_name("session", "spoilt"), '{"at":1,"value":7}')
    await replica.until_metric("llmproxy_state_ignored_messages_total", 2 * len(GARBAGE) + 2)
    await replica.served_by(session="spoilt")
    await post(fleet, "events", await stamped(fleet, EVENTS))
    await eventually(lambda: home(replica, "s") == "c")
    assert await replica.metric("llmproxy_state_peers") == 0
    assert "Traceback" not in replica.log


async def test_a_parked_conversation_leaves_the_working_set_of_a_peer(fleet):
    del fleet.backends[:2]
    first, second = await fleet.pair()
    await first.served_by(PROMPT)
    index = second.endpoint("c").prefixes
    await eventually(lambda: index.working_set(0))
    first.proxy.pools[0].cache.park(first.endpoint("c"), (0x965B3CE3C200015A, 0x4C94C7C6A2000100))
    await eventually(lambda: not index.working_set(0))
    [*_, (_, fields)] = await fleet.store.client.xrange("llmproxy:v1:events")
    assert json.loads(fields[b"data"])["parked"] == [["default", "c", "WgEAwuM8W5Y="]]
