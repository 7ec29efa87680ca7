"""Someone else's service gets requests and nothing else."""

from tests.gateway.wire import resetting
from tests.support.backend import answer
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

MODELS = {"theirs": {"pool": "default"}}


async def test_it_is_ready_unpolled_and_lists_no_models(backend, proxy):
    a = await backend(health=503)
    gateway = await proxy(a, pool={"external": True}, models=MODELS)
    assert await gateway.served_by(model="theirs") == "a"
    listed = await (await gateway.http.get("/v1/models")).json()
    assert ([entry["id"] for entry in listed["data"]], a.polls) == (["theirs"], [])


async def test_it_comes_back_on_trial_after_its_back_off(backend, proxy):
    a = await backend(script=resetting)
    pool = {"external": True, "ejection": {"backoff": "50ms", "failures": 1}}
    gateway = await proxy(a, pool=pool, models=MODELS, retries={"attempts": 1})
    assert (await gateway.chat(model="theirs")).status == 502
    assert await gateway.metric("llmproxy_ejections_total") == 1
    health = gateway.endpoint("a").health
    await eventually(lambda: health.on_trial and gateway.endpoint("a").state == "ready")
    a.script = answer
    assert await gateway.served_by(model="theirs") == "a"
    assert (health.on_trial, a.polls) == (False, [])


async def test_a_reload_starts_and_stops_the_polls(backend, proxy):
    a = await backend(health=503)
    gateway = await proxy(a, models=MODELS)
    assert (await gateway.chat(model="theirs")).status == 503
    await gateway.reload(pools={"default": pool_of(a, external=True)}, models=MODELS)
    assert await gateway.served_by(model="theirs") == "a"
    assert gateway.endpoint("a").metrics is None
    await gateway.reload(pools={"default": pool_of(a)}, models=MODELS)
    await eventually(lambda: gateway.endpoint("a").state == "ejected")
