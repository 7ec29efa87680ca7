"""What is kept of a request: enough for its metrics, its log line and an explanation. No prompt text."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain

from llmproxy.contract import CLIENT_LEFT, Inbound
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.facts import Usage
from llmproxy.scheduling.scheduler import Decision

RECENT_REQUESTS = 1000


class AttemptRecord:
    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self.failure = ""
        self.first_token: float | None = None  # Seconds since the pick. Only a stream has one.
        self.cached: int | None = None  # The predicted cached tokens. Only a prefill leg keeps them here.
        self.split: SplitRecord | None = None  # Only an attempt in a pool with `split` has one.


class SplitResult(StrEnum):
    """With any but the first two, the decode server computed the prompt. The values are metric labels."""

    SPLIT = "split"
    CANCELLED = "cancelled"  # The client left during the prefill, or a fallback was due.
    SHORT = "short"  # The decode server lacked fewer than `min_uncached` tokens.
    UNSUPPORTED = "unsupported"  # It is a kind of request that cannot be split.
    NO_ENDPOINT = "no_endpoint"
    PREFILL_FAILED = "prefill_failed"
    TRANSFER_FAILED = "transfer_failed"  # The decode server could not read the prefill server's blocks.
    EXPIRED = "expired"  # The blocks' lease was near its end before the decode server had the request.


@dataclass(slots=True)
class SplitRecord:
    """Whether one attempt was split, and with whom."""

    pool: str
    result: SplitResult = SplitResult.SPLIT
    reason: str = ""  # Why it was not split, as a sentence.
    prefills: list[AttemptRecord] = field(default_factory=list)

    @property
    def prefill(self) -> AttemptRecord | None:
        """The leg whose blocks the decode server was sent to read."""
        return self.prefills[-1] if self.prefills and self.result is SplitResult.SPLIT else None


class RequestRecord:
    """What is known of a request, for telemetry alone. It is filled in as the request goes on.

    Times are in seconds. It is no dataclass, because compiled code takes ten times as long to build one.
    """

    client_address: str = ""
    inbound: Inbound | None = None  # It is set only while tracing is on.
    rank: int | None = None  # The data-parallel rank of `endpoint`, if it is known.
    key_name: str = ""
    user: str = ""  # The body's `user`. It may be any text.
    model: str = ""  # As the client named it, if that name is known to us.
    requested_model: str = ""  # As the client named it. It may be any text, so it is never a label.
    pool: str = ""
    target: str = ""
    stream: bool = False
    pinned: bool = False  # It had to go to the endpoint that holds a stored response.
    endpoint: Endpoint | None = None  # Of the last attempt.
    session_endpoint: str = ""  # Where the session was bound when the request came.
    prompt_tokens: int = 0  # Our estimate.
    predicted_cached: int = 0
    usage: Usage | None = None  # As the engine reported it for a whole reply.
    metered: Usage | None = None  # What the request was counted as.
    is_estimated: bool = False
    is_demoted: bool = False  # Its key was over a budget, so it ran as background work.
    queued: float = 0.0  # It has only the waits that have ended.
    waits_for: str = ""  # It is empty unless the request waits now.
    waiting_since: float = 0.0
    held: float = 0.0  # The part of `queued` in which it could have gone, but was held.
    hold_reason: str = ""
    is_held: bool = False
    fallbacks: tuple[str, ...] = ()  # The targets that it was passed on to.
    resumes: tuple[str, ...] = ()  # For each cut, `resumed` or what stood in the way.
    resume_obstacle: str = ""  # The same in words.
    scheduling: float = 0.0
    first_token: float | None = None  # Since `started`. Only a stream has one.
    duration: float | None = None  # None while it runs.
    status: int = 0
    reply_id: str = ""  # This is the id in the body of its reply.
    error: str = ""  # Our own error's code, or the failure that cut the reply.
    message: str = ""  # Of the error that the client got. An engine's may quote the request: never log it.

    def __init__(self, id: str, method: str, path: str, started: float | None = None) -> None:
        self.id = id
        self.method = method
        self.path = path
        self.started = time.monotonic() if started is None else started
        self.attempts: list[AttemptRecord] = []

    @property
    def failed(self) -> bool:
        """A client that leaves is no failure."""
        refused = self.status >= 400 and self.status != CLIENT_LEFT
        return refused or self.error not in ("", Failure.CLIENT_LEFT)

    @property
    def split(self) -> SplitRecord | None:
        """That of the last attempt at the whole reply. An attempt that resumes a stream has none."""
        for attempt in reversed(self.attempts):
            if attempt.split:
                return attempt.split if attempt.split.pool == self.pool else None
        return None

    @property
    def session(self) -> str:
        if not self.session_endpoint or not self.endpoint:
            return "new"
        return "hit" if self.endpoint.name == self.session_endpoint else "moved"


class RecentRequests:
    """Every request adds and only an operator reads, so it is the reader who searches.

    Beside the latest requests it keeps as many again that have ended, shared equally among the keys. So a
    busy key cannot push out all of a quiet one's.
    """

    def __init__(self) -> None:
        self._records: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._by_key: dict[str, deque[RequestRecord]] = {}
        self.add = self._records.appendleft

    def keep_for_key(self, record: RequestRecord) -> None:
        if not record.key_name:
            return
        if record.key_name not in self._by_key:
            self._by_key[record.key_name] = deque()
            share = max(RECENT_REQUESTS // len(self._by_key), 1)
            self._by_key = {name: deque(kept, share) for name, kept in self._by_key.items()}
        self._by_key[record.key_name].append(record)

    def kept(self) -> list[RequestRecord]:
        """A record may be listed twice."""
        return list(chain(self._records, *map(reversed, self._by_key.values())))

    def get(self, request_id: str) -> RequestRecord | None:
        return next((record for record in self.kept() if record.id == request_id), None)

    def newest_first(self) -> Iterator[RequestRecord]:
        """Yields the latest requests. Of two with one id, it yields only the later."""
        seen = set()
        for record in self._records:
            if record.id not in seen:
                seen.add(record.id)
                yield record
