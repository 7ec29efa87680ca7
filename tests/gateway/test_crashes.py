"""Dead engines, halted engines, and requests that kill engines."""

import asyncio

import pytest

from tests.gateway.wire import IN_ORDER, NO_POLLS, Held, arrived, error_of, hanging, replying
from tests.support.proxy import QUICK_POLLS, pool_of
from tests.support.waiting import eventually

UNPOLLED = {"scheduler": IN_ORDER, "monitor": NO_POLLS}
GENERIC = {"error": {"message": "The server had an error while processing your request.", "code": 500}}
NAMED = {"error": {"message": "EngineCore encountered an issue.", "code": 500}}
ENGINE_CHECK = "/health_generate?timeout_s=3"
VLLM_MODELS = [{"id": "m", "owned_by": "vllm"}]


def dying(server, last_words):
    async def script(received):
        server.health = 503
        await last_words(received)

    return script


async def breaking(received):
    await received.start_stream()
    received.close()


@pytest.mark.parametrize("dead", [2, 7])
async def test_requests_get_past_any_number_of_dead_servers(backend, proxy, dead):
    fleet = [await backend(str(number), script=replying(500, GENERIC)) for number in range(dead)]
    gateway = await proxy(*fleet, await backend("sound"), pool=UNPOLLED)
    for server in fleet:
        server.health = 503
    assert await asyncio.gather(*(gateway.served_by() for _ in range(30))) == ["sound"] * 30
    assert [gateway.endpoint(server.name).state for server in fleet] == ["ejected"] * dead


@pytest.mark.parametrize("last_words", [replying(500, GENERIC), replying(500, NAMED), breaking])
async def test_a_poisonous_request_kills_two_of_our_servers_at_most(backend, proxy, last_words):
    fleet = [await backend(name) for name in "abcde"]
    for server in fleet:
        server.script = dying(server, last_words)
    pools = {"main": pool_of(*fleet[:3], **UNPOLLED), "spare": pool_of(*fleet[3:])}
    pools["provider"] = pool_of(await backend("theirs"), external=True)
    fallbacks = [{"name": "m", "pool": pool} for pool in ("spare", "provider")]
    gateway = await proxy(pools=pools, models={"m": {"pool": "main", "fallbacks": fallbacks}})
    assert await gateway.served_by(stream=True) == "theirs"
    assert [len(server.requests) for server in fleet] == [1, 1, 0, 0, 0]


async def test_the_client_is_told_why_its_request_goes_no_further(backend, proxy):
    fleet = [await backend(name) for name in "abc"]
    for server in fleet:
        server.script = dying(server, breaking)
    gateway = await proxy(*fleet, pool=UNPOLLED)
    assert await error_of(await gateway.chat(stream=True)) == (502, "crashes_engines")


async def test_an_unstreamed_request_leaves_a_server_that_answers_nothing(backend, proxy):
    a, b = await backend("a", script=hanging), await backend("b")
    pool = {"scheduler": IN_ORDER, "ejection": {"stall": "300ms"}, "monitor": QUICK_POLLS | {"timeout": "1s"}}
    gateway = await proxy(a, b, pool=pool)
    waiting = asyncio.create_task(gateway.served_by())
    await arrived(1, a)
    a.health = a.metrics = hanging
    assert await waiting == "b"


async def test_a_429_moves_to_an_endpoint_that_has_room(backend, proxy):
    fleet = await backend("a", script=replying(429)), await backend("b")
    assert await (await proxy(*fleet, pool=UNPOLLED)).served_by() == "b"


def checks_of(server):
    return sum(poll.target == ENGINE_CHECK for poll in server.polls)


async def test_an_engine_that_gives_no_reason_for_doubt_is_never_checked(backend, proxy):
    a = await backend("a", models=VLLM_MODELS)
    a.pages[ENGINE_CHECK] = 200
    gateway = await proxy(a)
    while len(a.polls) < 30:
        await gateway.served_by()
    assert checks_of(a) == 0


async def test_many_doubts_make_one_check_at_a_time(backend, proxy):
    a = await backend("a", models=VLLM_MODELS, script=replying(503))
    a.pages[ENGINE_CHECK] = hanging
    gateway = await proxy(a)
    while len(a.polls) < 30:
        await gateway.chat()
    assert checks_of(a) == 1


@pytest.mark.parametrize(
    "check",
    [404, replying(503, {"reason": "probe_failed", "error": "Worker does not implement probe_forward"})],
)
async def test_an_engine_that_cannot_be_checked_is_not_ejected_for_it(backend, proxy, check):
    a = await backend("a", models=VLLM_MODELS, script=replying(503))
    a.pages[ENGINE_CHECK] = check
    gateway = await proxy(a)
    while len(a.polls) < 30:
        await gateway.chat()
    assert gateway.endpoint("a").ejections == 0
    assert checks_of(a) == 1 if check == 404 else checks_of(a) > 1


async def test_a_request_with_nowhere_to_go_waits_out_a_pause(backend, proxy):
    a = await backend("a", models=VLLM_MODELS, script=(held := Held()))
    a.pages[ENGINE_CHECK] = replying(503, {"reason": "sleeping"})
    gateway = await proxy(a, pool={"ejection": {"stall": "100ms"}})
    waiting = asyncio.create_task(gateway.served_by())
    await eventually(lambda: checks_of(a) > 25)
    held.release()
    assert (await waiting, len(a.requests)) == ("a", 1)


async def test_a_request_leaves_only_one_slow_engine(backend, proxy):
    """Each may be compiling kernels for its first request, and would then be left in turn."""
    held = Held()
    fleet = [await backend(name, models=VLLM_MODELS, script=held) for name in "abc"]
    for server in fleet:

        async def check(received, server=server):
            await received.reply({"reason": "probe_timeout"}, 503 if server.requests else 200)

        server.pages[ENGINE_CHECK] = check
    gateway = await proxy(*fleet, pool={"scheduler": IN_ORDER, "ejection": {"stall": "100ms"}})
    waiting = asyncio.create_task(gateway.served_by())
    await eventually(lambda: checks_of(fleet[1]) > 30, timeout=30)
    held.release()
    assert (await waiting, fleet[2].requests) == ("b", [])
