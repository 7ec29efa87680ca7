from uuid import RFC_4122, UUID

import pytest

from llmproxy.protocol.ids import new_id


def test_minted_ids_are_distinct_random_uuids():
    minted = [new_id() for _ in range(2000)]
    assert len(set(minted)) == 2000
    assert {(str(UUID(text)) == text, UUID(text).version, UUID(text).variant) for text in minted} == {
        (True, 4, RFC_4122)
    }
    assert sorted(len(set(column)) for column in zip(*minted, strict=True)) == [1] * 6 + [16] * 30


@pytest.mark.parametrize("name", ["X-Claude-Code-Session-Id", "x-session-affinity", "X-Session-Id"])
async def test_an_agents_own_header_names_the_session_unless_ours_does(backend, proxy, name):
    gateway = await proxy(await backend())
    theirs = await gateway.chat(headers={name: "theirs"})
    ours = await gateway.chat(headers={name: "theirs"}, session="ours")
    assert (theirs.headers["Session-ID"], ours.headers["Session-ID"]) == ("theirs", "ours")
    assert (await gateway.chat(headers={name: "x" * 300})).status == 200
