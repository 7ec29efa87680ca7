"""A batch job on real servers."""

import random

from tests.batches.jobs import User, line
from tests.support.proxy import chat_body


async def cache_counters(servers):
    names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
    return [sum([await server.metric(name) for server in servers]) for name in names]


async def test_a_shuffled_job_finds_its_documents_cached(vllm_pair, proxy):
    rng = random.Random()
    documents = [" ".join(str(rng.randrange(1000)) for _ in range(100)) for _ in range(6)]
    prompts = [f"{document} Question {number}. [[n=3]]" for document in documents for number in range(8)]
    rng.shuffle(prompts)
    user = User(await proxy(*vllm_pair))
    before = await cache_counters(vllm_pair)
    batch, _ = await user.run(b"".join(line(at, body=chat_body(text)) for at, text in enumerate(prompts)))
    hits, queries = (now - then for now, then in zip(await cache_counters(vllm_pair), before, strict=True))
    assert (batch.status, batch.request_counts.completed) == ("completed", 48)
    assert hits / queries > 0.6
