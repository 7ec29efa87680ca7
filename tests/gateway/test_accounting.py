"""Whatever happens to requests, everything that was counted for them ends at zero."""

import asyncio
import random

import pytest

from tests.gateway.wire import (
    ABORT,
    connected,
    hanging,
    hanging_after_an_event,
    replying,
    request,
    reset,
    resetting,
)
from tests.support.backend import answer, event
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually


async def cut(received):
    await received.start_stream()
    await received.send(event())
    received.reset()


SCRIPTS = [answer, answer, resetting, hanging, hanging_after_an_event, cut, replying(503), replying(400)]
SCRIPTS += [replying(502), lambda received: received.stream(ABORT)]
CONFIG = {
    "auth": {"keys": [{"name": name, "key": name, "max_concurrent": 12} for name in "xyz"]},
    "models": {c: {"criticality": c, "targets": [{"name": "m"}]} for c in ("critical", "sheddable")},
    "queue": {"max_requests": 8, "timeout": 0.1},
    "timeouts": {"first_token": 0.05, "idle": 0.05, "reply": 0.05},
    "limits": {"max_buffered": 40_000},
}


async def one_client(gateway, fleet, draw):
    # On a starved machine every client may leave before it is served, so their tries are limited.
    for _ in range(20):
        if sum(len(one.requests) for one in fleet) >= 40:
            break
        model = draw.choice(["m", "m", "critical", "sheddable", "missing"])
        body = chat_body("x" * draw.randrange(4000), model, stream=draw.random() < 0.6)
        lines = f"x-api-key: {draw.choice('xyz')}", "X-Request-Id: same", f"Session-ID: {draw.randrange(5)}"
        data = request(body, *lines, "Connection: close")
        async with connected(gateway, data[: -1 if draw.random() < 0.1 else None]) as (reader, writer):
            try:
                await asyncio.wait_for(reader.read(), draw.choice([0, 0.002, 0.02, 0.2, 1]))
            except TimeoutError:
                if not writer.is_closing():
                    draw.choice([reset, asyncio.StreamWriter.close])(writer)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.one_relay
async def test_any_mix_of_faults_ends_with_every_count_at_zero(backend, proxy, caplog, seed):
    draw = random.Random(seed)

    async def any_script(received):
        await draw.choice(SCRIPTS)(received)

    fleet = [await backend(name, script=any_script) for name in "abc"]
    pool = {"max_in_flight": 3, "ejection": {"backoff": 0.02, "max_backoff": 0.05}}
    gateway = await proxy(*fleet, pool=pool, **CONFIG)
    running, endpoints = gateway.proxy, set()
    clients = asyncio.gather(*(one_client(gateway, fleet, random.Random(draw.random())) for _ in range(30)))
    while not clients.done():
        endpoints.update(running.pools[0].endpoints)
        members = draw.sample(fleet, draw.randint(1, 3))
        await gateway.reload(pools={"default": pool_of(*members, **pool)}, **CONFIG)
        await asyncio.sleep(0.02)
    await clients
    await eventually(lambda: not (gateway.relay._clients or running.pools[0].in_flight))
    assert {(e.in_flight + e.sequences, len(e.leases), e.prefill.tokens) for e in endpoints} == {(0, 0, 0)}
    assert (running.pools[0].leaving, await gateway.metric("llmproxy_demand_requests")) == ([], 0)
    queue, shared = running.queue, gateway.relay.resources
    assert (queue.waiting, queue._bytes, queue._lanes, queue._lines) == ({}, 0, {}, {})
    assert shared.intake.held == 0
    assert {tenant.running for tenant in running.accounts.limits.tenants.values()} == {0}
    assert not shared.watchdog.watched
    assert "ERROR" not in caplog.text
