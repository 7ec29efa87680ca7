"""Records what a gateway stores for its operator: usage, budgets, drains and registrations."""

import json
import re
import time

from tests.released import state
from tests.released.rig import CHAT, CLIENT_KEY, Rig, chat_body, pool_of
from tests.support.waiting import eventually

_KEPT = ("usage", "budgets", "tables")
_USAGE_PERIOD = re.compile(r"usage:(\d+):\d+")


async def backends(rig):
    return {name: await rig.backend(name) for name in ("serving", "drained", "registered")}


async def start(rig, store, servers):
    pool = pool_of(servers["serving"], servers["drained"])
    pool["discovery"].append({"type": "api"})
    return await rig.gateway(
        pools={"default": pool},
        auth={"keys": [{"name": "team", "key": CLIENT_KEY, "tokens_per_day": 1000}]},
        state={"url": store.url, "timeout": "5s"},
    )


async def observe(gateway):
    """Gives what the admin API shows of the stored state."""
    endpoints = (await gateway.ask_admin("/api/endpoints"))["endpoints"]
    [key] = (await gateway.ask_admin("/api/keys"))["keys"]
    return {
        "drained": {each["name"]: each["drained"] for each in endpoints},
        "usage": (await gateway.ask_admin("/api/usage"))["usage"],
        "tokens_left": key["budgets"]["tokens_per_day"]["remaining"],
    }


async def record(folder):
    async with Rig(folder) as rig:
        store = await rig.valkey()
        servers = await backends(rig)
        gateway = await start(rig, store, servers)
        for _ in range(3):
            assert (await gateway.post(CHAT, chat_body("Spend. " * 50, max_tokens=1))).ok
        registration = {"url": servers["registered"].url, "name": "registered"}
        assert (await gateway.admin.post("/api/endpoints", json=registration)).ok
        for path in ("drain?endpoint=drained", "drain?endpoint=serving", "restore?endpoint=serving"):
            assert (await gateway.admin.post(f"/api/{path}")).ok
        shown = await observe(gateway)

        async def is_saved():
            rows = [await store.client.hvals(name) for name in await store.names("*:usage:*")]
            return sum(json.loads(row)[0] for period in rows for row in period) == 9  # in three resolutions

        await eventually(is_saved)
        names = [name for name in await store.names() if name.split(":")[2] in _KEPT]
        urls = {name: server.url for name, server in servers.items()}
        return {"shown": shown, "urls": urls, **await state.dump(store.client, names)}


def brought_up_to_date(recording, servers):
    """Puts these servers in the place of the recorded ones, and the usage in the present periods."""
    urls = {url: servers[name].url for name, url in recording["urls"].items()}
    text = re.sub(r"http://[\d.]+:\d+", lambda url: urls[url[0]], json.dumps(recording))
    now = int(time.time())
    return json.loads(_USAGE_PERIOD.sub(lambda key: f"usage:{key[1]}:{now - now % int(key[1])}", text))
