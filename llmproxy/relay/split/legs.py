"""Makes one attempt at a whole reply in two legs: a prefill on one server, and the decode on another."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from llmproxy.clock import RunningClock
from llmproxy.config.schema import Split
from llmproxy.contract import Outcome, Prefill, PrefillEnding, PrefillReport, Target
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import Concurrent, Mooncake, Nixl, NoBlocks, Pair, Sglang, Unsuitable
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.sending import Sender
from llmproxy.relay.sink import Sink
from llmproxy.relay.split.sinks import DecodeGuard, PrefillReply
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import fetch

# The rest of the blocks' lease is for the decode server to take the request in.
_USABLE_SHARE_OF_LEASE = 0.75
# After its decode leg has ended well, a prefill leg gets this long to end by itself.
_GRACE = 2.0
_DIRECTORY_TIMEOUT = 3.0
_BAD_REQUEST = (400, 413, 422)
_NOT_SENT = Outcome(Failure.REJECTED, "its prefill failed", 0, False, False, 0.0, None, None)


class _PrefillFailed(Exception):
    def __init__(self, ending: PrefillEnding, problem: str, outcome: Outcome | None = None) -> None:
        self.report = PrefillReport(ending, problem, outcome)


class Legs:
    def __init__(
        self,
        config: Split,
        api: Api,
        facts: BodyFacts,
        prefill: Prefill,
        sender: Sender,
        edited: Callable[[Mapping[str, object]], Awaitable[bytes]],
        report: Callable[[PrefillReport], None],
    ) -> None:
        """`sender` is the prefill's. `edited` gives the request's body with a leg's members."""
        self._config = config
        self._api = api
        self._facts = facts
        self._prefill = prefill
        self._sender = sender
        self._edited = edited
        self._report = report

    async def run(
        self, decode: Sender, reader: Reader, sink: Sink, reply: ClientReply, clock: RunningClock
    ) -> Outcome:
        """Gives the outcome of the decode leg. How the prefill ended has been reported by then."""
        try:
            if self._config.connector == "nixl":
                return await self._in_turn(Nixl(), decode, reader, sink, clock)
            connector = Mooncake() if self._config.connector == "mooncake" else Sglang()
            return await self._at_once(connector, decode, reader, sink, reply)
        except _PrefillFailed as failed:
            self._report(failed.report)
            outcome = failed.report.outcome
            return outcome if outcome and outcome.failure is Failure.OVERDUE else _NOT_SENT
        except asyncio.CancelledError:
            self._sender.abandon()  # A prefill in a task of its own has not noticed yet.
            if abandoned := self._sender.abandoned:
                self._report(PrefillReport(PrefillEnding.CANCELLED, "the client left", abandoned))
            raise

    async def _in_turn(
        self, connector: Nixl, decode: Sender, reader: Reader, sink: Sink, clock: RunningClock
    ) -> Outcome:
        paused_before = clock.paused_for()
        members = connector.prefill_members(self._api, self._facts.split_terms)
        outcome, reply = await self._send_prefill(self._prefill.target, members, waits_for_decode=False)
        try:
            members = connector.decode_members(parse_object(reply.body) or {})
        except NoBlocks as problem:
            raise _PrefillFailed(PrefillEnding.EMPTY, str(problem), outcome) from None
        self._report(PrefillReport(PrefillEnding.REPLIED, "", outcome))
        # While the proxy was paused the reply may have lain unread, with its lease running.
        leased_at = reply.began_at - (clock.paused_for() - paused_before)
        guard = DecodeGuard(sink, self._facts.stream, leased_at + self._config.lease * _USABLE_SHARE_OF_LEASE)
        decoded = await decode.send(
            decode.message(await self._edited(members)), reader, guard, self._facts.stream
        )
        if guard.is_called_off:
            raise _PrefillFailed(PrefillEnding.EXPIRED, "its blocks expired")
        return decoded

    async def _at_once(
        self, connector: Concurrent, decode: Sender, reader: Reader, sink: Sink, reply: ClientReply
    ) -> Outcome:
        """Each engine waits minutes for the other, so a leg that fails takes the other with it."""
        pair = await self._pair(connector)
        guard = DecodeGuard(sink, self._facts.stream)
        decoding = decode.send(
            decode.message(await self._edited(pair.decode)), reader, guard, self._facts.stream
        )
        prefilling = asyncio.create_task(self._prefill_beside(connector, pair, guard, reply))
        is_served = False
        try:
            outcome = await decoding
            is_served = outcome.is_success
            return outcome
        finally:
            if is_served and not prefilling.done():
                asyncio.get_running_loop().call_later(_GRACE, prefilling.cancel)
            else:
                prefilling.cancel()

    async def _prefill_beside(
        self, connector: Concurrent, pair: Pair, guard: DecodeGuard, client: ClientReply
    ) -> None:
        target = self._prefill.target._replace(rank=pair.rank)
        try:
            outcome, reply = await self._send_prefill(target, pair.prefill, connector.prefill_waits)
            connector.check_reply(parse_object(reply.body) or {})
        except Unsuitable as problem:
            report = PrefillReport(PrefillEnding.UNSUITABLE, str(problem), outcome)
        except _PrefillFailed as failed:
            report = failed.report
        else:
            report = PrefillReport(PrefillEnding.REPLIED, "", outcome)
        self._report(report)
        if report.ending not in (PrefillEnding.REPLIED, PrefillEnding.CANCELLED) and client.can_start_over:
            guard.call_off()

    async def _send_prefill(
        self, target: Target, members: Mapping[str, object], waits_for_decode: bool
    ) -> tuple[Outcome, PrefillReply]:
        reply = PrefillReply()
        self._sender.target = target
        message = self._sender.message(await self._edited(members))
        # The reply takes as long as a first token does, so it has a stream's time limits.
        outcome = await self._sender.send(message, reader_for(self._api), reply, True)
        if outcome.is_success:
            return outcome, reply
        if outcome.failure is Failure.OVERDUE:
            ending = PrefillEnding.CANCELLED
        elif outcome.failure is Failure.TIMEOUT and waits_for_decode:
            ending = PrefillEnding.SILENT
        else:
            ending = (
                PrefillEnding.REFUSED if outcome.reported_status in _BAD_REQUEST else PrefillEnding.FAILED
            )
        raise _PrefillFailed(ending, _in_words(outcome), outcome)

    async def _pair(self, connector: Concurrent) -> Pair:
        peer, path = self._prefill.peer, connector.directory
        bootstrap = EndpointSpec(self._prefill.target.spec.host, peer.bootstrap_port, "")
        try:
            directory = await _read_directory(bootstrap, path) if path else {}
            return connector.pair(self._api, self._facts.split_terms, peer, directory)
        except NoBlocks as problem:
            raise _PrefillFailed(PrefillEnding.UNLISTED, str(problem)) from None
        except Unsuitable as problem:
            raise _PrefillFailed(PrefillEnding.UNSUITABLE, str(problem)) from None


async def _read_directory(bootstrap: EndpointSpec, path: str) -> Json:
    """It is never kept: a decode server would wait minutes for an engine that has since restarted."""
    connections = Connector()  # The page is plain HTTP, so it is not sent the pool's key.
    try:
        page = await fetch(connections, bootstrap, path, _DIRECTORY_TIMEOUT)
    finally:
        connections.close()
    if page.status != 200 or (directory := parse_object(page.body)) is None:
        raise NoBlocks(f"its bootstrap server on port {bootstrap.port} did not list its engines ({page})")
    return directory


def _in_words(outcome: Outcome) -> str:
    if outcome.failure is Failure.REJECTED:
        return "its reply is too large"
    return outcome.detail or f"status {outcome.reported_status}"
