from uuid import RFC_4122, UUID

from llmproxy.gateway.ids import new_id


def test_minted_ids_are_distinct_random_uuids():
    minted = [new_id() for _ in range(2000)]
    assert len(set(minted)) == 2000
    assert {(str(UUID(text)) == text, UUID(text).version, UUID(text).variant) for text in minted} == {
        (True, 4, RFC_4122)
    }
    assert sorted(len(set(column)) for column in zip(*minted, strict=True)) == [1] * 6 + [16] * 30
