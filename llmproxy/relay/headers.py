"""Which headers pass the proxy in each direction, and those that it adds."""

import time
from collections.abc import Iterable
from email.utils import formatdate
from functools import lru_cache

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
# These describe a body's exact bytes, so they are false once it is decompressed or rewritten (RFC 9530).
DIGESTS = frozenset({b"content-digest", b"repr-digest", b"digest", b"content-md5", b"etag"})
# Content-Encoding goes because a compressed body is sent on decompressed: engines do not decode one.
NOT_FORWARDED = _HOP_BY_HOP | frozenset(
    b"host expect content-encoding accept-encoding x-request-id x-forwarded-for".split()
)
# vLLM allows every origin. Who may call from a browser is for our `cors` setting to say.
_CORS = (b"allow-origin", b"allow-credentials", b"allow-methods", b"allow-headers", b"expose-headers")
NOT_RETURNED = (
    _HOP_BY_HOP
    | {b"x-request-id", b"request-id", b"x-accel-buffering", b"alt-svc"}
    | {b"x-llmproxy-endpoint", b"x-llmproxy-model", b"x-llmproxy-pool"}
    | {b"x-llmproxy-prefill-endpoint"}
    | {b"access-control-" + name for name in _CORS}
)
# What someone else's service says of the operator's account with it is not for the operator's clients.
OF_OUR_ACCOUNT = frozenset(b"set-cookie openai-organization openai-project anthropic-organization-id".split())


def end_to_end(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> bytes:
    """The header lines to pass on: all but `dropped` and those that `Connection` names."""
    pieces: list[bytes] = []
    for name, value in headers:
        lowered = name.lower()
        if lowered not in dropped:
            pieces += (name, b": ", value, b"\r\n")
        elif lowered == b"connection" and value.lower() not in (b"keep-alive", b"close"):
            named = {token.strip() for token in value.lower().split(b",")}
            if not named <= dropped:
                return end_to_end(headers, dropped | named)
    return b"".join(pieces)


def accepts_encoding(accept_encoding: str, coding: str) -> bool:
    weights = {}
    for item in accept_encoding.lower().replace(" ", "").split(","):
        name, _, weight = item.partition(";q=")
        weights[name] = not weight or bool(weight.strip("0."))
    return weights.get(coding, weights.get("*", False))


def date_line() -> bytes:
    return _date_line_at(int(time.time()))


@lru_cache(maxsize=1)
def _date_line_at(second: int) -> bytes:
    return f"Date: {formatdate(second, usegmt=True)}\r\n".encode()
