"""Which headers pass the proxy, in each direction, and the ids that it reads or mints."""

import os
import re
from collections.abc import Iterable, Mapping

from llmproxy.protocol.errors import Refused

MAX_SESSION_ID = 256
_REQUEST_ID = re.compile(r"[!-~]{1,128}")

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
# Content-Encoding goes because a compressed body is sent on decompressed: engines do not decode one.
NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"expect", b"content-encoding", b"x-request-id", b"accept-encoding"}
NOT_FORWARDED_WITH_KEYS = NOT_FORWARDED | {b"authorization", b"x-api-key"}
# vLLM allows every origin. Who may call from a browser is for our `cors` setting to say.
_CORS = (b"allow-origin", b"allow-credentials", b"allow-methods", b"allow-headers", b"expose-headers")
NOT_RETURNED = _HOP_BY_HOP | {b"x-request-id", b"x-llmproxy-endpoint", b"x-accel-buffering", b"alt-svc"}
NOT_RETURNED |= {b"access-control-" + name for name in _CORS}


def end_to_end(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> bytes:
    """The header lines to pass on: all but `dropped` and those that `Connection` names."""
    lines = []
    for name, value in headers:
        lowered = name.lower()
        if lowered not in dropped:
            lines.append(b"%b: %b\r\n" % (name, value))
        elif lowered == b"connection" and value.lower() not in (b"keep-alive", b"close"):
            named = {token.strip() for token in value.lower().split(b",")}
            if not named <= dropped:
                return end_to_end(headers, dropped | named)
    return b"".join(lines)


def accepts_encoding(accept_encoding: str, coding: str) -> bool:
    weights = {}
    for item in accept_encoding.lower().replace(" ", "").split(","):
        name, _, weight = item.partition(";q=")
        weights[name] = not weight or bool(weight.strip("0."))
    return weights.get(coding, weights.get("*", False))


def new_uuid() -> str:
    """A version 4 UUID, in a third of the time that the `uuid` module takes."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def request_id(headers: Mapping[str, str]) -> str:
    """The client's, if it can stand as one word in a log line and a URL."""
    given = headers.get("X-Request-Id")
    return given if given and _REQUEST_ID.fullmatch(given) else new_uuid()


def session_id(headers: Mapping[str, str], name: str) -> str:
    """Empty when the client gave none."""
    given = headers.get(name, "").strip()
    if len(given) > MAX_SESSION_ID:
        raise Refused(400, "invalid_session_id", f"{name} may have at most {MAX_SESSION_ID} characters.")
    return given
