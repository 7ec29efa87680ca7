"""What the tests of replicas have in common."""

import uuid
from time import monotonic

from llmproxy.sessions import state_key
from tests.support.backend import answer
from tests.support.waiting import eventually


async def respond(received):
    """Also makes stored responses, and holds a stream open when the prompt starts with `hold`."""
    if received.target.startswith("/v1/responses"):
        await received.reply({"id": f"resp_{uuid.uuid4().hex}", "object": "response", "output": []})
    elif b'"hold' in received.body:
        await received.start_stream()
        await received.hang()
    else:
        await answer(received)


class Fleet:
    def __init__(self, store, backends, proxy):
        self.store, self.backends, self._proxy = store, backends, proxy

    async def replica(self, state=None, **config):
        # A long time-out, so that a loaded machine does not make a look-up miss.
        state = {"url": self.store.url, "timeout": "2s", **(state or {})}
        return await self._proxy(*self.backends, state=state, **config)

    async def pair(self, **config):
        both = [await self.replica(**config) for _ in range(2)]
        for replica in both:
            await replica.until_metric("llmproxy_state_peers", 1)
        return both

    async def until_stored(self, kind, client_id):
        await eventually(lambda: self.store.client.exists(stored_name(kind, client_id)))

    async def drop_messages(self):
        """So that a new replica can only learn from the keys."""
        await self.store.client.delete("llmproxy:v1:events")


def stored_name(kind, client_id):
    return f"llmproxy:v1:{kind}:{state_key('', client_id).hex()}"


def home(replica, session):
    """Where the replica's memory has the session, without a request."""
    bindings = replica.proxy.sessions.bindings(state_key("", session), monotonic())
    return bindings[0].endpoint if bindings else None


async def create_response(replica, headers=None, **fields):
    reply = await replica.http.post(
        "/v1/responses", json={"model": "m", "input": "Hi", **fields}, headers=headers
    )
    assert reply.status == 200, await reply.text()
    return (await reply.json())["id"], reply.headers["X-LLMProxy-Endpoint"]
