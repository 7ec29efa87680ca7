import asyncio
import json
from time import monotonic

import pytest

from llmproxy.config import schema
from llmproxy.sessions import Binding, Entry, Sessions, state_key
from tests.support.waiting import eventually

KEY = state_key("", "s")


def on(endpoint, model="m"):
    return Binding(model, "default", model, endpoint)


def make(**config):
    return Sessions(schema.Sessions(**config))


def bind(sessions, binding, now, key=KEY, minted=False):
    sessions.bind(key, binding, sessions.bindings(key, now), minted, now)


def test_use_renews_a_session():
    sessions = make(ttl=10)
    bind(sessions, on("a"), now=0)
    bind(sessions, on("b"), now=8)
    assert sessions.bindings(KEY, 17) == [on("b")]
    assert sessions.bindings(KEY, 18) == []


def test_a_response_has_a_ttl_of_its_own():
    sessions = make(ttl=10, response_ttl=100)
    sessions.set_response_owner(KEY, on("a"), 0)
    assert sessions.response_owner(KEY, 99) == on("a")
    assert sessions.response_owner(KEY, 100) is None


def test_a_session_keeps_its_four_latest_models():
    sessions = make()
    for now, model in enumerate("123425"):
        bind(sessions, on("a", model), now)
    assert [binding.model for binding in sessions.bindings(KEY, 6)] == list("5243")


def test_the_same_id_under_another_key_is_another_session():
    assert state_key("one", "s") != state_key("two", "s")


def test_minted_ids_cannot_push_out_a_session_in_use():
    sessions = make(max_entries=40)
    bind(sessions, on("a"), 0, minted=True)
    bind(sessions, on("a"), 1)  # it came back
    assert len(sessions) == 1
    for number in range(1000):
        bind(sessions, on("b"), 2, state_key("", str(number)), minted=True)
    assert sessions.bindings(KEY, 3) == [on("a")]
    assert len(sessions) == 11


def test_a_new_ttl_applies_to_existing_sessions():
    sessions = make(ttl=100)
    bind(sessions, on("a"), 0)
    sessions.configure(schema.Sessions(ttl=5))
    assert sessions.bindings(KEY, 6) == []


async def test_ended_sessions_are_freed_without_being_asked_for():
    sessions = make(ttl=10, max_entries=100)
    bind(sessions, on("a"), monotonic() - 11)
    sweeper = asyncio.create_task(sessions.sweep_forever())
    await eventually(lambda: not len(sessions))
    sweeper.cancel()


@pytest.mark.parametrize(
    ("kind", "written", "kept"), [("session", 4, "ours"), ("session", 6, "theirs"), ("minted", 6, "ours")]
)
def test_a_peers_entry_wins_only_if_it_is_later_and_in_use(kind, written, kept):
    sessions = make()
    bind(sessions, on("ours"), 5)
    sessions.merge(Entry(kind, KEY, json.dumps([on("theirs")]).encode(), written))
    assert sessions.bindings(KEY, 7) == [on(kept)]
    assert len(sessions) == 1
