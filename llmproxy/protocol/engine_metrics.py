"""Reads load from the metrics page of vLLM, SGLang or llama.cpp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmproxy.protocol.engine_series import START_TIME, Series, line_pattern

# In each group the first name present counts, since some versions export an old and a new name at once.
_WAITING = (b"num_requests_waiting", b"num_queue_reqs", b"requests_deferred")
# SGLang's `num_queue_reqs` leaves these out. Its `num_decode_host_receive_queue_reqs` is a part of the last.
_ALSO_WAITING = (
    b"num_grammar_queue_reqs",
    b"num_prefill_bootstrap_queue_reqs",
    b"num_decode_prealloc_queue_reqs",
    b"num_decode_transfer_queue_reqs",
)
_SENDING = b"num_prefill_inflight_queue_reqs"  # SGLang has computed these prompts, and is handing them over.
_RUNNING = (b"num_requests_running", b"num_running_reqs", b"requests_processing")
_KV_USE = (b"kv_cache_usage_perc", b"gpu_cache_usage_perc", b"token_usage", b"kv_cache_usage_ratio")
_WORK = (b"prompt_tokens_total", b"generation_tokens_total", b"tokens_predicted_total", b"n_decode_total")
_CACHE_HITS = (b"prefix_cache_hits_total", b"gpu_prefix_cache_hits_total")
_CACHE_QUERIES = (b"prefix_cache_queries_total", b"gpu_prefix_cache_queries_total")
_OFFLOAD_HITS = b"external_prefix_cache_hits_total"
_OUTPUT_SECONDS = b"inter_token_latency_seconds_sum"
_FIRST_TOKENS = b"time_to_first_token_seconds_count"
_PACE = (_OUTPUT_SECONDS, _FIRST_TOKENS)
_OTHER = (b"cache_config_info", b"max_total_num_tokens", b"lora_requests_info", b"engine_sleep_state")
_REQUESTS = (*_WAITING, *_ALSO_WAITING, *_RUNNING, _SENDING)
_LINE = line_pattern(
    (*_REQUESTS, *_KV_USE, *_WORK, *_CACHE_HITS, *_CACHE_QUERIES, _OFFLOAD_HITS, *_PACE, *_OTHER)
)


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
    output_tokens: float | None = None
    output_seconds: float | None = None  # The time between tokens, summed over all sequences.
    first_tokens: float = 0  # How many sequences have had their first token.
    started_at: float | None = None
    asleep: bool = False
    offload_hits: float = 0  # These tokens missed on the GPU, and were found in host memory or storage.
    # A server with several data-parallel ranks has each one's share here, by its `engine` label, in order.
    ranks: Mapping[int, "EngineMetrics"] = field(default_factory=dict, hash=False)

    @property
    def all_cache_hits(self) -> float:
        return (self.cache_hits or 0) + self.offload_hits


def parse_engine_metrics(page: bytes) -> EngineMetrics | None:
    """Gives None when the page has no request gauges, because unknown load must not read as idle."""
    series = Series.of_page(page, _LINE)
    if not series.samples(*_WAITING, *_RUNNING):
        return None
    by_rank = series.by_rank(*_WAITING, *_RUNNING)
    engines = max(len(by_rank), 1)
    ranks = {label: _read(of_rank, engines, {}) for label, of_rank in by_rank.items()}
    return _read(series, engines, ranks)


def _read(series: Series, engines: int, ranks: Mapping[int, EngineMetrics]) -> EngineMetrics:
    kv_use = series.parts(*_KV_USE)
    caches = [sample.labels for sample in series.samples(b"cache_config_info")]
    # Every combination of adapters ever seen stays on the page; the value is the time it was current.
    lora = max(series.samples(b"lora_requests_info"), key=lambda sample: sample.value, default=None)
    adapters = lora.labels if lora else {}
    sleep_states = series.samples(b"engine_sleep_state")
    awake = [sample.value for sample in sleep_states if sample.labels.get("sleep_state") == "awake"]
    work = [sample.value for name in _WORK for sample in series.samples(name)]
    return EngineMetrics(
        engine=series.engine,
        waiting=round(sum(series.parts(*_WAITING)) + sum(sum(series.parts(name)) for name in _ALSO_WAITING)),
        running=round(sum(series.parts(*_RUNNING)) + sum(series.parts(_SENDING))),
        kv_use=min(math.fsum(kv_use) / len(kv_use), 1.0) if kv_use else None,
        kv_tokens=int(series.gauge(b"max_total_num_tokens") or _total_cache_tokens(caches, engines)) or None,
        max_adapters=_number(adapters, "max_lora"),
        running_adapters=_names(adapters, "running_lora_adapters"),
        waiting_adapters=_names(adapters, "waiting_lora_adapters"),
        prefix_caching=not any(cache.get("enable_prefix_caching") == "False" for cache in caches),
        cache_hits=series.counter(*_CACHE_HITS),
        cache_queries=series.counter(*_CACHE_QUERIES),
        offload_hits=series.counter(_OFFLOAD_HITS) or 0,
        work=sum(work) if work else None,
        output_tokens=series.counter(b"generation_tokens_total"),
        output_seconds=series.counter(_OUTPUT_SECONDS),
        first_tokens=series.counter(_FIRST_TOKENS) or 0,
        started_at=max(series.parts(START_TIME), default=None),
        asleep=bool(awake) and not all(awake),
        ranks=ranks,
    )


def _number(labels: Mapping[str, str], name: str) -> int:
    text = labels.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 16 else 0


def _names(labels: Mapping[str, str], name: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, labels.get(name, "").split(","))))


def _total_cache_tokens(caches: Sequence[Mapping[str, str]], engines: int) -> int:
    return sum(_cache_tokens(cache, engines) for cache in caches)


def _cache_tokens(cache: Mapping[str, str], engines: int) -> int:
    """vLLM gives each rank's own `kv_cache_size_tokens`, but repeats the sum of all as `num_gpu_blocks`."""
    return (
        _number(cache, "kv_cache_size_tokens")
        or _number(cache, "block_size") * _number(cache, "num_gpu_blocks") // engines
        or _number(cache, "page_size") * _number(cache, "num_pages")
    )
