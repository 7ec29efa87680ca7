"""Writes the workers' output to the supervisor's log, in whole lines.

If they wrote to one pipe or file themselves, long writes could be interleaved. And since all of them see the
same back ends, most of what they have to say would be said once by each.
"""

import asyncio
import os
from collections import Counter
from time import monotonic
from typing import IO

from llmproxy.telemetry.logs import Logs, split_mark

_READ_SIZE = 2**20  # No pipe holds more, so one read empties it.
_MAX_LINE = 2**20
# The same message from another worker within this time is taken to be about the same event.
_SAME_EVENT = 10.0
_MAX_MESSAGES = 16_384


class _Message:
    def __init__(self) -> None:
        self.first_seen_at = monotonic()
        self.times_by_worker = Counter[IO[bytes]]()
        self.times_written = 0


class LogRelay:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._loop = asyncio.get_running_loop()
        self._unfinished: dict[
            IO[bytes], bytes
        ] = {}  # For each pipe, the start of a line that has not ended.
        self._messages: dict[str, _Message] = {}  # by their marks, the oldest first

    def follow(self, pipe: IO[bytes]) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._unfinished[pipe] = b""
        self._loop.add_reader(pipe.fileno(), self._read, pipe)

    def close(self) -> None:
        for pipe in list(self._unfinished):
            self._read(pipe)
        for pipe in list(self._unfinished):
            self._stop_following(pipe)

    def _read(self, pipe: IO[bytes]) -> None:
        try:
            data = os.read(pipe.fileno(), _READ_SIZE)
        except BlockingIOError:
            return
        if not data:
            self._stop_following(pipe)
            return
        whole, _, rest = (self._unfinished[pipe] + data).rpartition(b"\n")
        self._unfinished[pipe] = rest[:_MAX_LINE]
        for text in whole.decode(errors="replace").split("\n") if whole else ():
            mark, line = split_mark(text)
            if not (mark and self._is_repeat(mark, pipe)):
                self._logs.add_line(line)

    def _stop_following(self, pipe: IO[bytes]) -> None:
        """The half of a line that a killed worker leaves is dropped."""
        self._loop.remove_reader(pipe.fileno())
        del self._unfinished[pipe]
        pipe.close()

    def _is_repeat(self, mark: str, worker: IO[bytes]) -> bool:
        """A message is written as often as the worker that says it most often does."""
        message = self._messages.get(mark)
        if message is None or message.first_seen_at < monotonic() - _SAME_EVENT:
            self._messages.pop(mark, None)
            if len(self._messages) >= _MAX_MESSAGES:
                del self._messages[next(iter(self._messages))]
            message = self._messages[mark] = _Message()
        message.times_by_worker[worker] += 1
        if message.times_by_worker[worker] <= message.times_written:
            return True
        message.times_written += 1
        return False
