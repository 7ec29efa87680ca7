"""Turns outcomes into figures, tables and a plot."""

import importlib.util
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.checked_chat import Ending, Outcome
from benchmarks.processes import BenchmarkError
from llmproxy.planning.replay.report import times_of


@dataclass(frozen=True)
class Score:
    """Times are in seconds, over the requests that succeeded."""

    router: str
    mean_ttft: float
    p50_ttft: float
    p99_ttft: float
    mean_total: float
    hit_rate: float
    failures: int


def jain_fairness(amounts: Sequence[float]) -> float:
    """Gives 1 when all got the same, and 1/n when one of n got everything."""
    squares = sum(amount**2 for amount in amounts)
    return sum(amounts) ** 2 / (len(amounts) * squares) if squares else math.nan


def score(router: str, warm_up: list[Outcome], measured: list[Outcome]) -> Score:
    failures = sum(outcome.ending is not Ending.WHOLE for outcome in warm_up + measured)
    whole = [outcome for outcome in measured if outcome.ending is Ending.WHOLE]
    ttft = times_of([outcome.first_token_seconds for outcome in whole])
    if ttft is None:
        return Score(router, math.nan, math.nan, math.nan, math.nan, math.nan, failures)
    prompt_tokens = sum(outcome.prompt_tokens for outcome in whole)
    return Score(
        router,
        mean_ttft=ttft.mean,
        p50_ttft=ttft.p50,
        p99_ttft=ttft.p99,
        mean_total=fmean(outcome.total_seconds for outcome in whole),
        hit_rate=sum(outcome.cached_tokens for outcome in whole) / (prompt_tokens or math.nan),
        failures=failures,
    )


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def score_table(scores: list[Score]) -> str:
    head = [
        "Router",
        "Mean TTFT (s)",
        "p50 TTFT (s)",
        "p99 TTFT (s)",
        "Mean end-to-end (s)",
        "Cache hits",
        "Failures",
    ]
    rows = []
    for each in scores:
        times = (f"{value:.3f}" for value in (each.mean_ttft, each.p50_ttft, each.p99_ttft, each.mean_total))
        rows.append([each.router, *times, f"{each.hit_rate:.0%}", each.failures])
    return table(head, rows)


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise BenchmarkError("the plot needs matplotlib: pip install -r benchmarks/requirements.txt")


def plot(results: dict[str, list[Score]], path: Path) -> None:
    from matplotlib.figure import Figure

    routers = max(map(len, results.values()))
    figure = Figure(figsize=(12, 0.5 + len(results) * (0.8 + 0.3 * routers)), layout="constrained")
    figure.suptitle("Simulated fleet; seconds, shorter is better")
    columns = {"mean TTFT": "mean_ttft", "p99 TTFT": "p99_ttft", "mean end-to-end": "mean_total"}
    grid = figure.subplots(len(results), len(columns), sharey="row", squeeze=False)
    for row, (workload, scores) in zip(grid, results.items(), strict=True):
        labels = [each.router + (f" ({each.failures} failed)" if each.failures else "") for each in scores]
        colors = ["tab:blue" if label.startswith("llmproxy") else "tab:gray" for label in labels]
        for axes, (title, figure_name) in zip(row, columns.items(), strict=True):
            values = [getattr(each, figure_name) for each in scores]
            bars = axes.barh(range(len(scores)), values, color=colors, tick_label=labels)
            axes.bar_label(bars, fmt="%.2f", padding=3)
            axes.set_title(f"{workload}: {title}" if axes is row[0] else title, loc="left", fontsize=10)
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
    figure.savefig(path, dpi=120)
