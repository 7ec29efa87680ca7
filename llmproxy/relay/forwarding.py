"""The head of a request as a back end gets it."""

from llmproxy.contract import Target
from llmproxy.protocol.header_names import CREDENTIALS, RANK, TAG
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.headers import DIGESTS, NOT_FORWARDED, end_to_end
from llmproxy.relay.resources import Upstream

_CONTENT_TYPE = frozenset({b"content-type"})
_RANK = frozenset({RANK.lower().encode()})
_TAG = frozenset({TAG.lower().encode()})
# Someone else's service gets only these of a client's headers. Any other may be private.
_PUBLIC = frozenset(b"accept content-type user-agent anthropic-version anthropic-beta openai-beta".split())


def request_head(
    client: Downstream,
    upstream: Upstream,
    target: Target,
    request_id: str,
    must_be_read: bool,
    length: int,
    is_changed: bool,
    path: str,
) -> bytes:
    """`is_changed` says that the body is not the bytes that the client sent.

    With a `path`, it is a POST of JSON to there, whatever the client's request was.
    """
    connector, method = upstream.connector, "POST" if path else client.method
    dropped = NOT_FORWARDED | target.dropped_headers if target.dropped_headers else NOT_FORWARDED
    if connector.authorization:
        dropped |= CREDENTIALS
    if is_changed:
        dropped |= DIGESTS
    lines = f"Content-Length: {length}\r\n" if length or method == "POST" else ""
    if path:
        dropped |= _CONTENT_TYPE
        lines += "Content-Type: application/json\r\n"
    if target.rank is not None:
        dropped |= _RANK
        lines += f"{RANK}: {target.rank}\r\n"
    if target.tag:
        dropped |= _TAG
        lines += f"{TAG}: {target.tag}\r\n"
    accepted = "identity" if must_be_read else client.headers.get("Accept-Encoding", "identity")
    last_lines = f"Accept-Encoding: {accepted}\r\n"
    if upstream.settings.is_external:
        dropped |= {name.lower() for name, _ in client.request.raw_headers} - _PUBLIC
        if client.speaks_anthropic:
            # Anthropic's own service takes its key in no other header.
            lines += connector.authorization.replace("Authorization: Bearer", "X-Api-Key:", 1)
    else:
        addresses = ", ".join(
            (*client.headers.getall("X-Forwarded-For", ()), client.connection.client_address)
        )
        last_lines += f"X-Request-Id: {request_id}\r\nX-Forwarded-For: {addresses}\r\n"
    # This ends the head, because each proxy names itself after those before it (RFC 9110, 7.6.3).
    last_lines += f"Via: {'1.1' if client.is_http11 else '1.0'} llmproxy\r\n\r\n"
    head = connector.head(target.spec, method, path or client.path + client.query, lines)
    return (
        head + end_to_end(client.request.raw_headers, dropped) + last_lines.encode("utf-8", "surrogateescape")
    )
