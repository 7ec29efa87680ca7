"""When a reservation has to wait for other replicas, and what they give back."""

import asyncio

from tests.support.proxy import pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, using


async def test_limits_are_shared_only_while_another_replica_can_be_heard(fleet, proxy):
    config = {"auth": auth(max_concurrent=1)}
    alone, first = await proxy(*fleet.backends, **config), await fleet.replica(**config)
    limits = first.proxy.accounts.limits
    assert not alone.proxy.accounts.limits.is_shared and not limits.is_shared
    await fleet.replica(**config)
    await eventually(lambda: limits.is_shared)
    fleet.store.kill()
    await eventually(lambda: not limits.is_shared)


async def test_a_replica_that_drops_a_keys_limit_gives_back_what_it_held(fleet):
    first, second = [await fleet.replica(auth=auth(max_concurrent=1)) for _ in range(2)]
    tenant = second.proxy.accounts.limits.tenants["team"]
    stream = asyncio.create_task(first.chat("hold", stream=True, headers=TEAM))
    await eventually(lambda: tenant.running == 1)
    await first.reload(pools={"default": pool_of(*fleet.backends)}, auth=auth())
    await eventually(lambda: tenant.running == 0)
    stream.cancel()


async def test_a_replica_that_was_cut_off_learns_what_is_owed_before_it_reports(fleet):
    client = fleet.store.client
    await client.execute_command("ACL", "SETUSER", "cut", "on", ">pw", "~*", "+@all")
    config = {"auth": auth(tokens_per_day=1000)}
    cut = await fleet.replica(state={"url": fleet.store.url.replace("//", "//cut:pw@")}, **config)
    await client.execute_command("ACL", "SETUSER", "cut", "off")
    await client.execute_command("CLIENT", "KILL", "USER", "cut")
    await cut.until_metric("llmproxy_state_up", 0)

    for server in fleet.backends:
        server.script = using(90, 10)
    await cut.chat(headers=TEAM, max_tokens=10)
    other = await fleet.replica(**config)
    for _ in range(5):
        await other.chat(headers=TEAM, max_tokens=10)
    await other.proxy.close()
    await client.delete("llmproxy:v1:limits")  # Only the saved budgets are left to say what it spent.
    await client.execute_command("ACL", "SETUSER", "cut", "on")
    await cut.until_metric("llmproxy_state_up", 1)
    bucket = cut.proxy.accounts.limits.tenants["team"].buckets["tokens_per_day"]
    await eventually(lambda: bucket.owed > 495)
