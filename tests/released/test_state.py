"""Today's proxy follows what a released one wrote to the store, as it must in a rolling upgrade."""

import pytest

from tests.released import operations, state
from tests.released.recorded import recorded
from tests.released.rig import CHAT, Rig, chat_body
from tests.released.state import PREFIX, endpoint_of
from tests.support.waiting import eventually


def for_each_release(name):
    recordings = recorded(name)
    return pytest.mark.parametrize("recording", recordings.values(), ids=recordings)


def names(recording, *kinds):
    return [name for name in recording["keys"] if name.removeprefix(PREFIX).partition(":")[0] in kinds]


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


@for_each_release("state")
@pytest.mark.parametrize("kinds", [("session", "minted", "response"), ("events",)], ids=["keys", "events"])
async def test_sessions_and_stored_responses_keep_their_endpoints(rig, recording, kinds):
    store = await rig.valkey()
    await state.restore(store.client, recording, names(recording, *kinds))
    gateway, _ = await state.start(rig, store)
    await eventually(lambda: gateway.metric("llmproxy_state_up"))
    if "events" in kinds:
        await eventually(lambda: gateway.metric("llmproxy_sessions"))

    for session, endpoint in (recording["sessions"] | recording["minted"]).items():
        reply = await gateway.post(CHAT, chat_body("Something new"), {"Session-ID": session})
        assert endpoint_of(reply) == endpoint
        assert (await gateway.decision(reply))["session"] == "hit"
    for response, endpoint in recording["responses"].items():
        assert endpoint_of(await gateway.client.get(f"/v1/responses/{response}")) == endpoint
        follow_up = {"model": "m", "input": "And then?", "previous_response_id": response}
        assert endpoint_of(await gateway.post("/v1/responses", follow_up)) == endpoint
    assert await gateway.metric("llmproxy_state_ignored_messages_total") == 0


@for_each_release("state")
async def test_a_prompt_goes_where_the_release_sent_it(rig, recording):
    store = await rig.valkey()
    await state.restore(store.client, recording, recording["keys"])
    gateway, _ = await state.start(rig, store)

    for path, endpoint in recording["prompts"].items():

        async def known(path=path):
            reply = await gateway.admin.post("/api/explain", params={"path": path}, json=state.PROMPTS[path])
            return (await reply.json())["predicted_cached_tokens"]

        await eventually(known)
        reply = await gateway.post(path, state.PROMPTS[path])
        decision = await gateway.decision(reply)
        assert endpoint_of(reply) == endpoint
        assert decision["predicted_cached_tokens"] > 0.9 * decision["estimated_prompt_tokens"]


@for_each_release("state")
async def test_the_load_of_a_released_replica_counts_and_its_lead_is_followed(rig, recording):
    store = await rig.valkey()
    gateway, hook = await state.start(rig, store)

    async def followed():
        # Both reports expire within seconds, so they are repeated as a live replica repeats them.
        await state.restore(store.client, recording, names(recording, "load", "scaling"))
        fleet = await gateway.ask_admin("/api/endpoints")
        loads = {each["name"]: each["load"] for each in fleet["endpoints"] if each["load"]}
        phases = {each["name"]: each["phase"] for each in fleet["pools"]}
        return loads == {recording["loaded"]: 1} and phases["sleeper"] == "waking"

    await eventually(followed)
    assert hook.requests == []


@for_each_release("operations")
async def test_usage_budgets_drains_and_registrations_are_taken_over(rig, recording):
    store = await rig.valkey()
    servers = await operations.backends(rig)
    recording = operations.brought_up_to_date(recording, servers)
    await state.restore(store.client, recording, recording["keys"])
    gateway = await operations.start(rig, store, servers)

    # The budget refills by a token in 86 s.
    tokens_left = pytest.approx(recording["shown"]["tokens_left"], abs=2)
    assert await operations.observe(gateway) == {**recording["shown"], "tokens_left": tokens_left}
    assert await gateway.metric("llmproxy_state_ignored_messages_total") == 0
