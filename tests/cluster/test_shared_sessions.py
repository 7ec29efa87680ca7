from llmproxy.fleet.health import State
from tests.cluster.fleet import create_response, home, stored_name
from tests.support.waiting import eventually

KEYS = {"keys": [{"name": "one", "key": "sk-first-secret"}, {"name": "two", "key": "sk-second-secret"}]}
ONE, TWO = ({"Authorization": f"Bearer {entry['key']}"} for entry in KEYS["keys"])


async def test_a_session_keeps_its_endpoint_on_another_replica(fleet):
    first, second = await fleet.pair()
    homes = {f"s{n}": await first.served_by(session=f"s{n}") for n in range(15)}
    assert {session: await second.served_by(session=session) for session in homes} == homes


async def test_a_minted_id_works_on_another_replica(fleet):
    first, second = await fleet.pair()
    for reply in [await first.chat() for _ in range(15)]:
        session = reply.headers["Session-ID"]
        assert await second.served_by(session=session) == reply.headers["X-LLMProxy-Endpoint"]


async def test_an_immediate_follow_up_finds_the_response(fleet):
    replicas = await fleet.pair(auth=KEYS)
    response, owner = await create_response(replicas[0], ONE)
    for turn in range(1, 40):
        response, served_by = await create_response(replicas[turn % 2], ONE, previous_response_id=response)
        assert served_by == owner


async def test_a_response_belongs_to_its_key_on_every_replica(fleet):
    first, second = await fleet.pair(auth=KEYS, state={"timeout": "200ms"})
    response, _ = await create_response(first, ONE)
    assert (await second.http.get(f"/v1/responses/{response}", headers=TWO)).status == 404
    assert (await second.http.get(f"/v1/responses/{response}", headers=ONE)).status == 200


async def test_a_move_reaches_a_replica_that_has_the_session(fleet):
    first, second = await fleet.pair()
    before = await first.served_by(session="s")
    await eventually(lambda: home(second, "s") == before)
    first.proxy.pools[0].override(first.endpoint(before), "test", State.DRAINING)
    after = await first.served_by(session="s")
    assert after != before
    await eventually(lambda: home(second, "s") == after)
    assert await second.served_by(session="s") == after


async def test_everything_survives_a_restart_of_every_proxy(fleet):
    old = await fleet.replica()
    homes = {f"s{n}": await old.served_by(session=f"s{n}") for n in range(10)}
    for minted in [await old.chat() for _ in range(10)]:
        homes[minted.headers["Session-ID"]] = minted.headers["X-LLMProxy-Endpoint"]
    owners = dict([await create_response(old) for _ in range(10)])
    await old.proxy.close()
    await fleet.drop_messages()

    new = await fleet.replica()
    assert not len(new.proxy.sessions)
    assert {session: await new.served_by(session=session) for session in homes} == homes
    for response, owner in owners.items():
        assert (await create_response(new, previous_response_id=response))[1] == owner


async def test_keys_have_their_ttls_and_use_renews_a_session(fleet):
    replica = await fleet.replica(sessions={"ttl": "100s", "response_ttl": "1000s"})
    await replica.chat(session="s")
    response, _ = await create_response(replica)
    await fleet.until_stored("response", response)
    client, session = fleet.store.client, stored_name("session", "s")
    assert 900 < await client.ttl(stored_name("response", response)) <= 1000
    assert 50 < await client.ttl(session) <= 100
    assert all([await client.ttl(name) > 0 for name in await fleet.store.names()])

    async def renewed():
        return await client.ttl(session) > 50

    await client.expire(session, 30)
    await replica.chat(session="s")
    await eventually(renewed)


async def test_a_session_ends_everywhere(fleet):
    first, second = await fleet.pair(sessions={"ttl": "1s"})
    await first.chat(session="s")
    await eventually(lambda: home(second, "s"))

    async def ended():
        return not home(second, "s") and not await fleet.store.names("*:session*")

    await eventually(ended)


async def test_minted_ids_are_bounded_in_the_store_and_push_out_no_session(fleet):
    replica = await fleet.replica(sessions={"max_entries": 20})
    await replica.chat(session="kept")
    minted = [(await replica.chat()).headers["Session-ID"] for _ in range(40)]
    await fleet.until_stored("minted", minted[-1])
    assert await fleet.store.names("*:minted:*") == sorted(
        stored_name("minted", each) for each in minted[-5:]
    )
    assert await fleet.store.names("*:session:*") == [stored_name("session", "kept")]


async def test_another_prefix_is_another_deployment(fleet):
    first, other = await fleet.replica(), await fleet.replica(state={"prefix": "other"})
    await first.chat(session="s")
    await fleet.until_stored("session", "s")
    await other.chat(session="s")
    assert await other.metric("llmproxy_session_requests_total", result="new") == 1
    assert await other.metric("llmproxy_state_peers") == 0
    assert {name.partition(":v1:")[0] for name in await fleet.store.names()} == {"llmproxy", "other"}


async def test_no_prompt_key_or_client_id_is_sent_to_the_store(fleet):
    async with fleet.store.client.monitor() as monitor:
        replica = await fleet.replica(auth=KEYS, pool={"api_key": "backend-secret"})
        await replica.served_by("a secret plan " * 200, session="secret-session", headers=ONE)
        response, _ = await create_response(replica, TWO, input="a secret input " * 200)
        await replica.proxy.close()
        seen = ""
        while "leaving" not in seen or "true}" not in seen:
            seen += (await monitor.next_command())["command"]
    assert all(part in seen for part in (":v1:session:", ":v1:response:", "prompts"))
    assert "secret" not in seen
    assert response not in seen
