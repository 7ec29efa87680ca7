"""Follows background responses to their end, to learn what they used.

Such a response runs on after its request, and its client may never come back for it. So its server is
polled, and only what is learned here is charged: a client's own retrievals cost nothing.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from llmproxy.fleet.lease import Lease
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.document import PARSED_WHOLE, Document
from llmproxy.protocol.replies.facts import Usage
from llmproxy.protocol.replies.responses import ResponsesReader
from llmproxy.protocol.routes import find_route
from llmproxy.tasks import Tasks
from llmproxy.telemetry.records import RequestRecord
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import fetch

_MAX_PER_KEY = 4096
_MAX_POLLS_AT_ONCE = 8  # For each key. A poll holds a connection and a page.
_MAX_POLLS_PER_SECOND = 50  # For each key.
# A cancelled response has no usage, so the pause between polls bounds the error of its estimate.
_PAUSE_PER_SECOND_RUN = 0.1
_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
_TIMEOUT = 10.0
_LONGEST_SILENCE = 30.0  # A server that fails its polls for longer has lost the response.
_LONGEST_RUN = 24 * 3600.0
_LAST_POLL = 1.0  # At shutdown, all polls together get this long.


class State(Enum):
    RUNNING = auto()
    OVER = auto()  # It was completed, cancelled or deleted.
    FAILED = auto()
    UNREACHABLE = auto()


class Ending(NamedTuple):
    usage: Usage | None  # What the server reported.
    output: float = 0  # The estimate of its output tokens, for when there is no usage.
    has_failed: bool = False
    runs_on: bool = False  # It could not be followed to its end.


class Followed(NamedTuple):
    id: str
    record: RequestRecord
    lease: Lease  # It is released, and tells where and since when the response runs.
    connector: Connector
    estimate_output: Callable[[float], float]  # It gives the tokens made by that time.
    settle: Callable[[Ending], None]  # It is called exactly once.


class Background:
    def __init__(self, count_tokens: Callable[[RequestRecord], None]) -> None:
        self._count_tokens = count_tokens
        self._tasks = Tasks()
        self._running: set[asyncio.Task[None]] = set()
        self._followed = Counter[str]()  # by key name
        self._turns: dict[str, asyncio.Semaphore] = {}  # by key name
        self._is_closing = asyncio.Event()

    def follow(self, response: Followed) -> bool:
        """Gives False if it cannot, and then never calls `settle`."""
        key = response.record.key_name
        # A client may have chosen the id, which must not lead a poll to another route.
        route = find_route(_path_of(response))
        if not (route and route.stored_response == response.id) or self._followed[key] >= _MAX_PER_KEY:
            return False
        self._followed[key] += 1
        response.lease.engine.generation.detached.add(response.lease)
        task = self._tasks.start(self._follow(response))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return True

    async def close(self) -> None:
        """Settles every response, after a last poll if there is time."""
        self._is_closing.set()
        if self._running:
            await asyncio.wait(self._running, timeout=_LAST_POLL)
        await self._tasks.close()

    async def _follow(self, response: Followed) -> None:
        ending, clock = None, response.lease.pool.clock
        try:
            ending = await self._until_end(response)
        finally:
            response.settle(ending or Ending(None, response.estimate_output(clock()), runs_on=True))
            self._count_tokens(response.record)
            response.lease.engine.generation.detached.discard(response.lease)
            self._followed[response.record.key_name] -= 1

    async def _until_end(self, response: Followed) -> Ending | None:
        """Gives None if the response may still be running."""
        key, started_at = response.record.key_name, response.lease.started_at
        turns = self._turns.setdefault(key, asyncio.Semaphore(_MAX_POLLS_AT_ONCE))
        clock = response.lease.pool.clock
        heard_at = clock()
        last_seen: float | None = None  # Its estimated output when a poll last found it running.
        state = State.RUNNING
        while True:
            is_last = self._is_closing.is_set() or clock() > started_at + _LONGEST_RUN
            was_unreachable = state is State.UNREACHABLE
            async with turns:
                state, usage = await _poll(response)
            now = clock()
            output = response.estimate_output(now)
            if state is State.RUNNING:
                heard_at, last_seen = now, output
            elif state is State.OVER and (usage or not was_unreachable):
                # It ended at some time between the last two polls.
                return Ending(usage, 0 if last_seen is None else (last_seen + output) / 2)
            elif state is not State.UNREACHABLE or now > heard_at + _LONGEST_SILENCE:
                return Ending(usage, has_failed=True)  # Its server failed it, restarted or is gone.
            if is_last:
                return None
            pause = min(max((now - started_at) * _PAUSE_PER_SECOND_RUN, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            await self._pause(max(pause, self._followed[key] / _MAX_POLLS_PER_SECOND))

    async def _pause(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._is_closing.wait()
        except TimeoutError:
            pass


def _path_of(response: Followed) -> str:
    return f"/v1/responses/{response.id}"


async def _poll(response: Followed) -> tuple[State, Usage | None]:
    page = await fetch(response.connector, response.lease.endpoint.spec, _path_of(response), _TIMEOUT)
    if page.failure is Failure.MALFORMED:
        return State.OVER, None  # Only a finished response can be too large to fetch.
    if page.status in (401, 403, 404):
        return State.OVER, None
    if page.status != 200:
        return State.UNREACHABLE, None
    document = Document()
    for start in range(0, len(page.body), PARSED_WHOLE):
        document.feed(page.body[start : start + PARSED_WHOLE])
        await asyncio.sleep(0)
    reader = ResponsesReader()
    reader.read_body(document.value() or {})
    if reader.runs_in_background:
        return State.RUNNING, None
    return State.FAILED if reader.error else State.OVER, reader.usage
