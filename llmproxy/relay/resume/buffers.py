"""Keeps what running streams need to be resumed, in the part of `limits.max_buffered` that is not in use."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.resume.continuation import MAX_OUTPUT
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.relay.fair_semaphore import FairSemaphore
from llmproxy.relay.intake import Intake
from llmproxy.relay.parser_pool import ParserPool

P = ParamSpec("P")
T = TypeVar("T")

_SWEEP_INTERVAL = 1.0
_HEADROOM = 0.9  # Freeing more than is needed spares the next body another sort.
_AT_ONCE = 2


class Output(Protocol):
    @property
    def size(self) -> int: ...

    def forget(self) -> None: ...


class ResumeBuffer:
    """One stream's request body, and the size of what it has delivered."""

    def __init__(self, buffers: "ResumeBuffers", key_name: str, body: bytes, output: Output) -> None:
        self.key_name = key_name
        self.body: bytes | None = body  # None once it has been given up.
        self.output = output
        self._buffers = buffers

    async def apply(self, work: Callable[Concatenate[bytes, P], T], *args: P.args, **kw: P.kwargs) -> T:
        # All of a server's streams are cut in one turn of the loop. They take turns, so that it stays free.
        async with self._buffers.turns.take(self.key_name):
            await asyncio.sleep(0)
            if self.body is None:
                raise NotResumable(Obstacle.MEMORY, "the request or its reply was too large to keep")
            try:
                return await self._buffers.parsers.run(self.key_name, work, self.body, *args, **kw)
            except Refused as error:
                raise NotResumable(Obstacle.MEMORY, error.message) from None

    async def edit(self, edit: Callable[[bytes], Awaitable[bytes]]) -> None:
        """The body is kept as the client wrote it, since few streams are ever cut."""
        try:
            edited = await edit(self.body) if self.body else None
        except Refused as error:
            raise NotResumable(Obstacle.MEMORY, error.message) from None
        self.body = self.body and edited

    def release(self) -> None:
        self._buffers.release(self)


class ResumeBuffers:
    def __init__(self, intake: Intake, parsers: ParserPool) -> None:
        self.parsers = parsers
        self.turns = FairSemaphore(_AT_ONCE)
        self.size = 0
        self.check_at = 0.0
        self._intake = intake
        self._sizes: dict[ResumeBuffer, int] = {}
        intake.on_growth = self.give_way

    def keep(self, key_name: str, body: bytes, output: Output) -> ResumeBuffer:
        kept = ResumeBuffer(self, key_name, body, output)
        self._sizes[kept] = len(body)
        self.size += len(body)
        self._intake.watchdog.watched.add(self)
        self.give_way()
        return kept

    def release(self, kept: ResumeBuffer) -> None:
        self.size -= self._sizes.pop(kept, 0)
        kept.body = None
        kept.output.forget()
        if not self._sizes:
            self._intake.watchdog.watched.discard(self)

    def give_way(self) -> None:
        """A new request matters more than a cut that may never come."""
        room = self._intake.max_buffered - self._intake.held
        if self.size > room:
            for kept in self._first_to_go():
                if self.size <= room * _HEADROOM:
                    break
                self.release(kept)

    def _first_to_go(self) -> list[ResumeBuffer]:
        """At each step, the key that keeps the most gives up its largest stream."""
        totals = Counter[str]()
        total_up_to = {}
        for kept in sorted(self._sizes, key=self._sizes.__getitem__):
            totals[kept.key_name] += self._sizes[kept]
            total_up_to[kept] = totals[kept.key_name]
        return sorted(total_up_to, key=total_up_to.__getitem__, reverse=True)

    # The watchdog's side. Output is counted here and not as it comes, which would cost every event.

    def check_time(self, now: float) -> None:
        self.check_at = now + _SWEEP_INTERVAL
        for kept in [kept for kept in self._sizes if kept.output.size > MAX_OUTPUT]:
            self.release(kept)
        self._sizes = {kept: len(kept.body or b"") + kept.output.size for kept in self._sizes}
        self.size = sum(self._sizes.values())
        self.give_way()

    def postpone(self, seconds: float, now: float) -> None:
        """It has no time limit to move."""
