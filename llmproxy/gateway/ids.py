"""The ids of requests and sessions: read from the client, or minted."""

import os
import re
from collections.abc import Iterator, Mapping

from llmproxy.protocol.errors import Refused

MAX_SESSION_ID = 256
# A request id must stand as one word in a log line and a URL.
REQUEST_ID = re.compile(r"[!-~]{1,128}")

_UUID = b"xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx "
_VARIANTS = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)
_BATCH = 256


def uuids() -> Iterator[str]:
    """Version 4 UUIDs. A request takes two, so they are made in batches, a column of digits at a time."""
    while True:
        batch = bytearray(_UUID * _BATCH)
        digits = os.urandom(len(batch) // 2).hex().encode()
        for column, mark in enumerate(_UUID):
            if mark in b"xy":
                random = digits[column :: len(_UUID)]
                batch[column :: len(_UUID)] = random.translate(_VARIANTS) if mark in b"y" else random
        yield from batch.decode().split()


def session_id(headers: Mapping[str, str], name: str) -> str:
    """Empty when the client gave none."""
    given = headers.get(name, "").strip()
    if len(given) > MAX_SESSION_ID:
        raise Refused(400, "invalid_session_id", f"{name} may have at most {MAX_SESSION_ID} characters.")
    return given
