"""Reads load from the metrics page of vLLM, SGLang or llama.cpp.

vLLM's page is 58 KB and is read twice a second per endpoint, so one pattern picks out the few lines
that matter, and only those whose labels carry data go through the Prometheus parser.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

# Of each group the first name present counts: some versions export an old and a new name at once.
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
_START_TIME = b""  # the one line that the pattern gives no name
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
    kv_use: float | None = None  # 0 to 1
    kv_tokens: int | None = None  # the size of the KV cache
    max_adapters: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    prefix_caching: bool = True
    cache_hits: float | None = None  # tokens, since the engine started
    cache_queries: float | None = None
    work: float | None = None  # grows whenever the engine computes
    started_at: float | None = None
    asleep: bool = False
    offload_hits: float = 0  # Tokens found in host memory or storage after they missed on the GPU.

    @property
    def all_cache_hits(self) -> float:
        return (self.cache_hits or 0) + self.offload_hits


def parse_engine_metrics(page: bytes) -> EngineMetrics | None:
    """None when the page has no request gauges: unknown load must not read as none."""
    series: dict[bytes, list[_Sample]] = {}
    engine = b""
    for prefix, name, labels, text in _LINE.findall(b"\n" + page):
        try:
            value = float(text)
        except ValueError:
            continue
        if 0 <= value < _MAX_VALUE:  # false for NaN too
            series.setdefault(name, []).append(_Sample(labels, value))
            engine = prefix or engine

    def values(names: tuple[bytes, ...]) -> list[float]:
        return next(([sample.value for sample in series[name]] for name in names if name in series), [])

    def total(names: tuple[bytes, ...]) -> float | None:
        return sum(found) if (found := values(names)) else None

    waiting, running, kv_use = total(_WAITING), total(_RUNNING), values(_KV_USE)
    if waiting is None and running is None:
        return None
    caches = [_labels(sample.labels) for sample in series.get(b"cache_config_info", ())]
    # Every combination of adapters ever seen stays on the page; the value is the time it was current.
    lora = max(series.get(b"lora_requests_info", ()), key=lambda sample: sample.value, default=None)
    adapters = _labels(lora.labels) if lora else {}
    awake = [s.value for s in series.get(b"engine_sleep_state", ()) if b'sleep_state="awake"' in s.labels]
    work = [sample.value for name in _WORK for sample in series.get(name, ())]
    return EngineMetrics(
        engine=engine.decode(),
        waiting=round(waiting or 0),
        running=round(running or 0),
        kv_use=min(math.fsum(kv_use) / len(kv_use), 1.0) if kv_use else None,
        kv_tokens=sum(map(_cache_tokens, caches)) or int(total((b"max_total_num_tokens",)) or 0) or None,
        max_adapters=_number(adapters, "max_lora"),
        running_adapters=_names(adapters, "running_lora_adapters"),
        waiting_adapters=_names(adapters, "waiting_lora_adapters"),
        prefix_caching=not any(cache.get("enable_prefix_caching") == "False" for cache in caches),
        cache_hits=total(_CACHE_HITS),
        cache_queries=total(_CACHE_QUERIES),
        offload_hits=total((_OFFLOAD_HITS,)) or 0,
        work=sum(work) if work else None,
        started_at=total((_START_TIME,)),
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
