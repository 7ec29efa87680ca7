"""The request as a back end gets it."""

from llmproxy.config.schema import ClientKey
from llmproxy.fleet.spec import EndpointSpec
from llmproxy.gateway.auth import may_raise_priority
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.headers import CREDENTIALS, DIGESTS, NOT_FORWARDED, end_to_end
from llmproxy.upstream.connector import Connector

_PRIORITY = "x-vllm-priority"
_NOT_FORWARDED_WITH_KEYS = NOT_FORWARDED | CREDENTIALS


class Forwarded:
    """What all of a request's attempts send alike."""

    def __init__(
        self, client: Downstream, request_id: str, key: ClientKey | None, must_be_read: bool
    ) -> None:
        self._client = client
        self._dropped = _NOT_FORWARDED_WITH_KEYS if key else NOT_FORWARDED
        if not may_raise_priority(key) and any("-" in each for each in client.headers.getall(_PRIORITY, ())):
            self._dropped |= {_PRIORITY.encode()}
        accepted = "identity" if must_be_read else client.headers.get("Accept-Encoding", "identity")
        addresses = ", ".join(
            (*client.headers.getall("X-Forwarded-For", ()), client.connection.client_address)
        )
        # These end the head, because each proxy names itself after those before it (RFC 9110, 7.6.3).
        self._own_lines = (
            f"Accept-Encoding: {accepted}\r\n"
            f"X-Request-Id: {request_id}\r\n"
            f"X-Forwarded-For: {addresses}\r\n"
            f"Via: {'1.1' if client.is_http11 else '1.0'} llmproxy\r\n\r\n"
        ).encode("utf-8", "surrogateescape")

    def message(self, connector: Connector, spec: EndpointSpec, body: bytes, is_changed: bool) -> list[bytes]:
        client = self._client
        dropped = self._dropped
        if connector.authorization:
            dropped |= CREDENTIALS
        if is_changed:
            dropped |= DIGESTS
        length = f"Content-Length: {len(body)}\r\n" if body or client.method == "POST" else ""
        head = connector.head(spec, client.method, client.path + client.query, length)
        return [head + end_to_end(client.request.raw_headers, dropped) + self._own_lines, body]
