"""Finds the endpoints that differ from the rest of their pool in models, weights or context length."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from time import monotonic

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import report
from llmproxy.protocol.errors import quoted
from llmproxy.protocol.model_list import ListedModel

_INTERVAL = 0.25
# A lost adapter that no other server has may no longer be wanted, so it is named for only this long.
_LOST_FOR = 600.0
_NAMES_SHOWN = 3
_LOAD_AGAIN = "Load what it should serve, or start it with --lora-modules."

# For each model's name, how each endpoint lists it.
_Listings = Mapping[str, Mapping[Endpoint, ListedModel]]


async def compare_forever(pool: Pool) -> None:
    """A whole fleet lists its models at once at the start, so changes are taken in batches."""
    compared = None
    while True:
        await asyncio.sleep(_INTERVAL)
        for endpoint in pool.endpoints:
            lost = endpoint.lost_adapters
            if lost.names and monotonic() - lost.stopped_at > _LOST_FOR:
                lost.forget([name for name in lost.names if name not in pool.models])
        # A list is replaced and never edited, so an unchanged one compares equal at once.
        lists = [(endpoint, endpoint.models, endpoint.lost_adapters.names) for endpoint in pool.endpoints]
        if lists != compared:
            compare(pool, has_watched=True)
        compared = lists


def compare(pool: Pool, *, has_watched: bool = False) -> None:
    """Without `has_watched` nothing is known of restarts, so a lost adapter can only be guessed at."""
    bases = defaultdict[str, dict[Endpoint, ListedModel]](dict)
    adapters = defaultdict[str, dict[Endpoint, ListedModel]](dict)
    for endpoint in pool.endpoints:
        for name, model in (endpoint.models or {}).items():
            (bases if model.parent is None else adapters)[name][endpoint] = model
    found = {
        "other model": _other_models(bases),
        "other weights": _other_weights(bases, "model", "Start them all from the same weights"),
        "other adapter": _other_weights(adapters, "adapter", "Load it from the same path on all"),
        "lost adapter": _lost_adapters(pool) if has_watched else _missing_adapters(bases, adapters),
        "other context": _other_contexts(bases),
    }
    for topic, sentences in found.items():
        for endpoint in pool.endpoints:
            report(pool, endpoint, topic, sentences.get(endpoint))


def _lost_adapters(pool: Pool) -> dict[Endpoint, str]:
    return {
        endpoint: f"It restarted and has lost {_adapters(lost)}. {_LOAD_AGAIN}"
        for endpoint in pool.endpoints
        if (lost := endpoint.lost_adapters.names.difference(endpoint.models or ()))
    }


def _missing_adapters(bases: _Listings, adapters: _Listings) -> dict[Endpoint, str]:
    """An adapter that only a few servers have is placed so on purpose."""
    missing = defaultdict[Endpoint, list[str]](list)
    for name, listed in adapters.items():
        servers = bases.get(next(iter(listed.values())).parent or "", {})
        if 2 * len(listed) >= len(servers):
            for endpoint in servers.keys() - listed.keys():
                missing[endpoint].append(name)
    return {
        endpoint: f"It lacks {_adapters(names)}, which others have. A restart does that. {_LOAD_AGAIN}"
        for endpoint, names in missing.items()
    }


def _adapters(names: Collection[str]) -> str:
    shown = ", ".join(map(quoted, sorted(names)[:_NAMES_SHOWN]))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"the adapter{'s' if len(names) > 1 else ''} {shown}{more}"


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


def _other_weights(listings: _Listings, kind: str, cure: str) -> dict[Endpoint, str]:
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
                    f"It serves the {kind} {quoted(name)} from {quoted(root)}, "
                    f"and others from {quoted(other)}, so replies may differ. "
                    f"{cure}, or give each its own name."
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
