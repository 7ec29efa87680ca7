"""The metrics page, under vLLM's names or, with its connector, under SGLang's."""

import time
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from llmproxy.sim.engine import Engine
from llmproxy.sim.model import Model
from llmproxy.sim.rank import Rank
from llmproxy.sim.sequence import Sequence
from llmproxy.sim.settings import SimSettings

_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")
# This is a name, the labels beside those of the engine and the model, and a value.
_Sample = tuple[str, dict[str, str], float]


class MetricsPage(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield _metric("process_start_time_seconds", ({}, self._model.started))
        yield from self._of_sglang() if self._model.settings.kv_connector == "sglang" else self._of_vllm()

    def _of_sglang(self) -> Iterator[Metric]:
        settings = self._model.settings
        of_ranks = [_sglang_values(rank.engine, settings) for rank in self._model.ranks]
        for name in of_ranks[0]:
            samples = [
                ({"model_name": settings.model, "dp_rank": str(index)}, values[name])
                for index, values in enumerate(of_ranks)
            ]
            yield _metric(f"sglang:{name}", *samples)

    def _of_vllm(self) -> Iterator[Metric]:
        settings = self._model.settings
        ranks = self._model.ranks
        groups = [ranks] if settings.hide_ranks else [[rank] for rank in ranks]
        series: dict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for index, group in enumerate(groups):
            engine = {"engine": str(index), "model_name": settings.model}
            for name, labels, value in self._samples(group):
                series[f"vllm:{name}"].append(({**engine, **labels}, value))
            series["vllm:cache_config_info"].append((self._cache_config(index, len(group)), 1))
        for name, samples in series.items():
            yield _metric(name, *samples)
        if self._model.adapters:
            # The value is a timestamp, by which readers tell the newest series.
            yield _metric("vllm:lora_requests_info", (self._lora_requests(), time.time()))

    def _samples(self, group: list[Rank]) -> Iterator[_Sample]:
        """Reports a group of ranks as one engine."""
        for alike in zip(*map(self._counts, group), strict=True):
            name, labels, _ = alike[0]
            yield name, labels, sum(value for _, _, value in alike)
        yield "kv_cache_usage_perc", {}, sum(rank.engine.cache.usage for rank in group) / len(group)
        for level, state in enumerate(_SLEEP_STATES):
            yield "engine_sleep_state", {"sleep_state": state}, level == self._model.sleep_level

    def _counts(self, rank: Rank) -> Iterator[_Sample]:
        totals = rank.engine.totals
        cached_tokens = totals.local_tokens + totals.external_tokens
        yield "num_requests_running", {}, len(rank.engine.running)
        yield "num_requests_waiting", {}, len(rank.engine.queued)
        yield "prefix_cache_queries_total", {}, totals.cache_queries
        yield "prefix_cache_hits_total", {}, totals.cache_hits
        yield "external_prefix_cache_queries_total", {}, totals.offload_queries
        yield "external_prefix_cache_hits_total", {}, totals.offload_hits
        yield "num_preemptions_total", {}, totals.preemptions
        yield "prompt_tokens_total", {}, totals.prompt_tokens
        yield "prompt_tokens_cached_total", {}, cached_tokens
        for source, tokens in {
            "local_compute": totals.prompt_tokens - cached_tokens,
            "local_cache_hit": totals.local_tokens,
            "external_kv_transfer": totals.external_tokens,
        }.items():
            yield "prompt_tokens_by_source_total", {"source": source}, tokens
        yield "generation_tokens_total", {}, totals.generation_tokens
        yield "time_to_first_token_seconds_count", {}, totals.first_tokens
        yield "inter_token_latency_seconds_sum", {}, totals.seconds_between_tokens
        yield "request_success_total", {"finished_reason": "stop"}, totals.stopped
        yield "request_success_total", {"finished_reason": "length"}, totals.completed - totals.stopped
        yield "request_success_total", {"finished_reason": "abort"}, totals.aborted
        yield "request_success_total", {"finished_reason": "error"}, totals.failed
        if self._model.settings.kv_connector == "nixl":
            transfers = rank.transfers
            yield "nixl_xfer_time_seconds_count", {}, transfers.completed
            yield "nixl_xfer_time_seconds_sum", {}, transfers.seconds
            yield "nixl_bytes_transferred_count", {}, transfers.completed
            yield "nixl_bytes_transferred_sum", {}, transfers.bytes
            yield "nixl_num_failed_transfers_total", {}, transfers.failed
            yield "nixl_num_kv_expired_reqs_total", {}, transfers.expired
            yield "nixl_num_notifications_after_expiry_total", {}, transfers.late_notifications

    def _cache_config(self, engine: int, ranks: int) -> dict[str, str]:
        """As in vLLM, the sizes are the GPU's alone, whatever the offload tier holds."""
        settings = self._model.settings
        blocks = settings.kv_blocks * ranks
        return {
            "block_size": str(settings.block_size),
            "enable_prefix_caching": "True",
            "engine": str(engine),
            "kv_cache_size_tokens": str(blocks * settings.block_size),
            "num_gpu_blocks": str(blocks),
        }

    def _lora_requests(self) -> dict[str, str]:
        engines = [rank.engine for rank in self._model.ranks]
        return {
            "max_lora": str(self._model.settings.max_loras),
            "running_lora_adapters": _adapters([each for engine in engines for each in engine.running]),
            "waiting_lora_adapters": _adapters([each for engine in engines for each in engine.queued]),
        }


def _sglang_values(engine: Engine, settings: SimSettings) -> dict[str, float]:
    """A request is in SGLang's ordinary queue only once it no longer waits for the other server."""
    unasked = sum(each.blocked for each in engine.waiting)
    unallocated = len(engine.waiting) if settings.kv_role == "consumer" else 0
    return {
        "num_running_reqs": len(engine.running),
        "num_queue_reqs": len(engine.queued) - unasked - unallocated - len(engine.receiving),
        "num_prefill_bootstrap_queue_reqs": unasked,
        "num_decode_prealloc_queue_reqs": unallocated,
        "num_decode_transfer_queue_reqs": len(engine.receiving),
        "token_usage": engine.cache.usage,
        "max_total_num_tokens": settings.kv_blocks * settings.block_size,
        "prompt_tokens_total": engine.totals.prompt_tokens,
        "generation_tokens_total": engine.totals.generation_tokens,
    }


def _adapters(sequences: list[Sequence]) -> str:
    return ",".join(sorted({sequence.adapter for sequence in sequences if sequence.adapter}))


def _metric(name: str, *samples: tuple[dict[str, str], float]) -> Metric:
    metric = Metric(
        name.removesuffix("_total"), "Simulated.", "counter" if name.endswith("_total") else "gauge"
    )
    for labels, value in samples:
        metric.add_sample(name, labels, value)
    return metric
