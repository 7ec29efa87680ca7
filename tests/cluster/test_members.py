"""Who counts as alive."""

import asyncio
from time import monotonic

from llmproxy.cluster.members import LIFETIME, Members
from tests.support.waiting import eventually


def watched():
    members, left = Members(), []
    members.on_leave.append(left.append)
    return members, left


def test_an_old_message_makes_no_member():
    members = Members()
    members.heard_from("old", monotonic() - LIFETIME)
    members.heard_from("new", monotonic())
    assert list(members) == ["new"]


def test_a_message_that_a_goodbye_overtook_does_not_bring_its_sender_back():
    members, left = watched()
    members.heard_from("a", monotonic())
    members.said_goodbye("a")
    members.heard_from("a", monotonic())
    members.said_goodbye("a")
    assert (list(members), left) == ([], ["a"])


async def test_a_silent_member_leaves_and_may_return():
    members, left = watched()
    nearly_too_old = monotonic() - LIFETIME + 0.2
    members.heard_from("heard on two streams", monotonic())
    members.heard_from("heard on two streams", nearly_too_old)
    members.heard_from("silent", nearly_too_old)
    expiry = asyncio.create_task(members.expire_forever())
    await eventually(lambda: left)
    expiry.cancel()
    assert left == ["silent"]
    members.heard_from("silent", monotonic())
    assert "silent" in members
