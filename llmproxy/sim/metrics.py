"""The metrics page, under vLLM's names."""

import time
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from llmproxy.sim.model import Model
from llmproxy.sim.sequence import Sequence

_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")


class MetricsPage(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._labels = {"engine": "0", "model_name": model.settings.model}

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        engine = self._model.engine
        totals = engine.totals
        labels = self._labels
        yield _metric("process_start_time_seconds", ({}, self._model.started))
        for name, value in {
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.queued),
            "kv_cache_usage_perc": engine.cache.usage,
            "prefix_cache_queries_total": totals.cache_queries,
            "prefix_cache_hits_total": totals.cache_hits,
            "external_prefix_cache_queries_total": totals.offload_queries,
            "external_prefix_cache_hits_total": totals.offload_hits,
            "num_preemptions_total": totals.preemptions,
            "prompt_tokens_total": totals.prompt_tokens,
            "generation_tokens_total": totals.generation_tokens,
        }.items():
            yield _metric(f"vllm:{name}", (labels, value))
        yield _metric(
            "vllm:request_success_total",
            ({**labels, "finished_reason": "length"}, totals.completed),
            ({**labels, "finished_reason": "abort"}, totals.aborted),
        )
        current = _SLEEP_STATES[self._model.sleep_level]
        states = (({**labels, "sleep_state": state}, state == current) for state in _SLEEP_STATES)
        yield _metric("vllm:engine_sleep_state", *states)
        yield _metric("vllm:cache_config_info", (self._cache_config(), 1))
        if self._model.adapters:
            # The value is a timestamp, by which readers tell the newest series.
            yield _metric("vllm:lora_requests_info", (self._lora_requests(), time.time()))

    def _cache_config(self) -> dict[str, str]:
        """As in vLLM, the sizes are the GPU's alone, whatever the offload tier holds."""
        settings = self._model.settings
        return {
            "block_size": str(settings.block_size),
            "enable_prefix_caching": "True",
            "engine": "0",
            "kv_cache_size_tokens": str(settings.kv_blocks * settings.block_size),
            "num_gpu_blocks": str(settings.kv_blocks),
        }

    def _lora_requests(self) -> dict[str, str]:
        return {
            "max_lora": str(self._model.settings.max_loras),
            "running_lora_adapters": _adapters(self._model.engine.running),
            "waiting_lora_adapters": _adapters(self._model.engine.queued),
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
