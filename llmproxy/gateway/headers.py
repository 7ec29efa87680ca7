"""Which headers pass the proxy, in each direction."""

from collections.abc import Iterable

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
