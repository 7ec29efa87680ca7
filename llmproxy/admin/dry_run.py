"""Takes a body through resolving and scheduling, short of the lease: nothing is sent, counted or woken."""

from collections.abc import Mapping
from typing import Any

from llmproxy.admin.decisions import explain
from llmproxy.config.schema import ClientKey, Config
from llmproxy.dispatch.resolve import Resolver
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.ids import new_id, session_id
from llmproxy.protocol.routes import Route
from llmproxy.telemetry.records import RequestRecord


async def dry_run(
    resolver: Resolver, route: Route, headers: Mapping[str, str], facts: BodyFacts, key_name: str
) -> dict[str, Any]:
    """A request that reaches no pool is `Refused`. One that its pool would turn away is explained."""
    config, record = resolver.routing.config, RequestRecord("dry-run", "POST", route.path)
    record.key_name = key_name
    key, session = _client_key(config, key_name), session_id(headers, config.sessions.header)
    ticket = resolver.resolve(record, route, headers, facts, key, session or new_id(), not session)
    request, message = ticket.request, None
    request.dry_run = True
    destination = resolver.routing.destinations[request.pool.name]
    gate = destination.gate
    would_wait = False
    try:
        await gate.pre_schedule(ticket)
        gate.dry_run(ticket)
    except Refused as refusal:
        would_wait = refusal.code == "no_endpoint" and request.pool.is_dormant
        if would_wait:
            message = f"The pool is {request.pool.phase}: a real request would wait for it to wake."
        else:
            record.status, record.error, message = refusal.status, refusal.code, refusal.message
    if record.hold_reason:
        message = f"A real request would be held (reason: {record.hold_reason})."
    cached = {}
    for attempt in record.attempts:
        cached = {each.engine_name: int(request.cached_tokens(each)) for each in attempt.decision.candidates}
        if chosen := attempt.decision.chosen:
            record.endpoint, record.rank = chosen.server, chosen.rank
            record.predicted_cached = cached[chosen.engine_name]
            if destination.pairing and request.computes:
                attempt.split = destination.pairing.dry_run(request, chosen, facts.split_terms.obstacle)
    record.queued = 0.0
    would_queue = (record.endpoint.full or bool(record.hold_reason)) if record.endpoint else would_wait
    return {**explain(record, cached), "dry_run": True, "would_queue": would_queue, "message": message}


def _client_key(config: Config, name: str) -> ClientKey | None:
    key = next((key for key in config.auth.keys if key.name == name), None)
    if name and key is None:
        raise Refused(400, "unknown_key_name", f"No client key is named {quoted(name)}.")
    return key
