"""Makes the exchanges of one request with one endpoint."""

import asyncio
from collections.abc import Callable

from llmproxy.contract import COUNT_TIMEOUT, Outcome, Target
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import as_count
from llmproxy.protocol.replies.reader import Reader
from llmproxy.relay.attempt import Attempt, Watcher
from llmproxy.relay.deadlines import Deadlines
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.endings import Endings, HeldEnding
from llmproxy.relay.forwarding import request_head
from llmproxy.relay.resources import Resources, Upstream
from llmproxy.relay.sink import Sink
from llmproxy.upstream.fetch import Page, fetch_reply


class Sender:
    def __init__(
        self,
        resources: Resources,
        upstream: Upstream,
        target: Target,
        client: Downstream,
        request_id: str,
        must_be_read: bool,
        may_give_way: bool,
        endings: Endings | None,
        watcher: Watcher,
    ) -> None:
        self.target = target
        self.attempt: Attempt | None = None  # The one that is running.
        self.abandoned: Outcome | None = None  # Of an attempt that was cancelled.
        self._resources = resources
        self._upstream = upstream
        self._client = client
        self._request_id = request_id
        self._must_be_read = must_be_read
        self._may_give_way = may_give_way
        self._endings = endings
        self._watcher = watcher

    def message(self, body: bytes, is_changed: bool = True, path: str = "") -> list[bytes]:
        """`send` empties the list, so that a long reply does not keep its request in memory."""
        if self._endings and not path:
            body, is_changed = self._endings.asking_for_tokens(body), True
        client, upstream = self._client, self._upstream
        head = request_head(
            client, upstream, self.target, self._request_id, self._must_be_read, len(body), is_changed, path
        )
        return [head, body]

    async def send(
        self, message: list[bytes], reader: Reader, sink: Sink, streams: bool, is_question: bool = False
    ) -> Outcome:
        resources, upstream, endings = self._resources, self._upstream, self._endings
        held = HeldEnding(sink, reader) if endings and not is_question else None
        deadlines = Deadlines(upstream.settings.timeouts, streams, self._may_give_way)
        attempt = self.attempt = Attempt(
            self.target.rank,
            reader,
            held or sink,
            deadlines,
            resources.watchdog,
            resources.pacer,
            self._watcher,
        )
        try:
            await attempt.exchange(upstream.connector, self.target.spec, message)
            if endings and held and held.is_holding and attempt.outcome().is_whole:
                await endings.conclude(held, reader, self._ask_aside)
        except asyncio.CancelledError:
            self.abandon()
            raise
        finally:
            self.attempt = None
        return attempt.outcome()

    def abandon(self) -> None:
        if self.attempt:
            self.attempt.client_left()
            self.abandoned = self.attempt.outcome()

    async def ask(self, path: str, body: bytes, sink: Sink) -> Outcome:
        """The answer takes no longer than a first token, so it has a stream's time limits."""
        return await self.send(self.message(body, path=path), Reader(), sink, True, is_question=True)

    async def count_tokens(self, body: bytes, report: Callable[[int, int], None]) -> None:
        """Reports the status and the count. vLLM takes a chat or a completion as it is for this."""
        page = await self._ask_aside("/tokenize", body)
        answer = parse_object(page.body) if page.status == 200 else None
        report(page.status, as_count((answer or {}).get("count")) or 0)

    async def _ask_aside(self, path: str, body: bytes) -> Page:
        """This is no attempt, so it may outlast the request and has no bearing on it."""
        message = self.message(body, path=path)
        return await fetch_reply(self._upstream.connector, self.target.spec, message, COUNT_TIMEOUT)
