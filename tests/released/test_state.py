"""Today's proxy follows what a released one wrote to the store, as it must in a rolling upgrade."""

import pytest

from tests.released import state
from tests.released.recorded import recorded
from tests.released.rig import CHAT, Rig, chat_body
from tests.released.state import PREFIX, endpoint_of
from tests.support.waiting import eventually

RECORDING = recorded("state")


def names(*kinds):
    return [name for name in RECORDING["keys"] if name.removeprefix(PREFIX).partition(":")[0] in kinds]


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


@pytest.mark.parametrize("kinds", [("session", "minted", "response"), ("events",)], ids=["keys", "events"])
async def test_sessions_and_stored_responses_keep_their_endpoints(rig, kinds):
    store = await rig.valkey()
    await state.restore(store.client, RECORDING, names(*kinds))
    gateway, _ = await state.start(rig, store)
    await eventually(lambda: gateway.metric("llmproxy_state_up"))
    if "events" in kinds:
        await eventually(lambda: gateway.metric("llmproxy_sessions"))

    for session, endpoint in (RECORDING["sessions"] | RECORDING["minted"]).items():
        reply = await gateway.post(CHAT, chat_body("Something new"), {"Session-ID": session})
        assert endpoint_of(reply) == endpoint
        assert (await gateway.decision(reply))["session"] == "hit"
    for response, endpoint in RECORDING["responses"].items():
        assert endpoint_of(await gateway.client.get(f"/v1/responses/{response}")) == endpoint
        follow_up = {"model": "m", "input": "And then?", "previous_response_id": response}
        assert endpoint_of(await gateway.post("/v1/responses", follow_up)) == endpoint
    assert await gateway.metric("llmproxy_state_ignored_messages_total") == 0


async def test_a_prompt_goes_where_the_release_sent_it(rig):
    store = await rig.valkey()
    await state.restore(store.client, RECORDING, RECORDING["keys"])
    gateway, _ = await state.start(rig, store)

    for path, endpoint in RECORDING["prompts"].items():

        async def known(path=path):
            reply = await gateway.admin.post("/api/explain", params={"path": path}, json=state.PROMPTS[path])
            return (await reply.json())["predicted_cached_tokens"]

        await eventually(known)
        reply = await gateway.post(path, state.PROMPTS[path])
        decision = await gateway.decision(reply)
        assert endpoint_of(reply) == endpoint
        assert decision["predicted_cached_tokens"] > 0.9 * decision["estimated_prompt_tokens"]


async def test_the_load_of_a_released_replica_counts_and_its_lead_is_followed(rig):
    store = await rig.valkey()
    gateway, hook = await state.start(rig, store)

    async def followed():
        # Both reports expire within seconds, so they are repeated as a live replica repeats them.
        await state.restore(store.client, RECORDING, names("load", "scaling"))
        fleet = await gateway.ask_admin("/api/endpoints")
        loads = {each["name"]: each["load"] for each in fleet["endpoints"] if each["load"]}
        phases = {each["name"]: each["phase"] for each in fleet["pools"]}
        return loads == {RECORDING["loaded"]: 1} and phases["sleeper"] == "waking"

    await eventually(followed)
    assert hook.requests == []
