"""Records what a proxy writes to a real Valkey, and restores such a recording as if it were fresh."""

import asyncio
import re

from tests.released.rig import CHAT, Rig, chat_body, pool_of
from tests.support.waiting import eventually

PREFIX = "llmproxy:v1:"
DOCUMENT = " ".join(f"Clause {number} is long, and naïve about «quotes»." for number in range(100))
# Each API has its own way from a body to the hashes of its prefix.
PROMPTS = {
    CHAT: chat_body(DOCUMENT),
    "/v1/completions": {"model": "m", "prompt": f"Completions. {DOCUMENT}"},
    "/v1/responses": {"model": "m", "instructions": "Responses.", "input": DOCUMENT},
    "/v1/messages": chat_body(DOCUMENT, system="Messages.", max_tokens=1),
}
# A time on the store's clock has 16 digits in microseconds, or 13 in milliseconds.
_TIME = re.compile(r"\b\d{13}(\d{3})?\b")


async def start(rig, store):
    """Gives a proxy in front of eight endpoints and a pool that is asleep, and that pool's webhook."""
    backends = [await rig.backend(f"gpu-{number}") for number in range(8)]
    sleeper, hook = await rig.sleeping_pool()
    gateway = await rig.gateway(
        pools={"default": pool_of(*backends), "sleeper": sleeper},
        models={"sleepy": {"pool": "sleeper"}},
        # The time-out is long, so that a loaded machine does not make a look-up miss.
        state={"url": store.url, "timeout": "5s"},
    )
    return gateway, hook


def endpoint_of(reply):
    assert reply.status == 200
    return reply.headers["X-LLMProxy-Endpoint"]


async def record(folder):
    """Gives the store's keys, with the ids that a client holds and the endpoint of each."""
    async with Rig(folder) as rig:
        store = await rig.valkey()
        gateway, hook = await start(rig, store)
        found = {"sessions": {}, "minted": {}, "responses": {}, "prompts": {}}
        for session in ("first", "second", "naïve"):
            reply = await gateway.post(CHAT, chat_body(session), {"Session-ID": session})
            found["sessions"][session] = endpoint_of(reply)
            reply = await gateway.post("/v1/responses", {"model": "m", "input": session})
            found["minted"][reply.headers["Session-ID"]] = endpoint_of(reply)
            found["responses"][(await reply.json())["id"]] = endpoint_of(reply)
        for path, body in PROMPTS.items():
            found["prompts"][path] = endpoint_of(await gateway.post(path, body))
        held = await gateway.client.post(CHAT, json=chat_body("hold", stream=True))
        found["loaded"] = endpoint_of(held)
        waiting = asyncio.create_task(gateway.post(CHAT, chat_body(model="sleepy")))
        await eventually(lambda: hook.requests)
        await asyncio.sleep(2)  # A replica reports its load and its notice at least once a second.
        found |= await dump(store.client, await store.names())
        waiting.cancel()
        return found


async def dump(client, names):
    return {
        "keys": {name: await _dump_key(client, name) for name in names},
        "time": await _microseconds(client),
    }


async def _dump_key(client, name):
    kind = (await client.type(name)).decode()
    match kind:
        case "string":
            value = (await client.get(name)).decode()
        case "hash":
            value = _decoded(await client.hgetall(name))
        case "zset":
            members = await client.zrange(name, 0, -1, withscores=True)
            value = {member.decode(): str(int(score)) for member, score in members}
        case "stream":
            value = [_decoded(fields) for _, fields in await client.xrange(name)]
    return {"type": kind, "ttl_ms": await client.pttl(name), "value": value}


def _decoded(fields):
    return {name.decode(): value.decode() for name, value in fields.items()}


async def _microseconds(client):
    seconds, microseconds = await client.time()
    return seconds * 10**6 + microseconds


async def restore(client, recording, names):
    """Writes these keys with the TTLs that they had left. Every time in them moves on by their age."""
    age = await _microseconds(client) - recording["time"]

    def shifted(text):
        return _TIME.sub(lambda time: str(int(time[0]) + (age if time[1] else age // 1000)), text)

    def all_shifted(fields):
        return {name: shifted(text) for name, text in fields.items()}

    async with client.pipeline() as commands:
        for name in names:
            key = recording["keys"][name]
            match key["type"]:
                case "string":
                    commands.set(name, shifted(key["value"]))
                case "hash":
                    commands.hset(name, mapping=all_shifted(key["value"]))
                case "zset":
                    commands.zadd(name, all_shifted(key["value"]))
                case "stream":
                    for message in key["value"]:
                        commands.xadd(name, all_shifted(message))
            commands.pexpire(name, key["ttl_ms"])
        await commands.execute()
