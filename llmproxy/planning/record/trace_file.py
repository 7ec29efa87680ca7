"""The file that a recording is appended to. Every call blocks, so it is made in a thread."""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

import orjson

from llmproxy.planning.trace import MAX_LINE

_LINE_START = b'{"timestamp":'
_NO_RECORDING = "it holds something other than a recording; name another file"


class CannotRecord(Exception):
    """Its text gives the cause and the cure."""


class TraceFile:
    """It has only whole lines, and one writer. Raises `CannotRecord` and `OSError`."""

    def __init__(self, path: Path, max_size: int) -> None:
        self.path = path
        self.end_ms, self.next_id = 0.0, 0  # Where the recording that is in it ends.
        # Without O_NONBLOCK, opening a pipe or a device could hang.
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        try:
            self._check_room(max_size)  # It comes first, as a full file is tried again and again.
            self._take_over()
        except (OSError, CannotRecord):
            self.close()
            raise

    def is_in_place(self) -> bool:
        """It is not if someone has moved or deleted it."""
        try:
            return os.path.samestat(os.fstat(self._fd), self.path.stat())
        except FileNotFoundError:
            return False

    def append(self, lines: bytes, max_size: int) -> None:
        """The last line may go past `max_size`, so a full file is known by its size alone."""
        size = self._check_room(max_size)
        rest = lines[: lines.find(b"\n", max_size - size - 1) + 1 or None]
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, size)
            raise
        self._check_room(max_size)

    def close(self) -> None:
        with suppress(OSError):  # A network file system repeats the error of a write here.
            os.close(self._fd)

    def _check_room(self, max_size: int) -> int:
        if (size := os.fstat(self._fd).st_size) >= max_size:
            raise CannotRecord("it has reached `record.max_size`; move it away, or raise that")
        return size

    def _take_over(self) -> None:
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            raise CannotRecord("it is not a plain file; name one")
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotRecord("another gateway records to it; give each a file of its own") from None
        size = os.fstat(self._fd).st_size
        whole, newline, torn = os.pread(self._fd, 2 * MAX_LINE, max(size - 2 * MAX_LINE, 0)).rpartition(b"\n")
        if newline:
            self._go_on_from(whole.rpartition(b"\n")[2])
        if not torn:
            return
        # After a power cut, a file may end in zeros.
        if not newline or not _LINE_START.startswith(torn.rstrip(b"\0")[: len(_LINE_START)]):
            raise CannotRecord(_NO_RECORDING)
        if torn.endswith(b"}"):  # Only its line break is missing.
            self._go_on_from(torn)
            os.write(self._fd, b"\n")
        else:
            os.ftruncate(self._fd, size - len(torn))

    def _go_on_from(self, line: bytes) -> None:
        """Lines are in the order in which requests ended, so the last has the latest time."""
        try:
            last = orjson.loads(line)
            self.end_ms, self.next_id = float(last["timestamp"] + last["total_ms"]), int(last["next_id"])
        except (ValueError, TypeError, KeyError):
            raise CannotRecord(_NO_RECORDING) from None
