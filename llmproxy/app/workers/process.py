"""A worker's process, as the dispatcher sees it."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress

from llmproxy.app.workers.channel import hand_over, waiting_connections
from llmproxy.app.workers.link import Link
from llmproxy.app.workers.remote_relay import RemoteRelay
from llmproxy.clock import RunningClock
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.telemetry.counts import Histogram

log = logging.getLogger(__name__)

# A worker that does not answer a ping in this time is not pinged again until it has answered.
_PING_TIMEOUT = 0.5
# A worker whose event loop has been stuck for this long gets no new connections.
_UNRESPONSIVE = 2.0


class WorkerProcess:
    def __init__(
        self,
        slot: int,
        process: asyncio.subprocess.Process,
        link: Link,
        channel: tuple[socket.socket, socket.socket],
        dispatcher: Dispatcher,
        clock: RunningClock,
        loop_lag: Histogram,
    ) -> None:
        """We keep the worker's end of the channel too, to take back the connections that it never got to."""
        self.slot = slot
        self.pid = process.pid
        self.started = asyncio.Event()
        self.draining = asyncio.Event()
        self.send = link.send
        self._process = process
        self._link = link
        self._channel, self._far_end = channel
        self._clock = clock
        self._loop_lag = loop_lag
        self._heard_at = clock.now()
        self._pings = 0
        self._pongs: dict[int, asyncio.Event] = {}  # By the number of each ping that has no answer yet.
        self._is_late = False
        self._relay = RemoteRelay(link, dispatcher)
        link.handlers = {
            **self._relay.handlers,
            "started": self._note_start,
            "draining": self.draining.set,
            "heartbeat": self._note_heartbeat,
            "pong": self._note_pong,
            "say": lambda fields: log.handle(logging.makeLogRecord(fields)),
        }

    def __str__(self) -> str:
        return f"Worker {self.slot} (pid {self.pid})"

    @property
    def silent_for(self) -> float:
        return self._clock.now() - self._heard_at

    @property
    def is_responsive(self) -> bool:
        return self.silent_for < _UNRESPONSIVE

    def hand_over(self, connection: socket.socket) -> bool:
        return hand_over(self._channel, connection)

    def take_back_connections(self) -> list[socket.socket]:
        return list(waiting_connections(self._far_end))

    def turn_away_waiters(self) -> None:
        self._relay.turn_away_waiters()

    async def catch_up(self) -> None:
        """Returns when we have all that the worker has sent so far, and it has all that we have sent."""
        if self._is_late or not self.started.is_set() or self._link.lost.is_set():
            return
        self._pings += 1
        pong = self._pongs[self._pings] = asyncio.Event()
        self.send("ping", self._pings)
        try:
            await asyncio.wait_for(pong.wait(), _PING_TIMEOUT)
        except TimeoutError:
            self._is_late = bool(self._pongs)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> int:
        """Gives the exit code, once all that the worker held has been released."""
        await self._link.lost.wait()
        for pong in self._pongs.values():
            pong.set()
        await self._relay.disconnect()
        return await self._process.wait()

    def close(self) -> None:
        self._channel.close()
        self._far_end.close()

    def _note_start(self) -> None:
        """The first heartbeat comes later, and the time that the start took must not count as silence."""
        self._heard_at = self._clock.now()
        self.started.set()

    def _note_heartbeat(self, lag: float) -> None:
        self._heard_at = self._clock.now()
        self._loop_lag.observe(lag)

    def _note_pong(self, number: int) -> None:
        self._pongs.pop(number).set()
        self._is_late = False


def worker_command() -> list[str]:
    """A worker imports from the working directory only if the dispatcher does."""
    safe_path = [] if sys.path[0] in ("", os.getcwd()) else ["-P"]
    return [sys.executable, *safe_path, "-m", "llmproxy.app.workers"]


async def spawn(command: list[str], descriptors: tuple[int, ...]) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *command,
        *map(str, descriptors),
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C must reach the dispatcher alone.
    )


async def start_worker(
    command: list[str], slot: int, dispatcher: Dispatcher, clock: RunningClock, loop_lag: Histogram
) -> WorkerProcess:
    """Raises OSError."""
    our_link, its_link = socket.socketpair()
    channel = socket.socketpair()
    for end in channel:
        end.setblocking(False)
    descriptors = its_link.fileno(), channel[1].fileno()

    with its_link:
        process = await spawn(command, descriptors)
    link = Link()
    await link.connect(our_link)
    return WorkerProcess(slot, process, link, channel, dispatcher, clock, loop_lag)
