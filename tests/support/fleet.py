"""Pools, requests and schedulers with no sockets behind them."""

import time
from pathlib import Path

from llmproxy.config.schema import Criticality, PoolConfig
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.topology import TopologyExtractor
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.model_list import ListedModel
from llmproxy.registry import Builder, build_stages
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision, Scheduler


def gauges(queue=0, kv=0.0, active="", queued="", room=0, **fields):
    """Each letter of `active` and `queued` is an adapter."""
    adapters = {"running_adapters": frozenset(active), "waiting_adapters": frozenset(queued)}
    return EngineMetrics(waiting=queue, kv_use=kv, max_adapters=room, **adapters, **fields)


def spec(name, **labels):
    """Labels are given by level, and get their Kubernetes names."""
    return EndpointSpec(
        name, 8000, name, labels={getattr(TopologyExtractor, k): v for k, v in labels.items()}
    )


def make_pool(*metrics, name="default", models=("x",), places=None, clock=time.monotonic, **config):
    """Ready endpoints A, B, C and so on, one for each scrape. None is one with no metrics."""
    pool = Pool(name, PoolConfig(discovery=["static"], **config), clock)
    names = [chr(ord("A") + index) for index in range(len(metrics))]
    pool.set_members([spec(each, **(places or {}).get(each, {})) for each in names], TopologyExtractor())
    for endpoint, scrape in zip(pool.endpoints, metrics, strict=True):
        endpoint.models = None if models is None else {m: ListedModel(None, None, {"id": m}) for m in models}
        endpoint.health.probe_passed(0)
        pool.refresh(endpoint)
        if scrape:
            pool.record_scrape(endpoint, scrape, 0)
    pool.models_changed()
    return pool


def make_request(pool, model="x", criticality="standard", **fields):
    is_background = criticality == "background"
    return Request(pool, model, criticality=Criticality(criticality), is_background=is_background, **fields)


def plugin(kind, type, **parameters):
    return Builder(Path())(kind, {"type": type, **parameters})


def make_scheduler(config):
    """From a preset's name or a `scheduler:` mapping. A plugin's fault fails the test."""

    def fail(_, error):
        raise error

    return Scheduler(*build_stages(Builder(Path()), config), fail)


def names(endpoints):
    return "".join(endpoint.name for endpoint in endpoints)


def survivors(config, pool, **request):
    return names(make_scheduler(config).narrow(make_request(pool, **request), Decision(pool.endpoints)))


def winners(scheduler, pool, **request):
    """All that win in 200 dry runs."""
    picks = {scheduler.pick(make_request(pool, **request), Decision(pool.endpoints)) for _ in range(200)}
    return "".join(sorted(names(picks)))


def scores(scorer, pool, **request):
    scorer = plugin("scorer", scorer) if isinstance(scorer, str) else scorer
    return scorer.score(make_request(pool, **request), pool.endpoints)
