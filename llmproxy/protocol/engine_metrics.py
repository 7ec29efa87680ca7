"""Reads load from the metrics page of vLLM, SGLang or llama.cpp.

vLLM's page is 58 KB and is read twice a second per endpoint, so one pattern picks out the few lines
that matter, and only those whose labels carry data go through the Prometheus parser.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

# In each group the first name present counts, since some versions export an old and a new name at once.
_WAITING = (b"num_requests_waiting", b"num_queue_reqs", b"requests_deferred")
_RUNNING = (b"num_requests_running", b"num_running_reqs", b"requests_processing")
_KV_USE = (b"kv_cache_usage_perc", b"gpu_cache_usage_perc", b"token_usage", b"kv_cache_usage_ratio")
_WORK = (b"prompt_tokens_total", b"generation_tokens_total", b"tokens_predicted_total", b"n_decode_total")
_CACHE_HITS = (b"prefix_cache_hits_total", b"gpu_prefix_cache_hits_total")
_CACHE_QUERIES = (b"prefix_cache_queries_total", b"gpu_prefix_cache_queries_total")
_OFFLOAD_HITS = b"external_prefix_cache_hits_total"
_OTHER = (b"cache_config_info", b"max_total_num_tokens", b"lora_requests_info", b"engine_sleep_state")
_NAMES = b"|".join(
    (*_WAITING, *_RUNNING, *_KV_USE, *_WORK, *_CACHE_HITS, *_CACHE_QUERIES, _OFFLOAD_HITS, *_OTHER)
)
_LINE = re.compile(
    rb"\n(?:(vllm|sglang|llamacpp)[:_](%b)|process_start_time_seconds)(\{[^\n]*\})?[ \t]+(\S+)" % _NAMES
)
_START_TIME = b""  # The pattern captures no name for `process_start_time_seconds`.
_MAX_VALUE = 1e18


class _Sample(NamedTuple):
    labels: bytes
    value: float


@dataclass(frozen=True, slots=True)
class EngineMetrics:
    """One scrape. With several engines on a page, counts are sums and `kv_use` is the mean."""

    engine: str = ""
    waiting: int = 0
    running: int = 0
    kv_use: float | None = None  # The share of the KV cache in use, from 0 to 1.
    kv_tokens: int | None = None  # The size of the KV cache.
    max_adapters: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    prefix_caching: bool = True
    cache_hits: float | None = None  # Hits and queries count tokens since the engine started.
    cache_queries: float | None = None
    work: float | None = None  # This counter grows whenever the engine computes.
    started_at: float | None = None
    asleep: bool = False
    offload_hits: float = 0  # These tokens missed on the GPU, and were found in host memory or storage.

    @property
    def all_cache_hits(self) -> float:
        return (self.cache_hits or 0) + self.offload_hits


class _Series:
    """The samples of one page that matter here, by metric name."""

    def __init__(self, page: bytes) -> None:
        self.engine = b""
        self._samples: dict[bytes, list[_Sample]] = {}
        for prefix, name, labels, text in _LINE.findall(b"\n" + page):
            try:
                value = float(text)
            except ValueError:
                continue
            if 0 <= value < _MAX_VALUE:  # NaN fails this test too.
                self._samples.setdefault(name, []).append(_Sample(labels, value))
                self.engine = prefix or self.engine

    def samples(self, name: bytes) -> Sequence[_Sample]:
        return self._samples.get(name, ())

    def values(self, *names: bytes) -> list[float]:
        """Gives the values of the first of these names that the page has."""
        for name in names:
            if name in self._samples:
                return [sample.value for sample in self._samples[name]]
        return []

    def total(self, *names: bytes) -> float | None:
        values = self.values(*names)
        return sum(values) if values else None


def parse_engine_metrics(page: bytes) -> EngineMetrics | None:
    """Gives None when the page has no request gauges, because unknown load must not read as idle."""
    series = _Series(page)
    waiting = series.total(*_WAITING)
    running = series.total(*_RUNNING)
    if waiting is None and running is None:
        return None
    kv_use = series.values(*_KV_USE)
    caches = [_labels(sample.labels) for sample in series.samples(b"cache_config_info")]
    kv_tokens = sum(map(_cache_tokens, caches)) or int(series.total(b"max_total_num_tokens") or 0)
    # Every combination of adapters ever seen stays on the page; the value is the time it was current.
    lora = max(series.samples(b"lora_requests_info"), key=lambda sample: sample.value, default=None)
    adapters = _labels(lora.labels) if lora else {}
    sleep_states = series.samples(b"engine_sleep_state")
    awake = [sample.value for sample in sleep_states if b'sleep_state="awake"' in sample.labels]
    work = [sample.value for name in _WORK for sample in series.samples(name)]
    return EngineMetrics(
        engine=series.engine.decode(),
        waiting=round(waiting or 0),
        running=round(running or 0),
        kv_use=min(math.fsum(kv_use) / len(kv_use), 1.0) if kv_use else None,
        kv_tokens=kv_tokens or None,
        max_adapters=_number(adapters, "max_lora"),
        running_adapters=_names(adapters, "running_lora_adapters"),
        waiting_adapters=_names(adapters, "waiting_lora_adapters"),
        prefix_caching=not any(cache.get("enable_prefix_caching") == "False" for cache in caches),
        cache_hits=series.total(*_CACHE_HITS),
        cache_queries=series.total(*_CACHE_QUERIES),
        offload_hits=series.total(_OFFLOAD_HITS) or 0,
        work=sum(work) if work else None,
        started_at=series.total(_START_TIME),
        asleep=bool(awake) and not all(awake),
    )


@lru_cache(maxsize=512)
def _labels(text: bytes) -> Mapping[str, str]:
    try:
        (family,) = text_string_to_metric_families(f"series{text.decode()} 1\n")
        return family.samples[0].labels
    except (ValueError, IndexError):
        return {}


def _number(labels: Mapping[str, str], name: str) -> int:
    text = labels.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 16 else 0


def _names(labels: Mapping[str, str], name: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, labels.get(name, "").split(","))))


def _cache_tokens(cache: Mapping[str, str]) -> int:
    return (
        _number(cache, "kv_cache_size_tokens")
        or _number(cache, "block_size") * _number(cache, "num_gpu_blocks")
        or _number(cache, "page_size") * _number(cache, "num_pages")
    )
