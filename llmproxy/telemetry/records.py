"""What is kept of a request: enough for its metrics, its log line and an explanation. No prompt text."""

import time
from collections import deque
from collections.abc import Iterator

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.replies.facts import Usage
from llmproxy.scheduling.scheduler import Decision
from llmproxy.upstream.failure import Failure

RECENT_REQUESTS = 1000
CLIENT_LEFT = 499  # the status of a request whose client left before it got one


class Attempt:
    __slots__ = ("decision", "failure")

    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self.failure = ""


class RequestRecord:
    """Times are in seconds."""

    def __init__(self, request_id: str, method: str, path: str) -> None:
        self.id, self.method, self.path = request_id, method, path
        self.started = time.monotonic()
        self.attempts: list[Attempt] = []
        self.traceparent = ""  # the client's header
        self.key_name = self.pool = self.target = ""
        self.model = ""  # as the client named it, if that name is known to us
        self.stream = False
        self.pinned = False  # it had to go to the endpoint that holds a stored response
        self.endpoint: Endpoint | None = None  # of the last attempt
        self.session_endpoint = ""  # where the session was bound when the request came
        self.prompt_tokens = self.predicted_cached = 0  # our estimates
        self.usage: Usage | None = None
        self.queued = self.scheduling = 0.0
        self.first_token: float | None = None  # since `started`; streams only
        self.duration: float | None = None  # None while it runs
        self.status = 0
        self.error = ""  # our own error's code, or the failure that cut the reply

    @property
    def failed(self) -> bool:
        """A client that leaves is no failure."""
        refused = self.status >= 400 and self.status != CLIENT_LEFT
        return refused or self.error not in ("", Failure.CLIENT_LEFT)

    @property
    def session(self) -> str:
        if not self.session_endpoint or not self.endpoint:
            return "new"
        return "hit" if self.endpoint.name == self.session_endpoint else "moved"


class RecentRequests:
    """Every request adds and only an operator reads, so it is the reader who searches."""

    def __init__(self) -> None:
        self._records: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self.add = self._records.appendleft

    def get(self, request_id: str) -> RequestRecord | None:
        return next((record for record in self._records if record.id == request_id), None)

    def newest_first(self) -> Iterator[RequestRecord]:
        """Of two with one id, only the later."""
        seen = set()
        for record in self._records:
            if record.id not in seen:
                seen.add(record.id)
                yield record
