"""Finds the samples that matter on an engine's metrics page, and knows how they add up.

vLLM's page is 58 KB and is read twice a second per endpoint, so one pattern picks out the few lines
that matter, and only their labels go through the Prometheus parser.

A label either splits a quantity into parts or repeats it:

| Label | Engine | Meaning |
|---|---|---|
| `engine` | vLLM | It splits, by data-parallel rank. |
| `dp_rank` | SGLang | It splits likewise. |
| `tp_rank`, `pp_rank`, `moe_ep_rank` | SGLang | They repeat: these processes run the same requests. |
| `priority` | SGLang | On a gauge, the empty value has the total, and the others split it again. |
| Any other | | It splits. |
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

START_TIME = b""  # The pattern captures no name for `process_start_time_seconds`.
MAX_RANKS = 256

_REPEATING = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "priority"})
_MAX_VALUE = 1e18


class Sample(NamedTuple):
    label_text: bytes
    value: float

    @property
    def labels(self) -> Mapping[str, str]:
        return _parse_labels(self.label_text)


def line_pattern(names: Iterable[bytes]) -> re.Pattern[bytes]:
    name = rb"(?:(vllm|sglang|llamacpp)[:_](%b)|process_start_time_seconds)" % b"|".join(names)
    return re.compile(rb"\n%b(\{[^\n]*\})?[ \t]+(\S+)" % name)


class Series:
    """Samples by metric name. Of several names, the first one that is present counts."""

    def __init__(self, engine: str, samples: Mapping[bytes, Sequence[Sample]]) -> None:
        self.engine = engine
        self._samples = samples

    @classmethod
    def of_page(cls, page: bytes, pattern: re.Pattern[bytes]) -> "Series":
        engine = b""
        samples: dict[bytes, list[Sample]] = {}
        for prefix, name, labels, text in pattern.findall(b"\n" + page):
            try:
                value = float(text)
            except ValueError:
                continue
            if 0 <= value < _MAX_VALUE:  # NaN fails this test too.
                samples.setdefault(name, []).append(Sample(labels, value))
                engine = prefix or engine
        return cls(engine.decode(), samples)

    def samples(self, *names: bytes) -> Sequence[Sample]:
        return next((self._samples[name] for name in names if name in self._samples), ())

    def counter(self, *names: bytes) -> float | None:
        samples = self.samples(*names)
        return sum(sample.value for sample in samples) if samples else None

    def gauge(self, *names: bytes) -> float | None:
        parts = self.parts(*names)
        return sum(parts) if parts else None

    def parts(self, *names: bytes) -> list[float]:
        """Gives each part of a gauge once, however often the page repeats it."""
        samples = self.samples(*names)
        if len(samples) <= 1:
            return [sample.value for sample in samples]
        totals = [sample for sample in samples if sample.labels.get("priority") == ""]
        parts: dict[object, float] = {}
        for sample in totals or samples:
            part = (_part_of(sample.label_text), sample.labels.get("priority"))
            parts[part] = max(parts.get(part, 0), sample.value)
        return list(parts.values())

    def by_rank(self, *names: bytes) -> dict[int, "Series"]:
        """Splits vLLM's page by the `engine` labels of this gauge. It gives nothing for a single engine."""
        samples = self.samples(*names)
        if self.engine != "vllm" or len(samples) <= 1:
            return {}
        labels = {sample.labels.get("engine", "") for sample in samples}
        if not (
            1 < len(labels) <= MAX_RANKS and all(label.isdecimal() and len(label) < 9 for label in labels)
        ):
            return {}
        split: dict[str, dict[bytes, list[Sample]]] = {label: {} for label in sorted(labels, key=int)}
        for name, of_name in self._samples.items():
            for sample in of_name:
                label = sample.labels.get("engine")
                # A sample without the label, such as the start time, holds for every rank.
                for owner in split if label is None else labels & {label}:
                    split[owner].setdefault(name, []).append(sample)
        return {int(label): Series(self.engine, of_rank) for label, of_rank in split.items()}


@lru_cache(maxsize=4096)
def _parse_labels(text: bytes) -> Mapping[str, str]:
    try:
        (family,) = text_string_to_metric_families(f"series{text.decode()} 1\n")
        return family.samples[0].labels
    except (ValueError, IndexError):
        return {}


@lru_cache(maxsize=4096)
def _part_of(text: bytes) -> frozenset[tuple[str, str]]:
    return frozenset(label for label in _parse_labels(text).items() if label[0] not in _REPEATING)
