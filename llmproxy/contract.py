"""The contract between a relay, which moves a request's bytes, and the dispatcher, which decides about it.

    open(Arrival)        -> Send | Refuse
    next(number, Report) -> Send | Refuse | Finish
    close(number, Report, Result)

A retry, a fallback, a resume and another prefill are each the next `Send`. A good request needs no `next`,
and an event needs no message at all. In one process these are plain calls. A worker makes them over a link,
so every message is a plain value that can be pickled. Moments are on the machine's monotonic clock.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple, Protocol

from llmproxy.config import schema
from llmproxy.protocol.batch_calls import BatchAnswer, BatchQuestion
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.facts import EngineError, Usage
from llmproxy.protocol.replies.reader import Reading
from llmproxy.protocol.resume.obstacles import NotResumable
from llmproxy.protocol.split.connectors import Peer
from llmproxy.protocol.turns import History, Turn

CLIENT_LEFT = 499  # This is the status of a request whose client left before it got one.
COUNT_TIMEOUT = 10.0  # An endpoint has this long to count or to decode tokens.

# What a relay sends.


class Inbound(NamedTuple):
    """What a span says about how a request arrived."""

    scheme: str
    query: str
    http_version: str
    host: str  # The `Host` header.
    user_agent: str
    traceparent: str


class RequestLine(NamedTuple):
    """What is recorded of every request, even of one that is turned away unread."""

    id: str
    method: str
    path: str
    client_address: str
    started: float
    inbound: Inbound | None  # It is set only while tracing is on.


class Arrival(NamedTuple):
    """An inference request whose body has been read."""

    number: int  # It names the request in all later messages, and is unique within its relay.
    line: RequestLine
    path: str  # Unlike the one that is recorded, it is whole.
    headers: Mapping[str, str]
    facts: BodyFacts
    size: int  # Of the body.


class Outcome(NamedTuple):
    """How one exchange with one endpoint ended."""

    failure: Failure | None
    detail: str  # The failure in words.
    status: int  # 0 when no head came.
    is_whole: bool  # The back end ended its reply properly, though the reply may report a failure.
    has_output: bool
    heard_at: float  # When the endpoint last sent anything that was not a keep-alive.
    usage: Usage | None
    error: EngineError | None

    @property
    def is_success(self) -> bool:
        return self.failure is None and self.status < 300 and not self.error

    @property
    def reported_status(self) -> int:
        """A stream begins with 200, so the status of its error is in an event."""
        return self.error.status if self.error and self.status < 300 else self.status


class Cut(NamedTuple):
    """The state of a stream that has delivered output and lacks its end."""

    has_progressed: bool  # The last attempt added to it.
    lacks_only_closing: bool  # The relay can end it well even if no server goes on with it.
    refusal: NotResumable | None  # What keeps the stream, or the last server, from going on.


class Report(NamedTuple):
    """What came of a `Send`."""

    outcome: Outcome
    reading: Reading
    can_start_over: bool  # The client has had nothing that it must not get twice.
    cut: Cut | None = None


class PrefillEnding(Enum):
    REPLIED = auto()  # Its blocks are there to be read.
    CANCELLED = auto()  # The client left, a fallback was due, or the decode leg ended first.
    FAILED = auto()  # The exchange failed as any other may.
    SILENT = auto()  # It timed out, but may only have been waiting for the decode server.
    UNLISTED = auto()  # Its bootstrap server did not name its engine.
    REFUSED = auto()  # It called the request bad.
    EMPTY = auto()  # It answered well, but named no blocks.
    UNSUITABLE = auto()  # Its connector cannot hand this request over.
    EXPIRED = auto()  # Its blocks were near the end of their lease before the decode server had the request.
    UNREAD = auto()  # The decode server failed with its blocks.


class PrefillReport(NamedTuple):
    ending: PrefillEnding
    problem: str  # Why no blocks came of it.
    outcome: Outcome | None  # None unless its exchange says something of the server.


class Progress(NamedTuple):
    """The state of a running attempt, which its relay reports about once a second."""

    number: int
    is_prefill: bool
    at: float  # Whatever the endpoint sent before this moment has been read.
    heard_at: float
    streams: bool
    has_output: bool
    can_start_over: bool
    can_resume: bool


class Result(NamedTuple):
    """What the client got."""

    status: int
    error: str = ""  # Our own error's code, or the failure that cut the reply.
    message: str = ""


class Purpose(Enum):
    CONTINUE = auto()  # The answer is a `History`.
    RETRIEVE = auto()  # It is the response.
    DELETE = auto()  # It is empty.


class Lookup(NamedTuple):
    """A question about a response that the gateway keeps."""

    purpose: Purpose
    response: str  # It is empty if only items are wanted.
    references: tuple[str, ...] = ()


# What the dispatcher sends.


class Target(NamedTuple):
    """An endpoint, with the headers that a request needs for it."""

    spec: EndpointSpec
    rank: int | None  # The data-parallel rank to ask for.
    tag: str  # It names the request in the engine's KV events.
    dropped_headers: frozenset[bytes]  # Those of the client's that must not pass, in lower case.
    vllm_checkpoint: str  # On the Responses API, it names the tokenizer of a server that can list its tokens.
    is_known_engine: bool  # We can read its metrics. All such engines say why a text has ended.


class Edits(NamedTuple):
    """How the body that is sent differs from the one that the client wrote."""

    members: Mapping[str, object]  # None removes a member.
    media_salt: str  # If it is not empty, the ids of media are salted with it.


class Prefill(NamedTuple):
    """The server that computes the prompt, in a pool that splits prefill from decode."""

    target: Target
    peer: Peer


class Send(NamedTuple):
    """The order to make one attempt. After a `Cut`, the attempt continues the stream."""

    pool: str
    target: Target
    edits: Edits | None
    # These three are header lines for the client. The last are true only once the attempt delivers content.
    reply_headers: str
    attempt_headers: str
    content_headers: str
    prefill: Prefill | None
    # Unless it is 0, the endpoint also counts the prompt, which is reported under this number.
    prompt_count: int
    may_give_way: bool  # A fallback may become due, so progress is reported at every tick.


class Refuse(NamedTuple):
    """The order to end with this error."""

    status: int
    code: str
    message: str
    retry_after: int | None
    reply_headers: str = ""

    def error(self) -> Refused:
        return Refused(self.status, self.code, self.message, self.retry_after)


class Finish(NamedTuple):
    """The order to end with what the last attempt gave."""

    outcome: Outcome | None = None  # That of its prefill, if the client is to be told of that instead.


Order = Send | Refuse | Finish


class Abort(NamedTuple):
    """The order to end an attempt, unless its endpoint has been heard from since `heard_at`."""

    is_prefill: bool
    heard_at: float
    failure: Failure
    detail: str


class Page(NamedTuple):
    """A whole reply of the gateway's own."""

    status: int
    content_type: str
    body: bytes


class PoolSettings(NamedTuple):
    api_key: str | None
    authorities: str  # The certificates that its servers must be signed by, as PEM. Empty means the system's.
    timeouts: schema.Timeouts
    resume: schema.Resume
    split: schema.Split | None
    is_external: bool


class Settings(NamedTuple):
    """The part of the config that a relay needs."""

    key_names: Mapping[bytes, str] | None  # By the keys' digests. None lets anyone call.
    limits: schema.Limits
    timeouts: schema.Timeouts
    tls: schema.Tls | None
    cors_origins: tuple[str, ...]
    exposed_headers: tuple[str, ...]  # Those of the dispatcher's that a browser's page may read.
    own_headers: frozenset[bytes]  # The dispatcher gives these to clients, so a back end's do not pass.
    exposes_metrics: bool
    is_traced: bool
    keeps_responses: bool
    pools: Mapping[str, PoolSettings]


class ToDispatcher(Protocol):
    """What a relay may ask and tell. A request that was opened is always closed."""

    async def open(self, arrival: Arrival) -> Order: ...

    async def next(self, number: int, report: Report) -> Order: ...

    def close(self, number: int, report: Report | None, result: Result) -> None:
        """`report` is that of the last `Send`, unless `next` has had it. It is harmless twice."""

    def first_token(self, number: int, at: float) -> None: ...

    def stored(self, number: int, response_id: str) -> None:
        """The client is getting a response that its endpoint may store."""

    def resumed(self, number: int) -> None:
        """The client is getting the rest of a cut stream."""

    def prefilled(self, number: int, report: PrefillReport) -> None: ...

    def prompt_counted(self, count: int, status: int, tokens: int) -> None:
        """It may come after `close`. `tokens` is 0 if the endpoint gave no count."""

    def progress(self, attempts: list[Progress]) -> None: ...

    async def page(self, path: str, headers: Mapping[str, str]) -> Page | Refuse:
        """Gives the list of models, the metrics or the answer to a probe."""

    async def look_up(self, headers: Mapping[str, str], lookup: Lookup) -> History | bytes | Refuse | None:
        """Gives None if an engine has the response, so that the request must be opened as it is."""

    async def keep(self, key_name: str, turn: Turn) -> bool:
        """Says whether the response is now stored."""

    async def batches(self, headers: Mapping[str, str], question: BatchQuestion) -> BatchAnswer | Refuse:
        """Answers about files and batch jobs."""

    def log(self, line: RequestLine, key_name: str, result: Result) -> None:
        """Records a request that was never opened."""


class ToRelay(Protocol):
    """What the dispatcher may tell a relay unasked."""

    def configure(self, settings: Settings) -> None: ...

    def held(self, number: int, pool: str, reply_headers: str) -> None:
        """A stream will wait for some time, so its client needs heartbeats."""

    def abort(self, number: int, abort: Abort) -> None: ...
