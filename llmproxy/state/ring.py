"""A log of records in memory that several processes share. The newest records overwrite the oldest.

A position counts all bytes that were ever appended, so it never repeats. A record is there once the `end`
has been moved past it, which is an append's last step. So a writer that is killed leaves nothing half done,
and the kernel frees its lock.
"""

import fcntl
import mmap
import os
import struct
import tempfile
from itertools import count
from time import monotonic, sleep
from typing import NamedTuple

_POSITION = struct.Struct("=Q")
_START_AT = 0
_END_AT = 8
_HEADER_SIZE = 64
_LENGTH = struct.Struct("=I")
# The lock is held for microseconds. So a wait this long means that its holder has been stopped.
_MAX_WAIT = 0.2
_QUICK_TRIES = 4
_RETRY_DELAY = 50e-6


class RingBusy(Exception):
    """Another process does not let go of the lock. Try again later."""


class Batch(NamedTuple):
    records: list[bytes]
    next_position: int
    has_gap: bool  # Records were overwritten before they could be read.


def anonymous_file(size: int = 0) -> int:
    """Gives a descriptor. On Linux the file is in memory, since a container's disk may be read-only."""
    if hasattr(os, "memfd_create"):
        descriptor: int = os.memfd_create("llmproxy")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def create_ring(capacity: int) -> int:
    """Gives the descriptor that each process passes to `Ring`."""
    return anonymous_file(_HEADER_SIZE + capacity)


class Ring:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)
        self._capacity = len(self._memory) - _HEADER_SIZE
        self.max_record = self._capacity // 3
        self._was_busy = False

    @property
    def end(self) -> int:
        """It takes no lock, so asking whether there is news costs next to nothing."""
        return self._position(_END_AT)

    def append(self, record: bytes) -> None:
        """Raises RingBusy."""
        assert len(record) <= self.max_record
        data = _LENGTH.pack(len(record)) + record
        self._lock()
        try:
            start = self._position(_START_AT)
            end = self._position(_END_AT)
            while end + len(data) - start > self._capacity:
                start += self._size_at(start)
            self._set_position(_START_AT, start)
            self._copy_in(end, data)
            self._set_position(_END_AT, end + len(data))
        finally:
            self._unlock()

    def read(self, position: int, max_bytes: int) -> Batch:
        """Gives the records from there on that fit in `max_bytes`, or else one. Raises RingBusy."""
        self._lock()
        try:
            start = self._position(_START_AT)
            has_gap = position < start
            position = max(position, start)
            size = self._position(_END_AT) - position
            if size > max_bytes:
                size = max(max_bytes, self._size_at(position))
            data = self._copy_out(position, size)
        finally:
            self._unlock()
        records = []
        offset = 0
        while offset + _LENGTH.size <= size:
            record_end = offset + _LENGTH.size + _LENGTH.unpack_from(data, offset)[0]
            if record_end > size:
                break
            records.append(data[offset + _LENGTH.size : record_end])
            offset = record_end
        return Batch(records, position + offset, has_gap)

    def _lock(self) -> None:
        """Once a wait has failed, later calls do not wait, so that a stopped holder does not stop us too."""
        deadline = 0.0
        for tries in count(1):
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is taken.
                deadline = deadline or monotonic() + _MAX_WAIT
                if self._was_busy or monotonic() > deadline:
                    self._was_busy = True
                    raise RingBusy from None
                if tries >= _QUICK_TRIES:
                    sleep(_RETRY_DELAY)  # The holder may be waiting for our core.
            else:
                self._was_busy = False
                return

    def _unlock(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _position(self, at: int) -> int:
        position: int = _POSITION.unpack_from(self._memory, at)[0]
        return position

    def _set_position(self, at: int, position: int) -> None:
        # `pack_into` would write zeros first, which a reader without the lock could see.
        self._memory[at : at + _POSITION.size] = _POSITION.pack(position)

    def _size_at(self, position: int) -> int:
        length: int = _LENGTH.unpack(self._copy_out(position, _LENGTH.size))[0]
        return _LENGTH.size + length

    def _copy_in(self, position: int, data: bytes) -> None:
        offset = _HEADER_SIZE + position % self._capacity
        first = data[: len(self._memory) - offset]
        self._memory[offset : offset + len(first)] = first
        if rest := data[len(first) :]:
            self._memory[_HEADER_SIZE : _HEADER_SIZE + len(rest)] = rest

    def _copy_out(self, position: int, size: int) -> bytes:
        offset = _HEADER_SIZE + position % self._capacity
        first = self._memory[offset : offset + size]
        if len(first) == size:
            return first
        return first + self._memory[_HEADER_SIZE : _HEADER_SIZE + size - len(first)]
