"""The ids of requests and sessions: read from the client, or minted."""

import random
import re
from collections.abc import Mapping

from llmproxy.protocol.errors import Refused

MAX_SESSION_ID = 256
# A request id must stand as one word in a log line and a URL.
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_AGENTS_SESSION_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "x-session-id")
_RANDOM = random.Random()  # It is our own, since a plugin may seed the shared one.


def new_id() -> str:
    """A version 4 UUID. It names a request or a session, and is no secret.

    A request takes two, and the `uuid` module would spend a twentieth of a short request on them.
    """
    digits = _RANDOM.getrandbits(128).to_bytes(16, "big").hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("X-Request-Id")
    return given if given and _REQUEST_ID.fullmatch(given) else new_id()


def session_id(headers: Mapping[str, str], name: str) -> str:
    """Empty when the client gave none."""
    given = headers.get(name, "").strip()
    if len(given) > MAX_SESSION_ID:
        raise Refused(400, "invalid_session_id", f"{name} may have at most {MAX_SESSION_ID} characters.")
    if given:
        return given
    # These were not meant for us, so one that we cannot use is no reason to refuse the request.
    for other in _AGENTS_SESSION_HEADERS:
        if other in headers and 0 < len(given := headers[other].strip()) <= MAX_SESSION_ID:
            return given
    return ""
