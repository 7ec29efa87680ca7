"""Parses large bodies in other processes. A thread would not do: JSON parsers hold the GIL."""

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar, cast

from llmproxy.protocol.errors import Refused
from llmproxy.relay.fair_semaphore import FairSemaphore, run_to_end
from llmproxy.relay.parser import Parser

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# Parsing costs by the byte, but far more by the value: `[{},{},...]` takes a microsecond a byte.
# Within these limits a body holds the loop for some tens of milliseconds at most.
_ALWAYS_INLINE = 32 * 1024
INLINE_BODY = 2 * 2**20
_MOST_INLINE_VALUES = 16_000
_SAMPLE_STEP = 127  # It is a prime, so that it does not fall in step with a repeated value.
_PARSERS = 2


def is_costly(body: bytes) -> bool:
    if len(body) <= _ALWAYS_INLINE:
        return False
    if len(body) > INLINE_BODY:
        return True
    # The sample starts at random, so that a body cannot be shaped to hide its values from it.
    sample = body[random.randrange(_SAMPLE_STEP) :: _SAMPLE_STEP]
    # Commas part the values of JSON, and line feeds those of a form. Nested values need neither.
    values = max(sample.count(b",") + sample.count(b"\n"), sample.count(b"[") + sample.count(b"{"))
    return values * _SAMPLE_STEP > _MOST_INLINE_VALUES


class ParserPool:
    """The parser processes. They start with the first large body, so a proxy that never sees one has none."""

    def __init__(self) -> None:
        self._parsers: set[Parser] = set()
        self._idle: list[Parser] = []
        self._turns = FairSemaphore(_PARSERS)
        self._cannot_start = False
        self._is_closed = False

    async def run(
        self,
        key_name: str,
        work: Callable[Concatenate[bytes, P], T],
        body: bytes,
        *args: P.args,
        **kw: P.kwargs,
    ) -> T:
        if not is_costly(body):
            return work(body, *args, **kw)
        async with self._turns.take(key_name):
            return await run_to_end(
                asyncio.create_task(self._run_in_parser(partial(work, body, *args, **kw)))
            )

    async def _run_in_parser(self, job: Callable[[], T]) -> T:
        # An idle parser may have died since its last body, so only the death of a new one is final.
        while not self._is_closed:
            is_new = not self._idle
            parser = await self._start_parser() if is_new else self._idle.pop()
            if parser is None:
                return job()  # Holding up the other streams for a moment is better than refusing.
            try:
                result, error = await parser.run(job)
            except OSError:
                self._discard(parser)
                if is_new:
                    log.error("A parser process died while it had a body; it may be short of memory")
                    break
                continue
            except BaseException:
                self._discard(parser)
                raise
            self._idle.append(parser)
            if error is None:
                return cast(T, result)
            try:
                raise error
            finally:
                del error  # It refers to this frame, and the cycle would keep the body in memory.
        raise Refused(503, "parser_failed", "The proxy could not parse so large a body now.", retry_after=1)

    async def _start_parser(self) -> Parser | None:
        parser = None
        try:
            parser = Parser()
            self._parsers.add(parser)
            await parser.until_ready()
        except OSError as error:
            if parser:
                self._discard(parser)
            if not (self._cannot_start or self._is_closed):
                log.warning("No parser process can start, so large bodies hold up other requests: %r", error)
            self._cannot_start = True
            return None
        self._cannot_start = False
        return parser

    def _discard(self, parser: Parser) -> None:
        self._parsers.discard(parser)
        parser.close()

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._discard(self._idle.pop())
        for parser in self._parsers:
            parser.kill()
