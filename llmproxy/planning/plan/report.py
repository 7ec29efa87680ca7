"""Puts a plan into sentences, a table and JSON."""

import math
from statistics import median_low
from typing import Any

from llmproxy.planning.plan.figures import Figures
from llmproxy.planning.plan.sizing import OURS, THEIRS, Plan

HEADINGS = ("Servers", "Router", "Mean TTFT", "p90 TTFT", "Cache hits", "Refused", "Meets target")


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return (
        f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s" if value < 999 else f"{value:,.0f} s"
    )


def answer(plan: Plan) -> str:
    if plan.problem:
        return f"No number. {plan.problem}"
    question, ours, theirs = plan.question, plan.least(OURS), plan.least(THEIRS)
    target = f"{seconds(question.ttft)} at p90"
    if question.growth != 1:
        target += f" for {question.growth:g} times the users"
    most = max(size for size, _ in plan.rows)
    if ours is None and question.servers:
        sentence = f"None of these sizes meets {target} under {OURS}"
        return (
            f"{sentence}; {THEIRS} does with {theirs}." if theirs else f"{sentence}. Try without --servers."
        )
    if ours is None:
        p90s = (row.ttft_p90 for (_, router), row in plan.rows.items() if router == OURS and row.ttft_p90)
        sentence = f"No number of servers up to {most} meets {target} under {OURS}"
        if theirs:
            return f"{sentence}; {THEIRS} does with {theirs}."
        return f"{sentence}; the best is {seconds(min(p90s, default=None))}. That takes faster servers."
    sentence = f"1 server meets {target}" if ours == 1 else f"{ours} servers meet {target}"
    if theirs is None:
        return f"{sentence}; {THEIRS} does not, even with {most}."
    return f"{sentence}; {THEIRS} needs {'as many' if theirs == ours else theirs}."


def caveat(plan: Plan) -> str:
    """Says what the answer depends on that the recording does not show, if anything."""
    if plan.caveat is None:
        return ""
    seen, servers = plan.caveat
    worst = f"it takes {servers} servers" if servers else "no size that was tried meets the target"
    return (
        f"That assumes that a server can run more requests at once than the {seen} that the recording shows. "
        f"If {seen} is its limit, {worst}. Give the limit with --max-sequences."
    )


def grounds(plan: Plan) -> list[str]:
    """Gives sentences on what the answer rests on."""
    sentences = []
    if traffic := plan.traffic:
        left_out = f" {traffic.failed:,} failed ones are left out." if traffic.failed else ""
        scheduler = traffic.scheduler or "an unknown scheduler"
        sentences.append(
            f"The recording has {len(traffic.requests):,} requests in {seconds(traffic.seconds)}, "
            f"on a fleet of {traffic.servers} under {scheduler}.{left_out}"
        )
    if traffic and (fit := plan.fit):
        usual = median_low(request.line.input_length for request in traffic.requests)
        timing, cached = fit.engine.timing, fit.engine.caching.tokens
        sentences.append(
            f"A server computes a prompt of {usual:,} tokens in {seconds(timing.prefill(usual, 0))}, and a "
            f"token of a reply in {seconds(timing.step + timing.decode_sequence)} or more. It caches "
            f"{'at least ' * fit.cache_is_lower_bound}{cached:,.0f} tokens."
        )
        limit, seen = fit.engine.batch_sequences, fit.sequences_at_least
        sentences.append(
            f"It was seen to run {seen} requests at once, and is taken to run up to {limit}."
            if seen
            else f"It runs up to {limit} requests at once."
        )
    if check := plan.check:
        recorded, foretold = check
        sentences.append(
            f"For that fleet the plan foretells a mean time to first token of {seconds(foretold.ttft_mean)}, "
            f"where {seconds(recorded.ttft_mean)} was recorded ({check.mean_error:+z.0%}), and a p90 of "
            f"{seconds(foretold.ttft_p90)}, where {seconds(recorded.ttft_p90)} was ({check.p90_error:+z.0%})."
        )
    return sentences


def cells(plan: Plan) -> list[tuple[str, ...]]:
    """Gives the rows under `HEADINGS`."""
    return [
        (
            str(servers),
            router,
            "over " * row.overloaded + seconds(row.ttft_mean),
            "over " * row.overloaded + seconds(row.ttft_p90),
            "-" if row.hit_rate is None else f"{row.hit_rate:.0%}",
            f"{row.refused:.1%}" if row.refused else "-",
            "yes" if plan.question.is_met_by(row) else "no",
        )
        for (servers, router), row in plan.rows.items()
    ]


def as_json(plan: Plan) -> dict[str, Any]:
    question, traffic, fit, check = plan.question, plan.traffic, plan.fit, plan.check
    document: dict[str, Any] = {
        "servers": plan.least(OURS),
        "least_requests_servers": plan.least(THEIRS),
        "answer": f"{answer(plan)} {caveat(plan)}".rstrip(),
        "caveat": plan.caveat._asdict() if plan.caveat else None,
        "problem": plan.problem or None,
        "ttft": question.ttft,
        "growth": question.growth,
        "rows": [
            {"router": router, "servers": servers, **_rounded(row), "meets": question.is_met_by(row)}
            for (servers, router), row in plan.rows.items()
        ],
        "check": None,
        "engine": None,
    }
    if traffic and check:
        document["check"] = {
            "servers": traffic.servers,
            "scheduler": traffic.scheduler,
            "recorded": _rounded(check.recorded),
            "foretold": _rounded(check.foretold),
            "ttft_mean_error": round(check.mean_error, 4),
            "ttft_p90_error": round(check.p90_error, 4),
        }
    if fit:
        engine = fit.engine
        document["engine"] = {
            "seconds": {name: float(f"{cost:.4g}") for name, cost in engine.timing._asdict().items()},
            "cache_tokens": math.ceil(engine.caching.tokens),
            "cache_is_lower_bound": fit.cache_is_lower_bound,
            "batch_tokens": engine.batch_tokens,
            "batch_sequences": engine.batch_sequences,
        }
    return document


def _rounded(figures: Figures) -> dict[str, float | None]:
    return {
        name: round(value, 4) if isinstance(value, float) else value
        for name, value in figures._asdict().items()
    }
