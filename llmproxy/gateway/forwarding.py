"""The request as a back end gets it."""

from llmproxy.fleet.spec import EndpointSpec
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.headers import CREDENTIALS, DIGESTS, NOT_FORWARDED, end_to_end
from llmproxy.upstream.connector import Connector


class Forwarded:
    """What all of a request's attempts send alike."""

    def __init__(self, client: Downstream, request_id: str, has_key: bool, must_be_read: bool) -> None:
        self._client = client
        self._request_id = request_id
        self._has_key = has_key
        self._must_be_read = must_be_read

    def message(self, connector: Connector, spec: EndpointSpec, body: bytes, is_changed: bool) -> list[bytes]:
        client = self._client
        dropped = NOT_FORWARDED
        if self._has_key or connector.authorization:
            dropped |= CREDENTIALS
        if is_changed:
            dropped |= DIGESTS
        length = f"Content-Length: {len(body)}\r\n" if body or client.method == "POST" else ""
        return [
            connector.head(spec, client.method, client.path + client.query, length)
            + end_to_end(client.request.raw_headers, dropped)
            + self._own_lines().encode("utf-8", "surrogateescape"),
            body,
        ]

    def _own_lines(self) -> str:
        """These end the head, because each proxy names itself after those before it (RFC 9110, 7.6.3)."""
        client = self._client
        accepted = "identity" if self._must_be_read else client.headers.get("Accept-Encoding", "identity")
        addresses = ", ".join(
            (*client.headers.getall("X-Forwarded-For", ()), client.request.remote or "unknown")
        )
        return (
            f"Accept-Encoding: {accepted}\r\n"
            f"X-Request-Id: {self._request_id}\r\n"
            f"X-Forwarded-For: {addresses}\r\n"
            f"Via: {'1.1' if client.is_http11 else '1.0'} llmproxy\r\n\r\n"
        )
