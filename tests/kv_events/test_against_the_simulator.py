import random
from contextlib import AsyncExitStack

import aiohttp
import pytest

from llmproxy.fleet.mirror.contract import tag_of
from llmproxy.fleet.mirror.mirror import Mirror
from llmproxy.protocol.kv_events import Removed, Stored
from llmproxy.protocol.prompt_blocks import hash_blocks
from llmproxy.sim.server import SimServer, SimSettings
from tests.support.proxy import QUICK_POLLS
from tests.support.waiting import eventually


def words(draw, count):
    return " ".join(f"w{draw.randrange(10**4)}" for _ in range(count))


@pytest.fixture
async def fleet(proxy):
    async def start(**settings):
        server = SimServer(SimSettings(model="m", speed=1000, block_size=16, kv_events=True, **settings))
        stack.push_async_callback(server.close)
        url = await server.start()
        static = {"type": "static", "endpoints": [{"url": url, "name": "a"}]}
        gateway = await proxy(pools={"default": {"discovery": [static], "monitor": QUICK_POLLS}})
        await eventually(lambda: all(publisher.has_subscriber for publisher in server.publishers))
        await eventually(lambda: gateway.endpoint("a").cache_source == "events")
        return gateway, server, await stack.enter_async_context(aiohttp.ClientSession(url))

    async with AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_tokens": 16_000},
        {"kv_tokens": 10_000, "ranks": 2},
        {"kv_tokens": 10_000, "offload_tokens": 14_000},
    ],
    ids=["plain", "ranks", "offload"],
)
async def test_predictions_hold_while_another_client_evicts(fleet, batches_read, settings):
    gateway, server, outside = await fleet(**settings)
    records = []
    gateway.proxy.recorder.on_end.append(records.append)
    draw = random.Random(1)
    system = {"role": "system", "content": words(draw, 400)}
    conversations = [[system] for _ in range(5)]
    for _ in range(60):
        if draw.random() < 0.4:
            prompt = {"model": "m", "prompt": words(draw, draw.randint(500, 3000)), "max_tokens": 1}
            assert (await outside.post("/v1/completions", json=prompt)).status == 200
        await eventually(lambda: len(batches_read) == sum(each.batches for each in server.publishers))
        messages = draw.choice(conversations)
        if len(messages) > 8:
            del messages[1:]
        messages.append({"role": "user", "content": words(draw, draw.randint(20, 500))})
        body = {"model": "m", "messages": messages, "max_tokens": draw.choice([4, 200])}
        reply = await (await gateway.http.post("/v1/chat/completions", json=body)).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

    await eventually(lambda: len(records) == 60)
    errors = [abs(each.predicted_cached - each.usage.cached) / each.usage.prompt for each in records]
    assert sum(error <= 0.1 for error in errors) >= 57, sorted(errors)[-8:]
    # The run must have had both warm prompts and evicted ones.
    later_turns = [each.usage.cached / each.usage.prompt for each in records if each.usage.prompt > 2000]
    assert min(later_turns) < 0.5 < 0.8 < max(later_turns)


def test_another_replicas_word_of_a_prompt_may_come_after_the_engines():
    blocks = hash_blocks([b"x" * 640])[::-1]
    keys = list(range(1, 11))
    mirror = Mirror()
    mirror.apply(Stored(keys, None, 16, "", tag_of(blocks)), now=0.0)
    mirror.expect(blocks, 160, now=0.05)
    assert mirror.find(blocks, 0).tokens == 160
    mirror.apply(Removed(keys, ""), now=1.0)
    assert mirror.find(blocks, 640).tokens == 0


def test_a_mirror_keeps_nothing_of_prompts_that_are_long_gone():
    mirror = Mirror()
    for number in range(3000):
        blocks = hash_blocks([b"%640d" % number, b"reply"])[::-1]
        keys = list(range(number * 10 + 1, number * 10 + 11))
        mirror.expect(blocks, 160, now=number)
        mirror.apply(Stored(keys, None, 16, "", tag_of(blocks)), now=number)
        mirror.apply(Removed(keys, ""), now=number)
        mirror.sweep(lambda _: False, now=number)
    assert (len(mirror._anchors), len(mirror._marks), len(mirror._running)) == (0, 2048, 21)


@pytest.mark.parametrize("stored_before", [128, 1100])
@pytest.mark.parametrize("is_aborted", [True, False])
def test_a_prompt_that_is_sent_again_between_two_chunks_is_known_to_its_end(stored_before, is_aborted):
    blocks = hash_blocks([b"x" * 80_000])[::-1]
    keys = list(range(1, 1251))
    mirror = Mirror()
    mirror.expect(blocks, 20_000, now=0)
    mirror.apply(Stored(keys[:stored_before], None, 16, "", tag_of(blocks)), now=0)
    if is_aborted:
        mirror.sweep(lambda _: True, now=60)
    mirror.expect(blocks, 20_000, now=60)
    for start in range(stored_before, len(keys), 128):
        mirror.apply(Stored(keys[start : start + 128], keys[start - 1], 16, "", tag_of(blocks)), now=60)
    assert mirror.find(blocks, 80_000) == pytest.approx((80_000, 80_000, 20_000), rel=0.01)
    mirror.apply(Removed(keys[625:], ""), now=61)
    assert mirror.find(blocks, 80_000) == pytest.approx((40_000, 40_000, 10_000), rel=0.03)
