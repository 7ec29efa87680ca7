"""One attempt on one prefill server, and what it says of that server's health."""

import asyncio
from time import monotonic

from llmproxy.config.schema import Split
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.roles import bootstrap_port
from llmproxy.fleet.spec import EndpointSpec
from llmproxy.gateway.attempt import Outcome
from llmproxy.gateway.deadlines import Patience
from llmproxy.gateway.judge import Judge
from llmproxy.gateway.sending import Sender
from llmproxy.gateway.split.sinks import PrefillReply
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import CannotPair, Concurrent, Pair, Peer
from llmproxy.protocol.split.terms import Terms
from llmproxy.telemetry.records import Attempt
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.failure import Failure
from llmproxy.upstream.fetch import fetch

_DIRECTORY_TIMEOUT = 3.0
# The server itself may be sound after these, so it is not passed over for the rest of the request.
_OUTDATED = (Failure.STALE, Failure.NO_SUCH_RANK)
_BAD_REQUEST = (400, 413, 422)
_CANCELLED = "cancelled"  # The client left, or the decode leg ended first.


def is_success(outcome: Outcome) -> bool:
    return outcome.failure is None and outcome.status < 300 and not outcome.error


class Prefill:
    """A good reply counts for its server only once the blocks have been read.

    Otherwise a server that answers well, but whose blocks nobody can reach, would never be ejected.
    """

    def __init__(self, lease: Lease, record: Attempt, sender: Sender, api: Api) -> None:
        self.lease = lease
        self.outcome: Outcome | None = None  # It is also set when the leg is cancelled.
        self.problem = ""  # Why no blocks came of it.
        self.replied_at = 0.0
        self._record = record
        self._sender = sender
        self._api = api
        self._judge = Judge()
        self._has_replied_well = False
        self._is_served = False  # The decode server has output for the request.

    @property
    def is_to_be_avoided(self) -> bool:
        return bool(self.problem) and not (self.outcome and self.outcome.failure in _OUTDATED)

    @property
    def another_may_succeed(self) -> bool:
        """It would not if the request itself is bad, or if a good reply has left nothing to read."""
        return not (self._has_replied_well or (self.outcome and self.outcome.status in _BAD_REQUEST))

    @property
    def failure_in_words(self) -> str:
        return f"The prefill on {self.lease.endpoint.name} failed: {self.problem}."

    async def pair(self, connector: Concurrent, terms: Terms, config: Split) -> Pair:
        server = self.lease.endpoint
        host = f"[{server.spec.host}]" if ":" in server.spec.host else server.spec.host
        port = bootstrap_port(server.spec, config)
        directory = await self._read_directory(connector.directory, port) if connector.directory else {}
        peer = Peer(host, port, self.lease.engine.rank, len(server.ranks) or 1)
        pair = connector.pair(self._api, terms, peer, directory)
        self.lease.pinned_rank = pair.rank
        return pair

    def message(self, body: bytes) -> list[bytes]:
        return self._sender.message(self.lease, body, is_changed=True)

    async def send(self, message: list[bytes], patience: Patience | None = None) -> Json:
        """Gives the reply, which is empty if it was streamed, or raises `CannotPair`."""
        reply = PrefillReply()
        reader = reader_for(self._api)
        try:
            # The reply takes as long as a first token does, so it has a stream's time limits.
            outcome = await self._sender.send(self.lease, message, reader, reply, True, patience)
        except asyncio.CancelledError:
            self.outcome = self._sender.abandoned
            self._record.failure = self._record.failure or _CANCELLED
            raise
        self.outcome = outcome
        self.replied_at = reply.began_at
        if not is_success(outcome):
            self._record.failure = outcome.failure or ""
            self._judge.judge(self.lease, outcome)
            self.lease.turned_down()
            raise CannotPair(_in_words(outcome))
        self._has_replied_well = True
        now = monotonic()
        self._record.first_token = now - self.lease.started_at
        self.lease.first_token(now)
        self.lease.completed(0)
        self.lease.release()
        if self._is_served:
            self.request_was_served()
        return parse_object(reply.body) or {}

    def failed(self, problem: str) -> None:
        self.problem = problem
        self._record.failure = self._record.failure or Failure.REJECTED
        if self.outcome is None:
            self.lease.turned_down()
        self.lease.release()

    def transfer_failed(self) -> None:
        """This is held against the prefill server if the decode server then serves the request alone."""
        self.problem = "the decode server could not read its blocks"
        self._record.failure = Failure.SERVER_ERROR
        self._suspect(self.problem)

    def request_was_served(self) -> None:
        """The request is sound, so what went wrong here was the server's fault."""
        self._is_served = True
        if self.problem:
            self._judge.convict_suspect()
        elif self._has_replied_well and self.outcome:
            self._judge.judge(self.lease, self.outcome)

    async def _read_directory(self, path: str, port: int) -> Json:
        """It is never kept: a decode server would wait minutes for an engine that has since restarted."""
        server = self.lease.endpoint
        bootstrap = EndpointSpec(server.spec.host, port, server.name)
        # The page is plain HTTP, so it is not sent the pool's key.
        connector = Connector()
        try:
            page = await fetch(connector, bootstrap, path, _DIRECTORY_TIMEOUT)
        finally:
            connector.close()
        if page.status == 200 and (directory := parse_object(page.body)) is not None:
            return directory
        problem = f"its bootstrap server on port {port} did not list its engines ({page})"
        if page.failure is not Failure.EXHAUSTED:
            self._suspect(problem)
        raise CannotPair(problem)

    def _suspect(self, problem: str) -> None:
        """As with a 500, the server is blamed only once another has served the request."""
        server_error = Outcome(Failure.SERVER_ERROR, problem, 500, False, False, 0.0, None, None)
        self._judge.judge(self.lease, server_error)


def _in_words(outcome: Outcome) -> str:
    if outcome.failure is Failure.REJECTED:
        return "its reply is too large"
    status = outcome.error.status if outcome.error and outcome.status < 300 else outcome.status
    return outcome.detail or f"status {status}"
