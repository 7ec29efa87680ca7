"""LoRA adapters that are loaded, unloaded and replaced while the proxy runs."""

import shutil

import pytest

from llmproxy.fleet.problems import problems_of
from tests.gateway.wire import IN_ORDER, NO_POLLS, error_of
from tests.support.waiting import eventually

ASK = {"text": "[[n=3]]", "model": "policy"}


async def load(server, path):
    reply = await server.post("/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": path})
    assert reply.status == 200, await reply.text()


async def unload(server):
    await server.post("/v1/unload_lora_adapter", {"lora_name": "policy"})


@pytest.fixture
async def pair(vllm_pair):
    yield vllm_pair
    for server in vllm_pair:
        await unload(server)


@pytest.fixture
def second_path(adapter_path, tmp_path):
    return str(shutil.copytree(adapter_path, tmp_path / "second"))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_adapter_is_served_wherever_it_is_now(pair, proxy, adapter_path, stream):
    a, b = pair
    gateway = await proxy(a, b, pool={"monitor": NO_POLLS})
    ask = ASK | {"session": "s", "stream": stream}
    await load(a, adapter_path)
    assert await gateway.served_by(**ask) == "a"
    await load(b, adapter_path)
    await unload(a)
    assert await gateway.served_by(**ask) == "b"
    await unload(b)
    assert await error_of(await gateway.chat(**ask)) == (404, "model_not_found")


async def test_a_session_keeps_its_version_and_a_problem_names_both(pair, proxy, adapter_path, second_path):
    a, b = pair
    for server in pair:
        await load(server, adapter_path)
    gateway = await proxy(a, b, pool={"scheduler": IN_ORDER})
    assert await gateway.served_by(**ASK, session="old") == "a"
    await unload(a)
    await load(a, second_path)
    (problem,) = await eventually(lambda: problems_of(gateway.endpoint("a")))
    assert "adapter 'policy'" in problem and "second" in problem
    assert [await gateway.served_by(**ASK, session=name) for name in ("old", "new")] == ["b", "a"]


async def test_a_new_path_is_a_cold_cache_for_us_as_for_the_engine(pair, proxy, adapter_path, second_path):
    a, _ = pair
    gateway = await proxy(a)

    async def cached():
        """Gives whether we predicted a hit, and whether the engine had one."""
        predicted = await gateway.metric("llmproxy_predicted_cached_tokens_total")
        reply = await (await gateway.chat("[[n=3]]" + " cold" * 1000, model="policy")).json()
        is_predicted = await gateway.metric("llmproxy_predicted_cached_tokens_total") > predicted
        return is_predicted, reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    await load(a, adapter_path)
    assert [await cached(), await cached()] == [(False, False), (True, True)]
    await unload(a)
    await load(a, second_path)
    await eventually(
        lambda: (listed := gateway.endpoint("a").models.get("policy")) and listed.root == second_path
    )
    assert [await cached(), await cached()] == [(False, False), (True, True)]
