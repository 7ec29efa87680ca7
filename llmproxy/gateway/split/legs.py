"""Makes one attempt at a whole reply in a pool with `split`: in two legs if that is worth it, or else in one.

The request has its lease on the decode server throughout, so nothing queues between the legs. Whatever goes
wrong with a prefill is dealt with here, and the caller gets only the outcome of the last decode leg.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from llmproxy.admission.pairing import NotSplit, Pairing
from llmproxy.admission.ticket import Ticket
from llmproxy.clock import RunningClock
from llmproxy.fleet.lease import Lease
from llmproxy.gateway.attempt import Outcome
from llmproxy.gateway.deadlines import Patience
from llmproxy.gateway.editor import BodyEditor
from llmproxy.gateway.judge import needs_second_opinion
from llmproxy.gateway.meter import Meter
from llmproxy.gateway.reply import ClientReply
from llmproxy.gateway.sending import Sender
from llmproxy.gateway.sink import Sink
from llmproxy.gateway.split.prefill import Prefill, is_success
from llmproxy.gateway.split.sinks import DecodeGuard
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import CannotPair, Concurrent, Members, Nixl, connector_named
from llmproxy.telemetry.records import SplitRecord, SplitResult
from llmproxy.upstream.failure import Failure

# The rest of the blocks' lease is for the decode server to take the request in.
_USABLE_SHARE_OF_LEASE = 0.75
# After its decode leg has ended well, a prefill leg gets this long to end by itself.
_GRACE = 2.0
_LOCAL_PREFILL = "disagg_local_prefill"


class DecodeSide(NamedTuple):
    """How the caller makes an attempt on the decode server."""

    sink: Sink
    # It readies the client's reply for an attempt, and is told the prefill server's name, if there is one.
    begin: Callable[[str], None]
    # It sends the given body, or else the request's own.
    send: Callable[[bytes | None, Sink], Awaitable[Outcome]]
    patience: Patience | None


class Legs:
    """One request's, in one pool."""

    def __init__(
        self,
        pairing: Pairing,
        max_failures: int,
        ticket: Ticket,
        api: Api,
        facts: BodyFacts,
        editor: BodyEditor,
        reply: ClientReply,
        meter: Meter,
        sender: Sender,
        clock: RunningClock,
    ) -> None:
        self._pairing = pairing
        self._config = pairing.config
        self._max_failures = max_failures
        self._ticket = ticket
        self._api = api
        self._facts = facts
        self._editor = editor
        self._reply = reply
        self._meter = meter
        self._sender = sender  # It is for the prefill legs alone.
        self._clock = clock
        self._failed: list[Prefill] = []
        self._current: Prefill | None = None  # Its blocks are the ones for the decode server to read.
        self._marks_whole = self._config.local_prefill and facts.is_json

    async def enter(self) -> None:
        """Makes the request's body one that a decode server of this pool can be sent whole."""
        if self._facts.has_foreign_parameters:
            await self._editor.remove_foreign_parameters()
        if self._marks_whole:
            await self._editor.set_members({_LOCAL_PREFILL: True})

    async def leave(self) -> None:
        if self._marks_whole:
            await self._editor.set_members({_LOCAL_PREFILL: None})

    async def attempt(self, lease: Lease, decode: DecodeSide) -> Outcome:
        request = self._ticket.request
        if not request.computes:
            return await decode.send(None, decode.sink)
        record = self._ticket.record.attempts[-1].split = SplitRecord(request.pool.name)
        self._current = None  # If the last attempt failed even without its blocks, they were not the cause.
        try:
            self._pairing.check(self._facts.split_terms.obstacle, lease.prompt_tokens - lease.present_tokens)
            outcome = await self._split(lease, decode, record)
        except NotSplit as whole:
            record.result = whole.result
            record.reason = whole.reason
        if record.result is not SplitResult.SPLIT:
            if record.prefills:
                lease.reclaim_prefill(self._facts.stream, monotonic())
            self._meter.take_prefill(None)
            decode.begin("")
            outcome = await decode.send(None, decode.sink)
        if is_success(outcome):
            self.request_was_served()
        return outcome

    def request_was_served(self) -> None:
        """Judges the prefill servers. Call it at a stream's first token, since its end may be far off."""
        for prefill in filter(None, (*self._failed, self._current)):
            prefill.request_was_served()
        self._failed = []
        self._current = None

    async def _split(self, lease: Lease, decode: DecodeSide, record: SplitRecord) -> Outcome:
        """Tries one prefill server after another, until a decode leg has an outcome. Or raises `NotSplit`."""
        connector = connector_named(self._config.connector)
        while True:
            prefill = self._current = self._next_prefill(lease, record)
            lease.delegate_prefill()
            decode.begin(prefill.lease.endpoint.name)
            try:
                if isinstance(connector, Nixl):
                    outcome = await self._in_turn(connector, prefill, lease, decode)
                else:
                    outcome = await self._at_once(connector, prefill, lease, decode)
            except CannotPair as problem:
                prefill.failed(str(problem))
                self._failed.append(prefill)
                self._current = None
                if prefill.outcome and prefill.outcome.failure is Failure.OVERDUE:
                    return prefill.outcome  # A fallback is due.
                continue
            if _may_be_failed_transfer(outcome, self._api) and self._reply.can_start_over:
                prefill.transfer_failed()
                raise NotSplit(SplitResult.TRANSFER_FAILED, prefill.failure_in_words)
            return outcome

    def _next_prefill(self, lease: Lease, record: SplitRecord) -> Prefill:
        failed = self._failed
        if not failed or (len(failed) < self._max_failures and failed[-1].another_may_succeed):
            avoid = [each.lease.endpoint for each in failed if each.is_to_be_avoided]
            try:
                prefill_lease = self._pairing.lease(self._ticket.request, lease.endpoint, avoid, record)
                return Prefill(prefill_lease, record.prefills[-1], self._sender, self._api)
            except NotSplit:
                if not failed:
                    raise
        raise NotSplit(SplitResult.PREFILL_FAILED, failed[-1].failure_in_words)

    async def _in_turn(self, connector: Nixl, prefill: Prefill, lease: Lease, decode: DecodeSide) -> Outcome:
        paused_before = self._clock.paused_for()
        with self._before_decode(prefill, lease):
            members = connector.prefill_members(self._api, self._facts.split_terms)
            message = prefill.message(await self._body_with(members))
            members = connector.decode_members(await prefill.send(message, decode.patience))
            self._prefill_arrived(prefill, lease)
            # While the proxy was paused the reply may have lain unread, with its lease running.
            leased_at = prefill.replied_at - (self._clock.paused_for() - paused_before)
            expires_at = leased_at + self._config.lease * _USABLE_SHARE_OF_LEASE
            guard = DecodeGuard(decode.sink, self._facts.stream, expires_at)
            decoding = decode.send(await self._body_with(members), guard)
        outcome = await decoding
        if guard.is_called_off:
            reason = "The blocks were near the end of split.lease before the decode server had the request."
            raise NotSplit(SplitResult.EXPIRED, reason)
        return outcome

    async def _at_once(
        self, connector: Concurrent, prefill: Prefill, lease: Lease, decode: DecodeSide
    ) -> Outcome:
        """Each engine waits minutes for the other, so a leg that fails takes the other with it."""
        guard = DecodeGuard(decode.sink, self._facts.stream)
        with self._before_decode(prefill, lease):
            pair = await prefill.pair(connector, self._facts.split_terms, self._config)
            message = prefill.message(await self._body_with(pair.prefill))
            decoding = decode.send(await self._body_with(pair.decode), guard)
        prefilling = asyncio.create_task(self._beside_decode(connector, prefill, message, lease, guard))
        outcome = None
        try:
            outcome = await decoding
        finally:
            if not (outcome and is_success(outcome)):
                prefilling.cancel()
                prefill.lease.release()  # A task that is cancelled before it starts cleans nothing up.
            elif not prefilling.done():
                asyncio.get_running_loop().call_later(_GRACE, prefilling.cancel)
        has_failed = outcome.failure not in (None, Failure.CLIENT_LEFT)
        if has_failed and prefill.problem and self._reply.can_start_over:
            raise CannotPair(prefill.problem)
        return outcome

    async def _beside_decode(
        self, connector: Concurrent, prefill: Prefill, message: list[bytes], lease: Lease, guard: DecodeGuard
    ) -> None:
        try:
            connector.check_reply(await prefill.send(message))
            self._prefill_arrived(prefill, lease)
        except CannotPair as problem:
            prefill.failed(str(problem))
            if self._reply.can_start_over:
                guard.call_off()
        finally:
            lease.awaits_prefill = False
            prefill.lease.release()

    @contextmanager
    def _before_decode(self, prefill: Prefill, lease: Lease) -> Iterator[None]:
        """If the request ends in here, the decode server has seen nothing. A prefill is still charged."""
        try:
            yield
        except CannotPair:
            raise
        except BaseException:
            lease.turned_down()
            if prefill.outcome:
                self._meter.add(prefill.lease, Reader(), prefill.outcome)
            else:
                prefill.lease.turned_down()
            prefill.lease.release()
            raise

    def _prefill_arrived(self, prefill: Prefill, lease: Lease) -> None:
        lease.awaits_prefill = False
        self._meter.take_prefill(prefill.outcome and prefill.outcome.usage)

    async def _body_with(self, members: Members) -> bytes:
        return await self._editor.edited({_LOCAL_PREFILL: None, **members} if self._marks_whole else members)


def _may_be_failed_transfer(outcome: Outcome, api: Api) -> bool:
    """vLLM stays healthy when it cannot reach the blocks. It gives a 500, or breaks a Responses stream."""
    is_broken = outcome.failure is Failure.RESET and outcome.status == 200 and not outcome.has_output
    return needs_second_opinion(outcome) or (is_broken and api is Api.RESPONSES)
