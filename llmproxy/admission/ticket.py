"""A request's standing with admission, across all its attempts."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.scheduling.request import Request
from llmproxy.telemetry.records import RequestRecord


class Ticket:
    """The lease is put here as it is taken, so its owner can release it even if cancelled while queued."""

    __slots__ = ("avoid", "lease", "minted", "offered", "record", "request", "session_key")

    def __init__(self, request: Request, record: RequestRecord, session_key: bytes, minted: bool) -> None:
        self.request, self.record, self.session_key, self.minted = request, record, session_key, minted
        self.offered: Sequence[Endpoint] = ()
        self.avoid: tuple[Endpoint, ...] = ()  # where an attempt has failed
        self.lease: Lease | None = None
