"""The flood's tables."""

import math

from benchmarks.flood.run import Flood
from benchmarks.report import table
from llmproxy.planning.replay.report import percentile

_TOTALS = ("Output tokens a second", "All tokens a second", "Failures")


def chat_table(floods: list[Flood], seconds: float) -> str:
    rows = []
    for flood in floods:
        waits = [f"{percentile(flood.chat_waits, share):.2f}" for share in (0.5, 0.9)]
        rows.append([flood.lane.router.label, *waits, *_totals(flood, seconds)])
    return table(["Router", "Chat's p50 TTFT (s)", "Chat's p90 TTFT (s)", *_TOTALS], rows)


def share_table(floods: list[Flood], seconds: float, keys: dict[str, str]) -> str:
    """`keys` maps names to keys. A share counts the tokens of prompts and of replies alike."""
    rows = []
    for flood in floods:
        tokens = flood.prompt_tokens + flood.output_tokens
        shares = [f"{tokens[key] / (tokens.total() or math.nan):.1%}" for key in keys.values()]
        rows.append([flood.lane.router.label, *shares, *_totals(flood, seconds)])
    return table(["Router", *(f"Share of `{name}`" for name in keys), *_TOTALS], rows)


def _totals(flood: Flood, seconds: float) -> list[object]:
    output = flood.output_tokens.total()
    everything = output + flood.prompt_tokens.total()
    return [f"{output / seconds:,.0f}", f"{everything / seconds:,.0f}", flood.lane.failures.total()]
