"""Finds the servers that pass their probes but do not answer.

A server is silent if it has requests and shows no sign of work. It is also silent if its counters move, but
it answers none of our requests. An unstreamed reply looks just the same until it is whole, so that takes
longer to tell.
"""

from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from llmproxy.admin.speeds import Speeds
from llmproxy.admin.waits import waiting_in_engine
from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State

# Each limit is in seconds, and grows to twice the pool's longest recent unstreamed reply.
SILENT_AFTER = 10.0  # with no sign of work
SEVERAL_UNANSWERED_AFTER = 30.0  # while they are streams, or the other servers answer
STREAM_UNANSWERED_AFTER = 60.0  # An engine may withhold a tool call until it is whole.
UNANSWERED_AFTER = 300.0
_SEVERAL = 3
_PREFILL_SLACK = 4  # The pace of prefill is only an estimate.


class Ages(NamedTuple):
    """How long a replica's requests have been on an endpoint. Of several replicas' values, the most holds."""

    oldest_request_s: float = 0.0
    engine_wait_s: float = 0.0  # This is the longest wait in the engine's own queue.
    workless_s: float = 0.0  # For so long it has had requests, and shown no sign of work for anyone.
    unanswered_s: float = 0.0  # This leaves out background work, and the time that the prompts need.
    awaits_token: bool = False
    is_streaming: bool = False


def ages_of(endpoint: Endpoint) -> Ages | None:
    """Gives None for an endpoint with no request."""
    leases, health, now = list(endpoint.leases), endpoint.health, monotonic()
    if not leases:
        return None
    # A decode server cannot be expected to work while another server computes its prompt.
    due = [lease for lease in leases if not lease.awaits_prefill]
    workless = 0.0
    if due and not endpoint.config.external:  # A provider has no counters that could show its work.
        workless = max(now - max(due[0].started_at, health.progress_at), health.stalled_for)
    awaited = next((lease for lease in due if lease.criticality is not Criticality.BACKGROUND), None)
    prefill = max(each.prefill.tokens * each.prefill.pace.seconds_per_token for each in endpoint.engines)
    queued = waiting_in_engine(endpoint, leases)
    first = next((lease for lease in queued if lease.criticality is not Criticality.BACKGROUND), None)
    return Ages(
        oldest_request_s=now - leases[0].started_at,
        engine_wait_s=now - first.started_at if first else 0.0,
        workless_s=workless,
        unanswered_s=max(now - awaited.started_at - _PREFILL_SLACK * prefill, 0.0) if awaited else 0.0,
        awaits_token=any(lease.stream and lease.awaits_token for lease in due),
        is_streaming=any(lease.stream and not lease.awaits_token for lease in due),
    )


def silent_servers(
    endpoints: Sequence[Mapping[str, Any]], ages: Mapping[str, Ages], speeds: Speeds, now: float
) -> Iterator[tuple[str, float]]:
    """Takes a pool's endpoints, and their ages by URL. It yields each silent one's URL and seconds."""
    answered_ago = {each["url"]: now - speeds.last_answer_at(each["url"]) for each in endpoints}
    latest_ago = min(answered_ago.values(), default=0.0)
    patience = None
    for endpoint in endpoints:
        url = endpoint["url"]
        # A drained server counts too, since its silence keeps `drain --wait` from returning.
        if url not in ages or endpoint["health"] != State.READY:
            continue
        own = ages[url]
        seconds = own.workless_s if own.workless_s >= SILENT_AFTER else 0.0
        # An engine with a queue is full, which is other news.
        if not own.is_streaming and not endpoint["waiting"]:
            unanswered = min(own.unanswered_s, answered_ago[url])
            # If long replies were begun together, one that ends this late makes the patience cover the rest.
            others_answer = latest_ago < unanswered / 2
            if unanswered >= _limit(own, endpoint["in_flight"], others_answer):
                seconds = max(seconds, unanswered)
        if seconds:
            patience = 2 * speeds.longest_reply(answered_ago) if patience is None else patience
            if seconds >= patience:
                yield url, seconds


def _limit(ages: Ages, requests: int, others_answer: bool) -> float:
    if requests >= _SEVERAL and (ages.awaits_token or others_answer):
        return SEVERAL_UNANSWERED_AFTER
    return STREAM_UNANSWERED_AFTER if ages.awaits_token else UNANSWERED_AFTER
