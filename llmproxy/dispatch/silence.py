"""Decides when an attempt that is silent should be given up, from what is known of its endpoint."""

from collections.abc import Callable

from llmproxy.config.schema import Timeouts
from llmproxy.contract import Abort, Progress
from llmproxy.dispatch.fallbacks import Fallbacks
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.failure import Failure, ran_out


def abort_for(
    progress: Progress,
    lease: Lease,
    timeouts: Timeouts,
    can_move: Callable[[Progress], bool],
    fallbacks: Fallbacks | None,
) -> Abort | None:
    """`fallbacks` are those that the attempt gives way to when they are due."""
    health, now, heard_at = lease.endpoint.health, progress.at, progress.heard_at
    # An engine withholds a tool call until it is whole. So unless the operator has chosen a limit, a stream
    # is idle only while its engine is not seen to compute either.
    may_be_idle = progress.streams and progress.has_output and timeouts.idle_is_default
    # With nowhere to go a request waits on, since a draining server may be at work on its reply.
    if health.has_stopped(now, heard_at) and (progress.has_output or can_move(progress)):
        failure, detail = Failure.RESET, "it has stopped listening and sends nothing"
    elif health.is_frozen(now, heard_at) and can_move(progress):
        failure, detail = Failure.RESET, "it fails its probes and sends nothing"
    elif health.is_stuck(now, heard_at, progress.has_output) and can_move(progress):
        failure, detail = Failure.RESET, health.halt or "its engine makes no progress"
    elif fallbacks and not progress.has_output and now >= fallbacks.due_at:
        failure, detail = Failure.OVERDUE, "no token came before the fallback's `after`"
    elif may_be_idle and now >= max(heard_at, health.progress_at) + timeouts.idle:
        failure, detail = Failure.TIMEOUT, ran_out("idle", timeouts.idle)
    else:
        return None
    return Abort(progress.is_prefill, heard_at, failure, detail)
