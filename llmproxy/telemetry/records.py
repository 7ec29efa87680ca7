"""What is kept of a request: enough for its metrics, its log line and an explanation. No prompt text."""

import time
from collections import OrderedDict
from collections.abc import Iterator

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.reply import Usage
from llmproxy.scheduling.scheduler import Decision
from llmproxy.upstream.failure import Failure

RECENT_REQUESTS = 1000


class Attempt:
    __slots__ = ("decision", "failure")

    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self.failure = ""


class RequestRecord:
    """Times are in seconds. The class holds the defaults, so that a new record costs next to nothing."""

    traceparent = ""  # the client's header
    key_name = ""
    model = ""  # as the client named it, if that name is known to us
    target = ""
    pool = ""
    stream = False
    endpoint: Endpoint | None = None  # of the last attempt
    session_endpoint = ""  # where the session was bound when the request came
    prompt_tokens = 0  # our estimate
    predicted_cached = 0
    usage: Usage | None = None
    queued = 0.0
    scheduling = 0.0
    first_token: float | None = None  # since `started`; streams only
    duration: float | None = None  # None while it runs
    status = 0  # 499 when the client left before it got one
    error = ""  # our own error's code, or the failure that cut the reply

    def __init__(self, request_id: str, method: str, path: str) -> None:
        self.id, self.method, self.path = request_id, method, path
        self.started = time.monotonic()
        self.attempts: list[Attempt] = []

    @property
    def failed(self) -> bool:
        """A client that leaves is no failure."""
        return (self.status >= 400 and self.status != 499) or self.error not in ("", Failure.CLIENT_LEFT)

    @property
    def session(self) -> str:
        if not self.session_endpoint or not self.endpoint:
            return "new"
        return "hit" if self.endpoint.name == self.session_endpoint else "moved"


class RecentRequests:
    def __init__(self) -> None:
        self._records: OrderedDict[str, RequestRecord] = OrderedDict()

    def add(self, record: RequestRecord) -> None:
        """Of two with one id, the later stays."""
        records = self._records
        records.pop(record.id, None)
        records[record.id] = record
        if len(records) > RECENT_REQUESTS:
            records.popitem(last=False)

    def get(self, request_id: str) -> RequestRecord | None:
        return self._records.get(request_id)

    def newest_first(self) -> Iterator[RequestRecord]:
        return reversed(self._records.values())
