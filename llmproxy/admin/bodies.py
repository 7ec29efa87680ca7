"""Reads the JSON that operators send to the admin API."""

import json
from typing import Any

from llmproxy.protocol.errors import Refused


def read_object(body: bytes, example: str) -> dict[str, Any]:
    try:
        # Unlike orjson, this takes the byte order mark and the UTF-16 that PowerShell writes.
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()  # This refuses half of a surrogate pair.
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Refused(400, "invalid_json", f"The body must be a JSON object, such as {example}.")
    return fields
