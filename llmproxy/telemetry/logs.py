"""Log lines for people or as JSON, written by a thread so that a slow reader never blocks the loop."""

import logging
import threading
from collections import deque
from contextlib import suppress
from typing import TextIO

from llmproxy.config.schema import Log
from llmproxy.telemetry.access_log import access_json, access_text, timestamp
from llmproxy.telemetry.printable import printable, printable_json
from llmproxy.telemetry.records import RequestRecord

_MAX_PENDING_LINES = 50_000
_FLUSH_INTERVAL = 0.05


class Logs(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.dropped = 0  # It counts the lines that did not fit while the reader was behind.
        self._stream = stream
        self._as_json = False
        self._logs_access = True
        self._pending: deque[str] = deque()
        self._stopping = threading.Event()
        self._writer = threading.Thread(target=self._write_forever, name="log", daemon=True)

    def start(self) -> None:
        logging.getLogger().addHandler(self)
        self._writer.start()

    def stop(self) -> None:
        logging.getLogger().removeHandler(self)
        self._stopping.set()
        self._writer.join(timeout=2)

    def configure(self, config: Log) -> None:
        self._as_json = config.format == "json"
        self._logs_access = config.access
        # Libraries stay at warnings: their debug lines can hold URLs and headers, and so secrets.
        logging.getLogger("llmproxy").setLevel(config.level.upper())

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        level = record.levelname.lower()
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
        if self._as_json:
            fields = {"time": timestamp(), "level": level, "message": message}
            if trace:
                # A trace can quote lone surrogates, which orjson refuses.
                fields["exception"] = trace.encode("utf-8", "backslashreplace").decode()
            line = printable_json(fields)
        else:
            indented = "".join(f"\n    {printable(line)}" for line in (trace or "").splitlines())
            line = f"{timestamp()} {level:<7} {message}{indented}"
        self.add_line(line)

    def access(self, record: RequestRecord) -> None:
        """Writes the access line without `logging`, which would cost more than scheduling the request did."""
        if self._logs_access:
            self.add_line(access_json(record) if self._as_json else access_text(record))

    def add_line(self, line: str) -> None:
        if len(self._pending) < _MAX_PENDING_LINES:
            self._pending.append(line)
        else:
            self.dropped += 1

    def _write_forever(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(_FLUSH_INTERVAL)
            if lines := [self._pending.popleft() for _ in range(len(self._pending))]:
                with suppress(OSError, ValueError):  # A closed pipe or a full disk must not stop the proxy.
                    self._stream.write("\n".join(lines) + "\n")
                    self._stream.flush()
