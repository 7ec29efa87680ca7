"""Takes in request bodies within the limits on their size, their total and the time they take."""

import asyncio
import io
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from llmproxy.contract import Settings
from llmproxy.protocol.compression import CODINGS, TooLarge, decode_whole
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.fair_semaphore import FairSemaphore, run_to_end
from llmproxy.relay.watchdog import Watchdog

# A key's other bodies may take this many times the room that a new one leaves free. So one key can fill
# about three quarters of `max_buffered`, a second key three quarters of the rest, and so on.
_SHARE_OF_FREE = 3


class Intake:
    """Counts the bytes of all the bodies that are held."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.held = 0
        self.held_by_key = defaultdict[str, int](int)
        # Bodies are decoded one at a time, since what one inflates to is counted only afterwards.
        self.decoding = FairSemaphore(1)
        # It is called when `held` has grown, so that whoever borrows the unused room can give it back.
        self.on_growth: Callable[[], None] = lambda: None

    def configure(self, settings: Settings) -> None:
        self.max_body = settings.limits.max_body
        self.max_buffered = settings.limits.max_buffered
        self.largest = min(self.max_body, self.max_buffered)
        self.timeout = settings.timeouts.request
        self.is_shared = len(set((settings.key_names or {}).values())) > 1


class Body:
    """One request's body, counted from its first byte until `drop`."""

    def __init__(self, intake: Intake, client: Downstream, key_name: str) -> None:
        self.data = b""
        self.is_changed = False  # It is no longer the bytes that the client sent.
        self.check_at = 0.0
        self._intake = intake
        self._client = client
        self.key_name = key_name
        self._counted = 0

    async def read(self) -> None:
        content = self._client.request.content
        if content.is_eof():
            self.data = content.read_nowait()
            self._count(len(self.data))
        else:
            self.data = await self._receive()
        if (coding := self._client.headers.get("Content-Encoding")) and self.data:
            await self._decompress(coding.strip().lower())

    def replace(self, data: bytes) -> None:
        self.data, self.is_changed = data, True
        self._count(len(data) - self._counted)

    def drop(self) -> None:
        self._intake.held -= self._counted
        self._intake.held_by_key[self.key_name] -= self._counted
        self._counted = 0
        self.data = b""

    async def _receive(self) -> bytes:
        client, intake = self._client, self._intake
        if int(client.headers.get("Content-Length", 0)) > intake.largest:
            raise self._too_large()
        if client.connection.has_broken_body:
            self._interrupt(_badly_framed())
        client.invite_body()
        self.check_at = monotonic() + intake.timeout
        intake.watchdog.watched.add(self)
        client.connection.on_broken_body = lambda: self._interrupt(_badly_framed())
        received = io.BytesIO()  # A list of pieces would take far more than it holds, if they are tiny.
        try:
            while piece := await client.request.content.readany():
                self._count(len(piece))
                received.write(piece)
            return received.getvalue()
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise _badly_framed() from None
        finally:
            client.connection.on_broken_body = None
            intake.watchdog.watched.discard(self)
            received.close()  # An error's traceback can keep this frame long after the body is uncounted.

    def check_time(self, now: float) -> None:
        message = f"The request was not sent within {self._intake.timeout:g} s."
        self._interrupt(Refused(408, "request_timeout", message))

    def postpone(self, seconds: float, now: float) -> None:
        self.check_at += seconds

    def _interrupt(self, error: Refused) -> None:
        """Answers at once and hangs up, since no more of this body is worth waiting for."""
        self._client.hang_up_after_reply = True
        self._client.request.content.set_exception(error)

    async def _decompress(self, coding: str) -> None:
        if coding == "identity":
            return
        if coding not in CODINGS:
            raise Refused(
                415, "unsupported_encoding", f"Use gzip, deflate or no encoding, not {quoted(coding)}."
            )
        async with self._intake.decoding.take(self.key_name):
            self.replace(await self._decode(coding))

    async def _decode(self, coding: str) -> bytes:
        loop = asyncio.get_running_loop()
        try:
            return await run_to_end(loop.run_in_executor(None, decode_whole, self.data, self._intake.largest))
        except TooLarge:
            raise self._too_large() from None
        except ValueError:
            raise Refused(400, "invalid_encoding", f"The request's body is not valid {coding}.") from None

    def _count(self, size: int) -> None:
        intake = self._intake
        self._counted += size
        intake.held += size
        intake.held_by_key[self.key_name] += size
        if self._counted > intake.largest:
            raise self._too_large()
        free = intake.max_buffered - intake.held
        if free < 0:
            raise _buffers_full("The proxy holds too many request bodies now")
        if intake.is_shared and intake.held_by_key[self.key_name] - self._counted > free * _SHARE_OF_FREE:
            raise _buffers_full("This key has its share of the request bodies that the proxy holds")
        intake.on_growth()

    def _too_large(self) -> Refused:
        limit = "max_body" if self._intake.largest == self._intake.max_body else "max_buffered"
        message = f"The request's body is larger than {self._intake.largest} bytes (limits.{limit})."
        return Refused(413, "body_too_large", message)


def _buffers_full(cause: str) -> Refused:
    return Refused(503, "buffers_full", f"{cause} (limits.max_buffered).", retry_after=1)


def _badly_framed() -> Refused:
    return Refused(400, "invalid_http", "The request's body is not framed correctly.")
