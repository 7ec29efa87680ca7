"""Which endpoints a request may go to now, as far as their state and its own past attempts say."""

import random
from collections.abc import Hashable, Sequence

from llmproxy.admission.ranks import engines_for
from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.adapters import version_in
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Serving
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.engine_series import MAX_RANKS
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.scheduling.request import Request


def usable(ticket: Ticket) -> Sequence[Endpoint]:
    request, pool = ticket.request, ticket.request.pool
    if request.pinned:
        owner = pool.by_name.get(request.pinned)
        return pool.usable([owner] if owner else [], "")
    if isinstance(ticket.offered, Serving):
        return pool.serving(request.model)
    return pool.usable(ticket.offered, request.model)


def candidates_for(ticket: Ticket, now: float) -> Sequence[Endpoint]:
    """Gives the engines that the request may go to, and raises `Refused` if there are none."""
    found, pool = usable(ticket), ticket.request.pool
    if not found:
        raise _no_endpoint(ticket.request)
    if ticket.avoid:
        found = [endpoint for endpoint in found if endpoint not in ticket.avoid] or found
    if version := ticket.request.version:
        found = [each for each in found if version_in(each.models, ticket.request.model) == version] or found
    # This comes before room is looked at, since waiting for a sound endpoint beats being turned away.
    if pool.returning or pool.busy_until > now:
        found = accepting_new_work(found, now)
    return engines_for(ticket.request, found)


def accepting_new_work(candidates: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
    """Gives all of them if none does."""
    return [endpoint for endpoint in candidates if _accepts_new_work(endpoint, now)] or candidates


def with_room(request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    cap = request.pool.max_in_flight
    if cap is None or (request.pinned and not request.computes):
        return candidates
    return [endpoint for endpoint in candidates if endpoint.in_flight < cap]


def with_slow_start(
    request: Request, candidates: Sequence[Endpoint], is_first_attempt: bool
) -> Sequence[Endpoint]:
    """A trial that is due takes the next request with no session, since a cold cache might never win one."""
    home, now = request.session_endpoint, request.now
    if is_first_attempt and not home:
        due = [each for each in candidates if each.health.on_trial and _accepts_new_work(each, now)]
        if due:
            return due
    servers = dict.fromkeys(each.server for each in candidates)  # A server's ranks are drawn together.
    drawn = {each for each in servers if each.name == home or random.random() < each.health.share(now)}
    return [each for each in candidates if each.server in drawn] or candidates


def waits_for(ticket: Ticket) -> Hashable:
    """Requests that are equal in this have the same candidates."""
    offered = None if isinstance(ticket.offered, Serving) else tuple(ticket.offered)
    request = ticket.request
    # Names that no endpoint lists share one line, or a client could make as many lines as waiters.
    model, pool = request.model, request.pool
    line_name = model if not model or model in pool.models else pool.base_of_adapter(model)
    # Only a rank that exists changes the candidates, which bounds the number of lines.
    named = request.named_rank if request.named_rank in range(MAX_RANKS) else None
    ranks = (request.can_pin_rank_since, named) if request.pool.has_ranks else None
    return line_name, request.version, request.pinned, offered, ticket.avoid, ranks


def _accepts_new_work(endpoint: Endpoint, now: float) -> bool:
    """It does not while it turns requests away, or while it has its one trial request."""
    health = endpoint.health
    leases = endpoint.server.leases
    in_trial = health.on_trial and any(lease.started_at >= health.tried_since for lease in leases)
    return health.busy_until <= now and not in_trial


def _no_endpoint(request: Request) -> Refused:
    endpoints = [endpoint for endpoint in request.pool.endpoints if decodes(endpoint)]
    kind = "decode endpoints" if request.pool.config.split else "endpoints"
    if request.pinned:
        cause = "the endpoint that holds the stored response is not ready"
    elif not endpoints:
        cause = f"it has no {kind}"
    elif any(endpoint.state is State.READY for endpoint in endpoints):
        cause = f"none of its ready {kind} lists that model"
    else:
        cause = f"its {kind} are {' or '.join(sorted({endpoint.state for endpoint in endpoints}))}"
    message = f"The pool {request.pool.name!r} cannot serve {quoted(request.model)} now: {cause}."
    return Refused(503, "no_endpoint", message, retry_after=2)
