"""A server that is in several pools is polled once, and every pool learns from it."""

from collections import Counter

from tests.gateway.wire import NO_POLLS
from tests.support.backend import vllm_metrics
from tests.support.proxy import pool_of
from tests.support.waiting import eventually


async def test_pools_learn_from_each_others_polls(backend, proxy):
    a = await backend()
    gateway = await proxy(pools={"quick": pool_of(a), "slow": pool_of(a, monitor=NO_POLLS)})
    endpoint = gateway.endpoint("a", "slow")
    a.models = ["m", "new"]
    a.metrics = vllm_metrics(waiting=7)
    await eventually(lambda: endpoint.metrics.waiting == 7 and "new" in endpoint.models)
    a.health = 500
    await eventually(lambda: endpoint.state == "ejected")


async def test_each_page_reaches_every_pool(backend, proxy):
    a = await backend()
    gateway = await proxy(pools={f"p{number}": pool_of(a) for number in range(8)})
    scrapes = []
    gateway.proxy.runners["p0"].monitor.on_scrape = [scrapes.append]
    a.polls.clear()
    await eventually(lambda: len(scrapes) >= 20)
    polls = Counter(poll.target for poll in a.polls)
    # Alone, each pool would ask as often as the first has heard. The first polls are each pool's own.
    assert max(polls.values()) <= len(scrapes) + 8


async def test_the_polls_go_on_when_a_pool_leaves(backend, proxy):
    a = await backend()
    gateway = await proxy(pools={"one": pool_of(a), "two": pool_of(a)})
    await gateway.reload(pools={"two": pool_of(a)})
    a.health = 500
    await eventually(lambda: gateway.endpoint("a", "two").state == "ejected")


async def test_pools_with_different_keys_poll_apart(backend, proxy):
    a = await backend(api_key="right")
    gateway = await proxy(pools={"one": pool_of(a, api_key="right"), "two": pool_of(a, api_key="wrong")})
    await eventually(lambda: len(a.polls) > 20)
    assert gateway.endpoint("a", "one").metrics and not gateway.endpoint("a", "two").metrics
