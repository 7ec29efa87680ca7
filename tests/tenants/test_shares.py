"""Keys' weights, from the config to the order in which an endpoint gets their requests."""

import asyncio
from collections import Counter

import pytest

from tests.tenants.teams import key, sent_by, using

OPEN = 8


@pytest.mark.parametrize("light_output", [100, 900], ids=["equal replies", "longer replies than expected"])
async def test_keys_get_tokens_in_the_ratio_of_their_weights(proxy, backend, light_output):
    outputs = {"heavy": 100, "light": light_output}
    served = []
    is_done = asyncio.Event()

    async def script(received):
        # Each reply waits for all others to be in line again, so that the fleet is always short.
        while gateway.proxy.queue.waiting.total() < 2 * OPEN - 1:
            await asyncio.sleep(0)
        served.append(name := received.json["messages"][0]["content"])
        if len(served) == 600:
            is_done.set()
        await using(10, outputs[name])(received)

    async def keep_one_open(name):
        while True:
            await gateway.chat(name, headers=sent_by(name))

    keys = [key("heavy", weight=3), key("light")]
    gateway = await proxy(await backend(script=script), pool={"max_in_flight": 1}, auth={"keys": keys})
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(keep_one_open(name)) for name in [*outputs] * OPEN]
        await is_done.wait()
        for client in clients:
            client.cancel()
    tokens = {name: count * (10 + outputs[name]) for name, count in Counter(served[150:600]).items()}
    assert tokens["heavy"] / tokens["light"] == pytest.approx(3, rel=0.1)
