"""What an operator does, in the tests of the data folder and of keys."""

import sqlite3
from contextlib import closing

ADMIN_KEY = "admin-secret"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


async def make_key(gateway, name="new", **entry):
    """Gives the headers that send the new key."""
    reply = await gateway.admin.post("/api/keys", json={"name": name, **entry})
    assert reply.status == 200, await reply.text()
    return {"Authorization": f"Bearer {(await reply.json())['key']}"}


async def revoke(gateway, name="new"):
    return (await gateway.admin.delete("/api/keys", params={"name": name})).status


async def status_of(gateway, headers=None, **fields):
    return (await gateway.chat(headers=headers, **fields)).status


async def fleet_of(gateway):
    return await (await gateway.admin.get("/api/endpoints")).json()


async def problems_of(gateway):
    return " ".join((await fleet_of(gateway))["problems"])


async def kill(gateway):
    gateway.process.kill()
    await gateway.process.wait()


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "llmproxy.db", isolation_level=None)) as db:
        return db.execute(statement).fetchall()
