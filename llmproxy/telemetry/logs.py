"""Log lines for people or as JSON, written by a thread so that a slow reader never blocks the loop."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import TextIO
from urllib.parse import quote

from llmproxy.config.schema import Log
from llmproxy.telemetry.printable import printable, printable_json
from llmproxy.telemetry.records import RequestRecord

_MAX_PENDING_LINES = 50_000
_FLUSH_INTERVAL = 0.05


def _timestamp() -> str:
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_whole_second(second)}.{millisecond:03}Z"


@lru_cache(maxsize=1)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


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
            fields = {"time": _timestamp(), "level": level, "message": message}
            if trace:
                # A trace can quote lone surrogates, which orjson refuses.
                fields["exception"] = trace.encode("utf-8", "backslashreplace").decode()
            line = printable_json(fields)
        else:
            indented = "".join(f"\n    {printable(line)}" for line in (trace or "").splitlines())
            line = f"{_timestamp()} {level:<7} {message}{indented}"
        self.add_line(line)

    def access(self, record: RequestRecord) -> None:
        """Writes the access line without `logging`, which would cost more than scheduling the request did."""
        if self._logs_access:
            self.add_line(_access_json(record) if self._as_json else _access_text(record))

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


def _access_text(record: RequestRecord) -> str:
    line = f"{_timestamp()} access  {record.status} {record.method} {record.path} id={record.id}"
    if record.key_name:
        line += f" key={record.key_name}"
    if record.model:
        line += f" model={record.model}"
    if record.endpoint:
        line += f" endpoint={record.endpoint.name}"
    if record.queued >= 0.001:
        line += f" queued={record.queued * 1000:.0f}ms"
    if record.first_token is not None:
        line += f" ttft={record.first_token * 1000:.0f}ms"
    line += f" total={int((record.duration or 0) * 1000)}ms"
    if len(record.attempts) > 1:
        line += f" attempts={len(record.attempts)}"
    if record.error:
        line += f" error={record.error}"
    line += f" client={record.client_address}"
    if record.user:
        line += f" user={quote(record.user, safe='@', errors='replace')}"  # It must stay one word.
    return printable(line)


def _access_json(record: RequestRecord) -> str:
    usage = record.metered
    fields = {
        "time": _timestamp(),
        "level": "access",
        "id": record.id,
        "method": record.method,
        "path": printable(record.path),
        "status": record.status,
        "error": record.error or None,
        "client": record.client_address,
        "key": record.key_name or None,
        "user": printable(record.user) or None,
        "model": record.model or None,
        "pool": record.pool or None,
        "endpoint": record.endpoint.name if record.endpoint else None,
        "attempts": len(record.attempts),
        "queued_s": round(record.queued, 4),
        "ttft_s": None if record.first_token is None else round(record.first_token, 4),
        "duration_s": round(record.duration or 0, 4),
        "prompt_tokens": usage.prompt if usage else None,
        "output_tokens": usage.output if usage else None,
        "estimated": record.is_estimated,
    }
    return printable_json(fields)
