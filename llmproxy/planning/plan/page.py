"""Writes a plan as one HTML file, which has no script and loads nothing."""

import math
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path

from llmproxy.errors import CommandError
from llmproxy.planning.plan.report import HEADINGS, answer, caveat, cells, grounds, seconds
from llmproxy.planning.plan.sizing import OURS, THEIRS, Plan

# A file that begins so is a plan, and may be replaced.
_START = '<!doctype html>\n<meta name="generator" content="llmproxy plan">\n'
_HEAD = """<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ours: #1f6feb; --theirs: #c4620a; --faint: #8884; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 46rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; line-height: 1.3; }
p { overflow-wrap: anywhere; }
div { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { font-size: 14px; padding: .25rem .5rem; text-align: right; border-bottom: 1px solid var(--faint); }
svg { min-width: 30rem; font-size: 14px; }
text { fill: currentColor; }
line { stroke: var(--faint); }
.target { stroke: currentColor; stroke-dasharray: 6 4; }
.llmproxy { color: var(--ours); }
.least-requests { color: var(--theirs); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
.least-requests polyline { stroke-dasharray: 3 3; }
circle { fill: currentColor; }
</style>
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 700, 40, 330
_LABEL_WIDTH = 28


def check_replaceable(path: Path) -> None:
    """Raises `CommandError` if the path has anything but a plan."""
    try:
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_START)) in (_START.encode(), b""):
                    return
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}; name another file with -o") from None
    raise CommandError(f"{path} is not a plan, so it is left as it is; name another file with -o")


def write_page(path: Path, plan: Plan, trace_name: str) -> None:
    check_replaceable(path)
    try:
        path.write_text("\n".join(_page(plan, trace_name)), "utf-8", "replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}; name another file with -o") from None


def _page(plan: Plan, trace_name: str) -> Iterator[str]:
    yield f"{_START}{_HEAD}<title>Plan for {escape(trace_name)}</title>"
    yield f"<p>Plan for {escape(trace_name)}</p>"
    if plan.problem:
        yield f"<h1>No number</h1><p>{escape(plan.problem)}</p>"
    else:
        yield f"<h1>{escape(answer(plan))}</h1>"
    if plan.caveat:
        yield f"<p><strong>{escape(caveat(plan))}</strong></p>"
    if plan.rows:
        yield '<div><svg viewBox="0 0 720 380" role="img" aria-label="A plot of the p90 in the table below">'
        yield from _plot(plan)
        yield (
            "</svg></div><div><table><tr>" + "".join(f"<th>{heading}</th>" for heading in HEADINGS) + "</tr>"
        )
        yield from (
            "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in cells(plan)
        )
        yield "</table></div>"
    yield from (f"<p>{escape(sentence)}</p>" for sentence in grounds(plan))
    if plan.rows:
        yield "<p>These figures are simulated. Confirm them with <code>llmproxy replay</code>.</p>\n"


def _plot(plan: Plan) -> Iterator[str]:
    """Time is on a logarithmic scale, since an overloaded fleet is a hundred times as slow as the next."""
    points = {place: row.ttft_p90 for place, row in plan.rows.items() if row.ttft_p90}
    sizes, target = sorted({size for size, _ in plan.rows}), plan.question.ttft
    low, high = min((target, *points.values())) / 1.5, max((target, *points.values())) * 1.5

    def x(size: int) -> float:
        margin = max((sizes[-1] - sizes[0]) / 20, 0.3)
        return _LEFT + (_RIGHT - _LEFT) * (size - sizes[0] + margin) / (sizes[-1] - sizes[0] + 2 * margin)

    def y(time: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * math.log(time / low) / math.log(high / low)

    yield from _axes(sizes, low, high, x, y)
    yield f'<line class="target" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(target):.0f}" y2="{y(target):.0f}"/>'
    yield f'<text x="{_LEFT + 4}" y="{y(target) - 6:.0f}">target</text>'
    for router, left, mark in ((OURS, 460, "━"), (THEIRS, 580, "┅")):
        own = [(size, time) for (size, name), time in points.items() if name == router]
        corners = " ".join(f"{x(size):.0f},{y(time):.0f}" for size, time in own)
        yield f'<g class="{router}"><text x="{left}" y="20">{mark} {router}</text>'
        yield f'<polyline points="{corners}"/>'
        for size, time in own:
            title = f"<title>{router} on {size}: {seconds(time)}</title>"
            yield f'<circle cx="{x(size):.0f}" cy="{y(time):.0f}" r="4">{title}</circle>'
        yield "</g>"


def _axes(
    sizes: list[int], low: float, high: float, x: Callable[[int], float], y: Callable[[float], float]
) -> Iterator[str]:
    yield '<text x="0" y="20">Time to first token, p90</text>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 42}" text-anchor="middle">Servers</text>'
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    digits = (1, 2, 5) if high / low < 1000 else (1,)
    for time in (digit * 10.0**decade for decade in decades for digit in digits):
        if low <= time <= high:
            yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(time):.0f}" y2="{y(time):.0f}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y(time) + 5:.0f}" text-anchor="end">{seconds(time)}</text>'
    free_from = 0.0
    for size in sizes:
        if x(size) >= free_from:
            yield f'<text x="{x(size):.0f}" y="{_BOTTOM + 20}" text-anchor="middle">{size}</text>'
            free_from = x(size) + _LABEL_WIDTH
