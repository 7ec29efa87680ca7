"""A store in cluster mode is refused once, by name, and the replica goes on serving alone."""

import pytest

from tests.support.programs import free_port
from tests.support.waiting import eventually


async def cluster_node(valkey, *lines, has_slots):
    node = await valkey("cluster-enabled yes", f"cluster-port {free_port()}", *lines)
    if has_slots:
        await node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)

        async def is_serving():
            return b"cluster_state:ok" in await node.client.execute_command("CLUSTER", "INFO")

        await eventually(is_serving)
    return node


async def until_checked_again(replica):
    errors = await replica.metric("llmproxy_state_errors_total")

    async def checked():
        return await replica.metric("llmproxy_state_errors_total") >= errors + 2

    await eventually(checked)


@pytest.mark.parametrize(("has_slots", "database"), [(True, 0), (False, 0), (False, 3)])
async def test_a_cluster_is_refused_with_one_message(valkey, proxy, backend, has_slots, database):
    node = await cluster_node(valkey, "user gateway on >pw ~* +@all -@dangerous", has_slots=has_slots)
    url = f"redis://gateway:pw@127.0.0.1:{node.port}/{database}"
    replica = await proxy(await backend(), state={"url": url})
    assert await replica.served_by(session="s") == "a"
    await until_checked_again(replica)
    (line,) = [line for line in replica.log.splitlines() if "store" in line]
    assert "cluster mode" in line and "cluster-enabled no" in line
    assert await replica.metric("llmproxy_state_up") == 0


async def test_a_cluster_that_starts_after_the_gateway_is_named_too(valkey, proxy, backend):
    node = await cluster_node(valkey, has_slots=False)
    node.kill()
    replica = await proxy(await backend(), state={"url": node.url})
    await node.start()
    await eventually(lambda: "cluster mode" in replica.log)
    await until_checked_again(replica)
    assert replica.log.count("cluster mode") == 1
