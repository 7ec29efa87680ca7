"""Makes one request's attempts on one pool's endpoints."""

import asyncio
from collections.abc import Callable
from functools import partial

from llmproxy.dispatch.routing import Destination
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.replies.reader import Reader
from llmproxy.relay.attempt import Attempt, Outcome
from llmproxy.relay.deadlines import Deadlines, Patience
from llmproxy.relay.endings import Endings, HeldEnding
from llmproxy.relay.forwarding import Forwarded
from llmproxy.relay.pacing import Pacer
from llmproxy.relay.sink import Sink
from llmproxy.relay.watchdog import Watchdog
from llmproxy.upstream.fetch import Page, fetch_reply

_CHECK_TIMEOUT = 10.0


class Sender:
    def __init__(
        self,
        destination: Destination,
        forwarded: Forwarded,
        watchdog: Watchdog,
        pacer: Pacer,
        has_somewhere_to_go: Callable[[], bool],
        on_first_token: Callable[[float], None],
        endings: Endings | None = None,
    ) -> None:
        self.abandoned: Outcome | None = None  # Of an attempt that was cancelled.
        self._destination = destination
        self._forwarded = forwarded
        self._watchdog = watchdog
        self._pacer = pacer
        self._has_somewhere_to_go = has_somewhere_to_go
        self._on_first_token = on_first_token
        self._endings = endings

    def for_prefills(self) -> "Sender":
        """A prefill always has somewhere else to go, and its token is not the client's first."""
        forwarded = self._forwarded.without_rank()
        return Sender(self._destination, forwarded, self._watchdog, self._pacer, lambda: True, lambda _: None)

    async def send(
        self,
        lease: Lease,
        message: list[bytes],
        reader: Reader,
        sink: Sink,
        streams: bool,
        patience: Patience | None = None,
        is_question: bool = False,
    ) -> Outcome:
        endings, held = self._endings, None
        if endings and not is_question and endings.applies_to(lease):
            sink = held = HeldEnding(sink, reader)
        deadlines = Deadlines(self._destination.timeouts, streams, self._has_somewhere_to_go, patience)
        attempt = Attempt(lease, reader, sink, deadlines, self._watchdog, self._pacer, self._on_first_token)
        try:
            await attempt.exchange(self._destination.connector, lease.endpoint.spec, message)
            if endings and held and held.is_holding and attempt.outcome().is_whole:
                ask = partial(self.ask_aside, lease, timeout=_CHECK_TIMEOUT)
                await endings.conclude(held, lease, reader, ask)
        except asyncio.CancelledError:
            attempt.client_left()
            self.abandoned = attempt.outcome()
            raise
        return attempt.outcome()

    def message(self, lease: Lease, body: bytes, is_changed: bool, path: str = "") -> list[bytes]:
        if self._endings and not path and self._endings.applies_to(lease):
            body, is_changed = self._endings.asking_for_tokens(body), True
        return self._forwarded.message(self._destination.connector, lease, body, is_changed, path)

    async def stream(self, lease: Lease, body: bytes, reader: Reader, sink: Sink) -> Outcome:
        """Sends a body of our own to the client's route."""
        return await self.send(lease, self.message(lease, body, True), reader, sink, True)

    async def ask(self, lease: Lease, path: str, body: bytes, sink: Sink) -> Outcome:
        """The answer takes no longer than a first token, so it has a stream's time limits."""
        message = self.message(lease, body, True, path)
        return await self.send(lease, message, Reader(), sink, True, is_question=True)

    async def ask_aside(self, lease: Lease, path: str, body: bytes, timeout: float) -> Page:
        """This is no attempt, so it may outlast the request and has no bearing on it."""
        message = self.message(lease, body, True, path)
        return await fetch_reply(self._destination.connector, lease.endpoint.spec, message, timeout)
