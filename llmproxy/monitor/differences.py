"""Finds the endpoints that differ from the rest of their pool in model or in context length.

Adapters are left out, because servers load and unload them all the time.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import report
from llmproxy.protocol.errors import quoted
from llmproxy.protocol.model_list import ListedModel

_INTERVAL = 0.25

# For each base model's name, how each endpoint lists it.
_Listings = Mapping[str, Mapping[Endpoint, ListedModel]]


async def compare_forever(pool: Pool) -> None:
    """A whole fleet lists its models at once at the start, so changes are taken in batches."""
    compared = None
    while True:
        await asyncio.sleep(_INTERVAL)
        # A list is replaced and never edited, so an unchanged one compares equal at once.
        lists = [(endpoint, endpoint.models) for endpoint in pool.endpoints]
        if lists != compared:
            compare(pool)
        compared = lists


def compare(pool: Pool) -> None:
    listings = defaultdict[str, dict[Endpoint, ListedModel]](dict)
    for endpoint in pool.endpoints:
        for name, model in (endpoint.models or {}).items():
            if model.parent is None:
                listings[name][endpoint] = model
    found = {
        "other model": _other_models(listings),
        "other weights": _other_weights(listings),
        "other context": _other_contexts(listings),
    }
    for topic, sentences in found.items():
        for endpoint in pool.endpoints:
            report(pool, endpoint, topic, sentences.get(endpoint))


def _other_models(listings: _Listings) -> dict[Endpoint, str]:
    """A model on several servers is there on purpose. A server that shares none may have a wrong flag."""
    first_names: dict[Endpoint, str] = {}
    sharing: set[Endpoint] = set()
    for name, listed in listings.items():
        for endpoint in listed:
            first_names.setdefault(endpoint, name)
        if len(listed) > 1:
            sharing.update(listed)
    if len(first_names) < 2:
        return {}
    commonest = sorted(listings, key=lambda name: -len(listings[name]))
    sentences = {}
    for endpoint, name in first_names.items():
        if endpoint not in sharing:
            usual = next(other for other in commonest if endpoint not in listings[other])
            sentences[endpoint] = (
                f"It alone serves the model {quoted(name)}, and gets none of the pool's requests for "
                f"{quoted(usual)}. Correct its --served-model-name, "
                "or give it a pool of its own if that is meant."
            )
    return sentences


def _other_weights(listings: _Listings) -> dict[Endpoint, str]:
    sentences = {}
    for name, listed in listings.items():
        roots = {endpoint: model.root for endpoint, model in listed.items() if model.root}
        counts = Counter(roots.values())
        if len(counts) < 2:
            continue
        (first, _), (second, _) = counts.most_common(2)
        for endpoint, root in roots.items():
            other = second if root == first else first
            # In a tie nothing says which is right, so both sides are told.
            if counts[root] <= counts[other]:
                sentences[endpoint] = (
                    f"It serves the model {quoted(name)} from {quoted(root)}, "
                    f"and others from {quoted(other)}, so replies may differ. "
                    "Start them all from the same weights, or give each its own name."
                )
    return sentences


def _other_contexts(listings: _Listings) -> dict[Endpoint, str]:
    sentences = {}
    for name, listed in listings.items():
        lengths = {endpoint: model.max_tokens for endpoint, model in listed.items() if model.max_tokens}
        counts = Counter(lengths.values())
        usual = max(counts, key=lambda length: (counts[length], length), default=0)
        for endpoint, length in lengths.items():
            if length != usual:
                sentences[endpoint] = (
                    f"Its context length for {quoted(name)} is {length} tokens, "
                    f"and that of others is {usual}, so long prompts fit on only a part of the pool. "
                    "Start them all with the same --max-model-len (llama.cpp: --ctx-size and --parallel)."
                )
    return sentences
