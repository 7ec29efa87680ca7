"""`llmproxy explain` prints the routing decision of a recent request."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.cli.tables import duration, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "request_id", metavar="REQUEST_ID", help="the X-Request-Id of its reply, or the id in its body"
    )
    parser.add_argument(
        "--ref", default="", help="which of several requests with that id (default: the latest)"
    )
    add_admin_arguments(parser)


def run(args: argparse.Namespace) -> int:
    decision = call_admin(args, "GET", "/api/decisions/", id=args.request_id, ref=args.ref)
    print(table(_summary_rows(decision)))
    attempts = decision["attempts"]
    for title, attempt in zip(_titles(attempts), attempts, strict=True):
        if len(attempts) > 1:
            print(f"\n{title}" + (f" failed: {attempt['failure']}" if attempt["failure"] else ""))
        if attempt["filters"]:
            print("\n" + table([("FILTER", "REMOVED", "RULE"), *map(_filter_row, attempt["filters"])]))
        print("\n" + table(_candidate_rows(attempt)))
    if others := decision["same_id"]:
        print("\nOther requests had this id too. Pass --ref to explain one.")
        print(table([("REF", "TIME", "OUTCOME", "MESSAGE"), *map(_same_id_row, others)]))
    return 0


def _same_id_row(other: dict[str, Any]) -> tuple[object, ...]:
    outcome = f"{other['status'] or 'running'} {other['error'] or ''}"
    return other["ref"], time.strftime("%H:%M:%S", time.localtime(other["time"])), outcome, other["message"]


def _titles(attempts: list[dict[str, Any]]) -> Iterator[str]:
    """A prefill leg follows its decode leg, and has the same number."""
    number = 0
    for attempt in attempts:
        leg = attempt.get("leg")
        number += leg != "prefill"
        yield f"Attempt {number} ({leg})" if leg else f"Attempt {number}"


def _summary_rows(decision: dict[str, Any]) -> Iterator[tuple[str, object]]:
    model = decision.get("requested_model") or decision["model"]
    target = decision["target"]
    yield "Request", f"{decision['id']} to {decision['path']}"
    yield "Model", f"{model}, sent as {target}" if target and target != model else model
    yield "Pool", decision["pool"]
    yield "Endpoint", _with_rank(decision["endpoint"], decision.get("rank"))
    if prefill := decision.get("prefill_endpoint"):
        yield "Prefill", _with_rank(prefill, decision["prefill_rank"])
    elif reason := decision.get("split_reason"):
        yield "Not split", reason
    if decision["pinned"]:
        yield "Pinned", "only this endpoint holds the stored response"
    moved = decision["session"] == "moved"
    yield "Session", f"moved from {decision['session_endpoint']}" if moved else decision["session"]
    progress = "held" if decision["is_held"] else "queued" if decision["waits_for"] else "running"
    yield "Outcome", f"{decision['status'] or progress} {decision['error'] or ''}"
    if message := decision.get("message"):
        yield "Message", message
    prompt = decision["estimated_prompt_tokens"]
    cached = decision["predicted_cached_tokens"]
    on_prefill = f", and {decision['prefill_cached_tokens']:,} on {prefill}" if prefill else ""
    yield "Predicted", f"{cached:,} of about {prompt:,} prompt tokens cached{on_prefill}"
    usage = decision["usage"]
    if usage and usage["cached"] is not None:
        yield "Reported", f"{usage['cached']:,} of {usage['prompt']:,} prompt tokens cached"
    waiting = f" so far, waiting for {decision['reason']}" if decision["waits_for"] else ""
    yield "Queued", f"{duration(decision['queued_s'])}{waiting}"
    if (engine_wait := decision.get("engine_wait_s")) is not None:
        yield "In engine", f"{duration(engine_wait)} so far, probably in its queue"
    if decision["is_demoted"]:
        yield "Demoted", "its key was over a budget, so it ran as background work"
    if reason := decision["held_reason"]:
        so_far = " so far" if decision["is_held"] else ""
        yield "Held", f"{duration(decision['held_s'])}{so_far}, waiting for {reason}"
    yield "TTFT", duration(decision["ttft_s"])
    yield "Duration", duration(decision["duration_s"])
    yield "Retries", decision["retries"]
    if fallbacks := decision.get("fallbacks"):
        yield "Fallbacks", ", then ".join(fallbacks)
    if resumes := decision.get("resumes"):
        yield "Resumes", ", then ".join(_resume_result(result) for result in resumes)
    if obstacle := decision.get("resume_obstacle"):
        yield "Obstacle", obstacle


def _with_rank(endpoint: str | None, rank: int | None) -> str | None:
    return endpoint if rank is None else f"{endpoint}, rank {rank}"


def _resume_result(result: str) -> str:
    return result if result == "resumed" else f"not resumed ({result})"


def _filter_row(step: dict[str, Any]) -> tuple[object, ...]:
    removed = "refused the request" if step["refused"] else ", ".join(step["removed"])
    return step["type"], removed or None, step["rule"] or None


def _candidate_rows(attempt: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    scorers = attempt["scorers"]
    yield "CANDIDATE", *(f"{scorer['type']} x{scorer['weight']:g}" for scorer in scorers), "TOTAL", ""
    for candidate in attempt["candidates"]:
        name = _with_rank(candidate["endpoint"], candidate.get("rank"))
        removed_by = candidate["removed_by"]
        if candidate["scores"] is None:
            yield name, *(None for _ in scorers), None, f"removed by {removed_by}" if removed_by else ""
            continue
        scores = (
            f"failed: {scorer['error']}" if score is None else f"{score:.3f}"
            for scorer, score in zip(scorers, candidate["scores"], strict=True)
        )
        yield name, *scores, f"{candidate['total']:.3f}", "chosen" if candidate["chosen"] else ""
