"""The request as a back end gets it."""

from copy import copy

from llmproxy.config.schema import ClientKey
from llmproxy.dispatch.keyring import may_raise_priority
from llmproxy.fleet.lease import Lease
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.headers import CREDENTIALS, DIGESTS, NOT_FORWARDED, RANK, TAG, end_to_end
from llmproxy.upstream.connector import Connector

_PRIORITY = "x-vllm-priority"
_CONTENT_TYPE = frozenset({b"content-type"})
_RANK = frozenset({RANK.lower().encode()})
_TAG = frozenset({TAG.lower().encode()})
_NOT_FORWARDED_WITH_KEYS = NOT_FORWARDED | CREDENTIALS
# Someone else's service gets only these of a client's headers. Any other may be private.
_PUBLIC = frozenset(b"accept content-type user-agent anthropic-version anthropic-beta openai-beta".split())


class Forwarded:
    """What all of a request's attempts on one pool send alike."""

    def __init__(
        self,
        client: Downstream,
        request_id: str,
        key: ClientKey | None,
        must_be_read: bool,
        is_external: bool,
    ) -> None:
        self._client = client
        self._is_external = is_external
        self._dropped = _NOT_FORWARDED_WITH_KEYS if key else NOT_FORWARDED
        if is_external:
            self._dropped |= {name.lower() for name, _ in client.request.raw_headers} - _PUBLIC
        elif not may_raise_priority(key) and any(
            "-" in each for each in client.headers.getall(_PRIORITY, ())
        ):
            self._dropped |= {_PRIORITY.encode()}
        accepted = "identity" if must_be_read else client.headers.get("Accept-Encoding", "identity")
        addresses = ", ".join(
            (*client.headers.getall("X-Forwarded-For", ()), client.connection.client_address)
        )
        private = "" if is_external else f"X-Request-Id: {request_id}\r\nX-Forwarded-For: {addresses}\r\n"
        via = f"Via: {'1.1' if client.is_http11 else '1.0'} llmproxy\r\n"
        # These end the head, because each proxy names itself after those before it (RFC 9110, 7.6.3).
        self._own_lines = f"Accept-Encoding: {accepted}\r\n{private}{via}\r\n".encode(
            "utf-8", "surrogateescape"
        )

    def without_rank(self) -> "Forwarded":
        """A client that names a rank means one of its decode server."""
        other = copy(self)
        other._dropped = self._dropped | _RANK
        return other

    def message(
        self, connector: Connector, lease: Lease, body: bytes, is_changed: bool, path: str = ""
    ) -> list[bytes]:
        """With a `path`, it is a POST of JSON to there, whatever the client's request was."""
        client, dropped = self._client, self._dropped
        method = "POST" if path else client.method
        if connector.authorization:
            dropped |= CREDENTIALS
        if is_changed:
            dropped |= DIGESTS
        lines = f"Content-Length: {len(body)}\r\n" if body or method == "POST" else ""
        if path:
            dropped |= _CONTENT_TYPE
            lines += "Content-Type: application/json\r\n"
        if self._is_external and client.speaks_anthropic:
            # Anthropic's own service takes its key in no other header.
            lines += connector.authorization.replace("Authorization: Bearer", "X-Api-Key:", 1)
        if lease.pinned_rank is not None:
            dropped |= _RANK
            lines += f"{RANK}: {lease.pinned_rank}\r\n"
        if lease.tag:
            dropped |= _TAG
            lines += f"{TAG}: {lease.tag}\r\n"
        head = connector.head(lease.endpoint.spec, method, path or client.path + client.query, lines)
        return [head + end_to_end(client.request.raw_headers, dropped) + self._own_lines, body]
