"""Turns a request's record into JSON, when someone asks. Times are in seconds."""

import time
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from llmproxy.admin.failures import has_failed
from llmproxy.admin.waits import REASONS, queued_for
from llmproxy.admission.hold.policy import HoldPolicy
from llmproxy.registry import type_name
from llmproxy.scheduling.filters.nearest import Nearest
from llmproxy.scheduling.scheduler import Decision
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.records import AttemptRecord, RequestRecord, SplitRecord


def summarize(record: RequestRecord, engine_wait: float | None = None) -> dict[str, Any]:
    usage = record.usage
    now = time.monotonic()
    queued = queued_for(record, now)
    return {
        "id": record.id,
        "ref": ref_of(record),
        "reply_id": record.reply_id or None,
        "time": wall_time(record.started),
        "path": record.path,
        "key": record.key_name or None,
        "model": record.model or None,
        "requested_model": printable(record.requested_model) or None,
        "target": record.target or None,
        "pool": record.pool or None,
        "endpoint": record.endpoint and record.endpoint.name,
        "rank": record.rank,
        **_split(record.split),
        "session": record.session if record.endpoint else None,
        "session_endpoint": record.session_endpoint or None,
        "pinned": record.pinned,
        "estimated_prompt_tokens": record.prompt_tokens,
        "predicted_cached_tokens": record.predicted_cached,
        "usage": usage._asdict() if usage else None,
        "queued_s": queued,
        "waits_for": record.waits_for or None,
        "reason": REASONS.get(record.waits_for),
        "engine_wait_s": engine_wait,
        "is_demoted": record.is_demoted,
        "held_s": record.held + (queued - record.queued if record.is_held else 0.0),
        "held_for": record.hold_reason or None,
        "held_reason": REASONS.get(record.hold_reason),
        "is_held": record.is_held,
        "scheduling_s": record.scheduling,
        "ttft_s": record.first_token,
        "duration_s": record.duration,
        "retries": max(len(record.attempts) - 1, 0),
        "fallbacks": list(record.fallbacks),
        "resumes": list(record.resumes),
        "resume_obstacle": record.resume_obstacle or None,
        "status": record.status or None,
        "failed": has_failed(record),
        "error": record.error or None,
        "message": _message(record),
    }


def ref_of(record: RequestRecord) -> str:
    """Tells apart the requests to which a client gave one id, as an SDK does when it retries."""
    return f"{xxh3_64_intdigest(f'{record.started!r} {id(record)}'.encode()):x}"


def wall_time(moment: float) -> float:
    return round(time.time() - (time.monotonic() - moment), 3)


def explain(
    record: RequestRecord, cached: dict[str, int] | None = None, engine_wait: float | None = None
) -> dict[str, Any]:
    """`cached` is the last attempt's prediction by endpoint. A real request keeps only the chosen one's."""
    picks = [attempt for attempt in record.attempts if attempt.decision.chosen]
    if cached is None:
        chosen = picks[-1].decision.chosen if picks and record.endpoint else None
        cached = {chosen.engine_name: record.predicted_cached} if chosen else {}
    attempts = []
    for attempt in record.attempts:
        prefills = attempt.split.prefills if attempt.split else []
        own_cached = cached if attempt in picks[-1:] else {}
        attempts.append(_attempt(attempt, own_cached, "decode" if prefills else None))
        attempts += [_attempt(prefill, _cached_on_chosen(prefill), "prefill") for prefill in prefills]
    return {**summarize(record, engine_wait), "attempts": attempts}


def _attempt(attempt: AttemptRecord, cached: dict[str, int], leg: str | None) -> dict[str, Any]:
    return {**_decision(attempt.decision, cached), "failure": attempt.failure or None, "leg": leg}


def _cached_on_chosen(prefill: AttemptRecord) -> dict[str, int]:
    chosen = prefill.decision.chosen
    return {chosen.engine_name: prefill.cached} if chosen and prefill.cached is not None else {}


def _split(split: SplitRecord | None) -> dict[str, Any]:
    prefill = split.prefill if split else None
    chosen = prefill.decision.chosen if prefill else None
    return {
        "split": split and str(split.result),
        "split_reason": (split and split.reason) or None,
        "prefill_endpoint": chosen and chosen.name,
        "prefill_rank": chosen and chosen.rank,
        "prefill_cached_tokens": prefill and prefill.cached,
    }


def _message(record: RequestRecord) -> str | None:
    """A back end's error may have a shape in which the proxy finds no message."""
    if record.failed and not record.message:
        return f"The back end's reply was passed on ({record.error or f'status {record.status}'})."
    return record.message or None


def _decision(decision: Decision, cached: dict[str, int]) -> dict[str, Any]:
    filters = list(_filters(decision))
    removed_by = {name: step["type"] for step in filters for name in step["removed"]}
    scored = decision.trail[-1][1] if decision.trail else decision.candidates
    scores: dict[str, list[float | None]] = {endpoint.engine_name: [] for endpoint in scored}
    for given in decision.scores:
        for index, endpoint in enumerate(scored):
            score = None if isinstance(given, str) else 0.0 if given is None else float(given[index])
            scores[endpoint.engine_name].append(score)
    weights = [weighted.weight for weighted in decision.scorers]
    candidates = []
    for endpoint in decision.candidates:
        own = scores.get(endpoint.engine_name) if decision.chosen else None
        total = None if own is None else sum((s or 0) * w for s, w in zip(own, weights, strict=True))
        candidates.append(
            {
                "endpoint": endpoint.name,
                "rank": endpoint.rank,
                "url": endpoint.url,
                "chosen": endpoint is decision.chosen,
                "removed_by": removed_by.get(endpoint.engine_name),
                "predicted_cached_tokens": cached.get(endpoint.engine_name),
                "scores": own,
                "total": total,
            }
        )
    candidates.sort(key=_rank)
    scorers = [
        {"type": type_name(scorer), "weight": weight, "error": given if isinstance(given, str) else None}
        for (scorer, weight), given in zip(decision.scorers, decision.scores, strict=True)
    ]
    chosen = decision.chosen and decision.chosen.name
    return {"endpoint": chosen, "filters": filters, "scorers": scorers, "candidates": candidates}


def _rank(candidate: dict[str, Any]) -> tuple[bool, bool, float]:
    return not candidate["chosen"], candidate["total"] is None, -(candidate["total"] or 0)


def _filters(decision: Decision) -> Iterator[dict[str, Any]]:
    before = decision.candidates
    for step, kept in decision.trail:
        staying = set(kept)
        removed = [endpoint.engine_name for endpoint in before if endpoint not in staying]
        # A branch comes after its own steps, which have told the story.
        if removed or _step_name(step) != "branch":
            yield {"type": _step_name(step), "rule": _rule(step), "removed": removed, "refused": False}
        before = kept
    if refusing := decision.refused_by:
        yield {"type": type_name(refusing), "rule": _rule(refusing), "removed": [], "refused": True}


def _step_name(step: object) -> str:
    return step.type_name if isinstance(step, HoldPolicy | Nearest) else type_name(step)


def _rule(step: object) -> str:
    """Gives a filter's own description. Its `repr` may show its parameters, and so a secret."""
    return "" if type(step).__str__ is object.__str__ else str(step)
