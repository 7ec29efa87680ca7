"""The access log's line for a request, as text or as JSON."""

import time
from functools import lru_cache
from urllib.parse import quote

from llmproxy.telemetry.printable import printable, printable_json
from llmproxy.telemetry.records import RequestRecord

_MILLISECONDS = [f".{number:03}Z" for number in range(1000)]


def timestamp() -> str:
    now = time.time()
    return _whole_second(int(now)) + _MILLISECONDS[int(now % 1 * 1000)]


@lru_cache(maxsize=1)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def access_text(record: RequestRecord) -> str:
    line = f"{timestamp()} access  {record.status} {record.method} {record.path} id={record.id}"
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


def access_json(record: RequestRecord) -> str:
    usage = record.metered
    fields = {
        "time": timestamp(),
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
