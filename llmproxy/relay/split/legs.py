"""The two orders in which a pair of legs can run. Each gives the decode leg's outcome."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from llmproxy.admission.pairing import NotSplit
from llmproxy.clock import RunningClock
from llmproxy.config.schema import Split
from llmproxy.contract import Outcome
from llmproxy.dispatch.prefill import Ending, Prefill, PrefillFailed
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.roles import bootstrap_port
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.split.connectors import (
    Concurrent,
    Mooncake,
    Nixl,
    NoBlocks,
    Pair,
    Peer,
    Sglang,
    Unsuitable,
)
from llmproxy.relay.deadlines import Patience
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.sink import Sink
from llmproxy.relay.split.bodies import Bodies
from llmproxy.relay.split.sinks import DecodeGuard
from llmproxy.telemetry.records import SplitResult
from llmproxy.upstream import connector as upstream
from llmproxy.upstream.fetch import fetch

# The rest of the blocks' lease is for the decode server to take the request in.
_USABLE_SHARE_OF_LEASE = 0.75
# After its decode leg has ended well, a prefill leg gets this long to end by itself.
_GRACE = 2.0
_DIRECTORY_TIMEOUT = 3.0


class DecodeSide(NamedTuple):
    """How the caller makes an attempt on the decode server."""

    lease: Lease
    reply: ClientReply
    sink: Sink  # It leads to the reply.
    # It readies the reply for an attempt, and is told the prefill server's name, if there is one.
    begin: Callable[[str], None]
    # It sends the given body, or else the request's own.
    send: Callable[[bytes | None, Sink], Awaitable[Outcome]]
    patience: Patience | None


class Order(Protocol):
    async def run(self, prefill: Prefill, decode: DecodeSide, on_blocks: Callable[[], None]) -> Outcome:
        """It calls `on_blocks` once they can be read. It may raise `PrefillFailed` or `NotSplit`."""
        ...


def order_for(config: Split, bodies: Bodies, clock: RunningClock) -> Order:
    match config.connector:
        case "nixl":
            return InTurn(Nixl(), config, bodies, clock)
        case "mooncake":
            return AtOnce(Mooncake(), config, bodies)
        case "sglang":
            return AtOnce(Sglang(), config, bodies)


class InTurn:
    def __init__(self, connector: Nixl, config: Split, bodies: Bodies, clock: RunningClock) -> None:
        self._connector = connector
        self._usable_for = config.lease * _USABLE_SHARE_OF_LEASE
        self._bodies = bodies
        self._clock = clock

    async def run(self, prefill: Prefill, decode: DecodeSide, on_blocks: Callable[[], None]) -> Outcome:
        bodies, connector = self._bodies, self._connector
        paused_before = self._clock.paused_for()
        message = prefill.message(await bodies.for_leg(connector.prefill_members(bodies.api, bodies.terms)))
        patience = decode.patience if bodies.is_stream else None  # Only a stream gives way to a fallback.
        try:
            members = connector.decode_members(await prefill.send(message, reader_for(bodies.api), patience))
        except NoBlocks as problem:
            raise prefill.end(Ending.EMPTY, str(problem)) from None
        # While the proxy was paused the reply may have lain unread, with its lease running.
        leased_at = prefill.replied_at - (self._clock.paused_for() - paused_before)
        guard = DecodeGuard(decode.sink, bodies.is_stream, leased_at + self._usable_for)
        decoding = decode.send(await bodies.for_leg(members), guard)
        on_blocks()
        outcome = await decoding
        if guard.is_called_off:
            reason = "The blocks were near the end of split.lease before the decode server had the request."
            prefill.end(Ending.CANCELLED, "its blocks expired")
            raise NotSplit(SplitResult.EXPIRED, reason)
        return outcome


class AtOnce:
    """Each engine waits minutes for the other, so a leg that fails takes the other with it."""

    def __init__(self, connector: Concurrent, config: Split, bodies: Bodies) -> None:
        self._connector = connector
        self._config = config
        self._bodies = bodies

    async def run(self, prefill: Prefill, decode: DecodeSide, on_blocks: Callable[[], None]) -> Outcome:
        bodies = self._bodies
        pair = await self._pair(prefill)
        prefill.lease.pinned_rank = pair.rank
        prefill.waits_for_decode = self._connector.prefill_waits
        guard = DecodeGuard(decode.sink, bodies.is_stream)
        message = prefill.message(await bodies.for_leg(pair.prefill))
        decoding = decode.send(await bodies.for_leg(pair.decode), guard)
        prefilling = asyncio.create_task(self._prefill(prefill, message, decode, guard, on_blocks))
        try:
            outcome = await decoding
        except BaseException:
            prefilling.cancel()
            raise
        if prefill.ending is Ending.RUNNING:
            _end_prefill(prefill, prefilling, outcome)
        is_its_doing = prefill.ending not in (Ending.RUNNING, Ending.REPLIED, Ending.CANCELLED)
        if (
            is_its_doing
            and outcome.failure not in (None, Failure.CLIENT_LEFT)
            and decode.reply.can_start_over
        ):
            raise PrefillFailed
        return outcome

    async def _prefill(
        self,
        prefill: Prefill,
        message: list[bytes],
        decode: DecodeSide,
        guard: DecodeGuard,
        on_blocks: Callable[[], None],
    ) -> None:
        try:
            self._connector.check_reply(await prefill.send(message, reader_for(self._bodies.api)))
        except Unsuitable as problem:
            prefill.end(Ending.UNSUITABLE, str(problem))
        except PrefillFailed:
            pass  # Its ending has been recorded.
        if prefill.ending is Ending.REPLIED:
            on_blocks()
        elif decode.reply.can_start_over:
            guard.call_off()

    async def _pair(self, prefill: Prefill) -> Pair:
        server = prefill.lease.endpoint
        host = f"[{server.spec.host}]" if ":" in server.spec.host else server.spec.host
        port = bootstrap_port(server.spec, self._config)
        peer = Peer(host, port, prefill.lease.engine.rank)
        try:
            path = self._connector.directory
            directory = await _read_directory(EndpointSpec(server.spec.host, port, ""), path) if path else {}
            return self._connector.pair(self._bodies.api, self._bodies.terms, peer, directory)
        except NoBlocks as problem:
            raise prefill.end(Ending.UNLISTED, str(problem)) from None
        except Unsuitable as problem:
            raise prefill.end(Ending.UNSUITABLE, str(problem)) from None


def _end_prefill(prefill: Prefill, prefilling: "asyncio.Task[None]", decoded: Outcome) -> None:
    """Deals with a prefill that is still running when its decode leg has ended."""

    def cancel() -> None:
        if prefill.ending is Ending.RUNNING:
            prefill.end(Ending.CANCELLED, "the decode leg ended first")
        prefilling.cancel()

    if decoded.is_success:
        asyncio.get_running_loop().call_later(_GRACE, cancel)
    elif decoded.failure is Failure.CLIENT_LEFT:
        prefill.release()
        prefilling.cancel()
    else:
        if decoded.failure is Failure.TIMEOUT and not decoded.has_output:
            prefill.attempt_failed(
                decoded
            )  # The decode server had nothing to work on, so it is not at fault.
        cancel()


async def _read_directory(bootstrap: EndpointSpec, path: str) -> Json:
    """It is never kept: a decode server would wait minutes for an engine that has since restarted."""
    connections = upstream.Connector()  # The page is plain HTTP, so it is not sent the pool's key.
    try:
        page = await fetch(connections, bootstrap, path, _DIRECTORY_TIMEOUT)
    finally:
        connections.close()
    if page.status != 200 or (directory := parse_object(page.body)) is None:
        raise NoBlocks(f"its bootstrap server on port {bootstrap.port} did not list its engines ({page})")
    return directory
