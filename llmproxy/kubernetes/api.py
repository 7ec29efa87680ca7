"""Requests to the Kubernetes API.

Each request has a connection of its own. Requests are rare, so that costs little, and in return no idle
connection can go stale or keep an expired certificate in use.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx
import orjson

from llmproxy.kubernetes.credentials import Credentials, load_credentials
from llmproxy.kubernetes.errors import KubernetesError

CONNECT_TIMEOUT = 5.0
REPLY_TIMEOUT = 15.0
# The server is asked to end each watch after this long, so one that stays silent for longer is dead.
WATCH_SECONDS = 45
WATCH_GRACE = 10.0
MAX_OBJECT_BYTES = 64 * 2**20
# A request that is told to come back later is repeated as often as client-go does, within this many seconds.
MAX_RETRIES = 10
MAX_RETRY_WAIT = 15.0
# A mistaken `Retry-After` must not stop discovery for good.
MAX_RETRY_AFTER = 300.0

_ADVICE = {
    401: "the token or client certificate is wrong or has expired",
    403: "RBAC does not allow it: bind a Role such as config/kubernetes/base/rbac.yaml in that namespace",
    429: "the API server is overloaded, or its priority and fairness rules throttle this account",
}

Json = dict[str, Any]
Query = Mapping[str, str | int]


class KubernetesApi:
    """Credentials are loaded at the first call. Every method reports a failure as KubernetesError."""

    def __init__(self, kubeconfig: Path | None = None, context: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._cached: Credentials | None = None
        self._loading = asyncio.Lock()

    async def namespace(self) -> str:
        """Gives the pod's own namespace, or that of the kubeconfig's context."""
        return (await self._credentials()).namespace

    async def get(self, path: str, query: Query | None = None) -> Json:
        async with self._request("GET", path, query, REPLY_TIMEOUT) as response:
            return _parse_object(await _read_body(response))

    async def patch(self, path: str, changes: Json, query: Query | None = None) -> Json:
        """Applies a JSON merge patch and gives the new object."""
        async with self._request("PATCH", path, query, REPLY_TIMEOUT, orjson.dumps(changes)) as response:
            return _parse_object(await _read_body(response))

    async def watch(self, path: str, query: Query) -> AsyncGenerator[list[Json]]:
        """Yields the events that arrived together, until the server ends the watch. ERROR events raise.

        The first batch is empty, and says that the watch has begun.
        """
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": WATCH_SECONDS}
        pending = bytearray()
        async with self._request("GET", path, query, WATCH_SECONDS + WATCH_GRACE) as response:
            yield []
            async for chunk in response.aiter_bytes():
                _append_bounded(pending, chunk)
                if b"\n" in chunk:
                    *lines, pending = pending.split(b"\n")
                    yield [_parse_event(line, path) for line in lines if line.strip()]
        if pending.strip():
            yield [_parse_event(pending, path)]

    async def _credentials(self) -> Credentials:
        async with self._loading:
            if self._cached is None or self._cached.expires_at <= time.time():
                self._cached = await load_credentials(self._kubeconfig, self._context)
            return self._cached

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, query: Query | None, read_timeout: float, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Sends the request again after a `Retry-After`, and once with fresh credentials after a 401."""
        deadline = time.monotonic() + MAX_RETRY_WAIT
        retries = 0
        has_fresh_credentials = False
        while True:
            credentials = await self._credentials()
            async with _send(credentials, method, path, query, read_timeout, body) as response:
                if response.is_success:
                    yield response
                    return
                message = _error_message(await _read_body(response))
            status = response.status_code
            wait = _seconds(response.headers.get("Retry-After")) if status == 429 or status >= 500 else None
            if status == 401:
                self._cached = None  # The token may have rotated since it was read.
            if status == 401 and not has_fresh_credentials:
                has_fresh_credentials = True
            elif wait is not None and retries < MAX_RETRIES and time.monotonic() + wait <= deadline:
                retries += 1
                await asyncio.sleep(wait)
            else:
                raise _status_error(f"{method} {path}", status, message, wait)


@asynccontextmanager
async def _send(
    credentials: Credentials,
    method: str,
    path: str,
    query: Query | None,
    read_timeout: float,
    body: bytes | None,
) -> AsyncIterator[httpx.Response]:
    cluster = credentials.cluster
    headers = {"Content-Type": "application/merge-patch+json"} if body else {}
    if credentials.token:
        headers["Authorization"] = f"Bearer {credentials.token}"
    extensions = {"sni_hostname": cluster.tls_server_name} if cluster.tls_server_name else {}
    # The client is made in a thread, because the first one imports its transport, which blocks.
    client = await asyncio.to_thread(_new_client, credentials, read_timeout)
    where = f"the Kubernetes API at {client.base_url.netloc.decode()}"
    try:
        async with (
            client,
            client.stream(
                method, path, params=query, content=body, headers=headers, extensions=extensions
            ) as reply,
        ):
            yield reply
    except httpx.ReadTimeout:
        raise KubernetesError(f"{where} was silent for {read_timeout:g} s") from None
    except (httpx.HTTPError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise KubernetesError(f"the connection to {where} failed: {cause}") from None


def _new_client(credentials: Credentials, read_timeout: float) -> httpx.AsyncClient:
    server = credentials.cluster.server
    try:
        return httpx.AsyncClient(
            base_url=server if "://" in server else f"https://{server}",
            headers={"Accept": "application/json", "User-Agent": "llmproxy"},
            verify=credentials.tls,
            timeout=httpx.Timeout(read_timeout, connect=CONNECT_TIMEOUT),
            # A pod's HTTPS_PROXY is meant for the internet, and would not reach the cluster's own API.
            trust_env=False,
            proxy=credentials.cluster.proxy_url or None,
        )
    except (httpx.InvalidURL, ValueError, ImportError):
        raise KubernetesError("the kubeconfig's server or proxy-url is not an HTTP or HTTPS URL") from None


def _append_bounded(buffer: bytearray, chunk: bytes) -> None:
    buffer += chunk
    if len(buffer) > MAX_OBJECT_BYTES:
        raise KubernetesError(f"the Kubernetes API sent an object of more than {MAX_OBJECT_BYTES} bytes")


async def _read_body(response: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        _append_bounded(body, chunk)
    return body


def _parse_object(data: bytearray) -> Json:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise KubernetesError("the Kubernetes API sent something other than a whole JSON object")
    return value


def _parse_event(line: bytearray, path: str) -> Json:
    event = _parse_object(line)
    if event.get("type") == "ERROR" and isinstance(status := event.get("object"), dict):
        wait = _seconds((status.get("details") or {}).get("retryAfterSeconds"))
        raise _status_error(f"the watch of {path}", status.get("code"), str(status.get("message")), wait)
    return event


def _seconds(retry_after: object) -> float | None:
    """Like client-go, this reads only whole seconds, and not the header's other form, a date."""
    text = str(retry_after)
    return min(float(text), MAX_RETRY_AFTER) if text.isascii() and text.isdigit() else None


def _error_message(body: bytearray) -> str:
    try:
        return str(_parse_object(body).get("message", ""))
    except KubernetesError:
        return body[:200].decode(errors="replace")


def _status_error(request: str, status: int | None, message: str, wait: float | None) -> KubernetesError:
    one_line = " ".join(message.split())[:500]
    advice = f"; {_ADVICE[status]}" if status in _ADVICE else ""
    return KubernetesError(
        f"Kubernetes answered {request} with {status}: {one_line}{advice}", status, wait or 0
    )
