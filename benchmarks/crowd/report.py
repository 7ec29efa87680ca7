"""The crowd's table and plot."""

from pathlib import Path

from benchmarks.crowd.run import CrowdScore
from benchmarks.report import table

_HEAD = (
    "Router",
    "Turns a second",
    "Median wait (s)",
    "Worst wait (s)",
    "Fairness",
    "Cache hits",
    "Failures",
)


def crowd_table(scores: list[CrowdScore]) -> str:
    rows = [
        [
            each.router,
            f"{each.turns_per_second:.2f}",
            f"{each.median_wait:.2f}",
            f"{each.worst_wait:.1f}",
            f"{each.fairness:.2f}",
            f"{each.hit_rate:.0%}",
            each.failures,
        ]
        for each in scores
    ]
    return table(_HEAD, rows)


def plot_crowd(results: dict[int, list[CrowdScore]], path: Path) -> None:
    """Fairness is drawn beside throughput, since a router can gain throughput by starving some agents."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle("Agents on a simulated fleet; higher is better")
    throughput, fairness = figure.subplots(1, 2, width_ratios=(3, 2))
    counts = sorted(results)
    for scores in zip(*(results[count] for count in counts), strict=True):
        label = scores[0].router
        style = "o-" if label.startswith("llmproxy") else "s--"
        throughput.plot(counts, [each.turns_per_second for each in scores], style, label=label)
        fairness.plot(counts, [each.fairness for each in scores], style)
    for axes, title in ((throughput, "Turns a second"), (fairness, "Jain's fairness among agents")):
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xlabel("Agents")
        axes.set_xticks(counts)
        axes.spines[["top", "right"]].set_visible(False)
    throughput.set_ylim(bottom=0)
    fairness.set_ylim(0, 1.05)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)
