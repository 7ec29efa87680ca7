"""The ways in which an exchange with an endpoint fails."""

from enum import StrEnum


class Failure(StrEnum):
    """How an attempt on an endpoint went wrong. The values are metric labels."""

    REFUSED = "refused"  # nothing listens there
    UNREACHABLE = "unreachable"  # no connection for another reason: a time-out, a name, a certificate
    EXHAUSTED = "out_of_descriptors"  # our own fault, not the endpoint's
    STALE = "stale"  # a kept connection was closed just as we used it
    NO_SUCH_RANK = "no_such_rank"  # The server has fewer data-parallel ranks than at its last scrape.
    RESET = "reset"
    MALFORMED = "malformed"
    TIMEOUT = "timeout"
    BUSY = "busy"  # 503
    BAD_GATEWAY = "bad_gateway"  # 502
    SERVER_ERROR = "server_error"  # any other 5xx
    ABORTED = "aborted"  # the engine ended the request with finish_reason "abort"
    OVERDUE = "overdue"  # No token came before a fallback was due.
    REJECTED = "rejected"  # The reply could not be joined to the stream that it was to continue.
    CLIENT_LEFT = "client_left"


OUTDATED = (Failure.STALE, Failure.NO_SUCH_RANK)  # What we knew of the endpoint was no longer true.


class ConnectError(Exception):
    def __init__(self, failure: Failure, detail: str) -> None:
        super().__init__(detail)
        self.failure = failure


def ran_out(limit: str, seconds: float) -> str:
    """Gives the detail of a TIMEOUT."""
    return f"timeouts.{limit} ({seconds:g} s) ran out"
