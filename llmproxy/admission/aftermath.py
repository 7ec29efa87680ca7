"""What admission finds out after a failed attempt, before it lets the request go to another endpoint.

A dead engine answers 500, and so does one that the request has just killed. Neither the reply nor a probe
tells them apart. But if the next server passes a probe just before it gets the request, and then dies too,
the request is the likely cause. So a request gets past any number of dead servers, and kills two at most.
"""

from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused, quoted

CRASHES_ENGINES = "crashes_engines"
MODEL_NOT_FOUND = "model_not_found"
_MAX_CRASHES = 2


async def review(ticket: Ticket, last: Lease | None) -> None:
    """Raises `Refused` if the request may go no further in its pool."""
    request = ticket.request
    pool = request.pool
    if last and last.lacked_adapter:
        await pool.checks.list_models()
        if not any(endpoint.serves(request.model) for endpoint in pool.endpoints):
            raise Refused(404, MODEL_NOT_FOUND, f"The adapter {quoted(request.model)} is no longer loaded.")
    ticket.note_attempt(last)
    if len(ticket.broken) >= _MAX_CRASHES and not pool.config.external:
        servers = {lease.endpoint: lease for lease in ticket.broken}
        if sum([await has_crashed(lease) for lease in servers.values()]) >= _MAX_CRASHES:
            message = "Two engines went down while they had this request, so it is not sent to a third."
            raise Refused(502, CRASHES_ENGINES, message)


async def has_crashed(lease: Lease) -> bool:
    """Whether the server on which an attempt broke is dead or hung."""
    health = lease.endpoint.health
    if not health.is_down:
        await lease.pool.checks.probe(lease.endpoint)
    return health.is_down


async def is_fit(ticket: Ticket, lease: Lease) -> bool:
    """Whether the endpoint that was picked may have a request that has broken on another."""
    endpoint = lease.endpoint
    if endpoint.state is not State.READY or endpoint in ticket.avoid:
        return True  # It is the last resort.
    after_hang = any(each.endpoint.health.is_hung for each in ticket.broken)
    answered = await lease.pool.checks.probe(endpoint, with_engine=after_hang)
    return answered and endpoint.state is State.READY and not endpoint.health.is_down
