"""Calls a URL to start a pool, and another to stop it. URLs and headers are secrets."""

import asyncio
import re
from typing import Annotated

import httpx
from pydantic import AfterValidator, SecretStr

from llmproxy.config.tls import client_context
from llmproxy.config.urls import parse_http_url
from llmproxy.config.values import Duration, Key
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget

_CHECK_TIMEOUT = 4.0


def _check_url(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    try:
        parse_http_url(text)
    except ValueError as error:
        raise ValueError(f"must be a URL; {error}") from None
    try:
        httpx.URL(text)  # httpx sends the request, and is stricter about hosts than yarl.
    except (httpx.InvalidURL, ValueError):
        raise ValueError("must be a URL; correct its host, and remove any control character") from None
    return SecretStr(text)


Url = Annotated[SecretStr, AfterValidator(_check_url)]


class WebhookActivator:
    def __init__(
        self, *, up: Url, down: Url, headers: dict[str, Key] | None = None, timeout: Duration = 60
    ) -> None:
        self._urls = {"up": up, "down": down}
        self._headers = headers or {}
        self._timeout = timeout
        if not all(re.fullmatch(r"[A-Za-z0-9_-]+", name) for name in self._headers):
            raise ValueError("a name in `headers` is no header name; use letters, digits, - and _")

    async def up(self, target: ActivationTarget) -> None:
        await self._call("up", target)

    async def down(self, target: ActivationTarget) -> None:
        await self._call("down", target)

    async def check(self, target: ActivationTarget) -> None:
        """Only connects, because any request might start or stop the pool."""
        for action, secret in self._urls.items():
            url = httpx.URL(secret.get_secret_value())
            tls = await asyncio.to_thread(client_context) if url.scheme == "https" else None
            try:
                async with asyncio.timeout(min(self._timeout, _CHECK_TIMEOUT)):
                    _, writer = await asyncio.open_connection(
                        url.host, url.port or (443 if tls else 80), ssl=tls
                    )
            except OSError as error:
                detail = (
                    f"{type(error).__name__}; check the host and the port in its URL, and its certificate"
                )
                raise ActivationError(f"the `{action}` webhook could not be reached", detail) from None
            writer.transport.abort()

    async def _call(self, action: str, target: ActivationTarget) -> None:
        subject = f"the `{action}` webhook"
        url = self._urls[action].get_secret_value()
        headers = {name: value.get_secret_value() for name, value in self._headers.items()}
        body = {"pool": target.pool.name, "action": action}
        try:
            async with (
                await asyncio.to_thread(_client) as client,
                asyncio.timeout(self._timeout),
                client.stream("POST", url, json=body, headers=headers) as reply,
            ):
                if not reply.is_success:
                    raise ActivationError(f"{subject} answered with status {reply.status_code}")
        except TimeoutError:
            raise ActivationError(f"{subject} did not answer within {self._timeout:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise ActivationError(f"{subject} could not be reached", _root_cause_name(error)) from None


def _client() -> httpx.AsyncClient:
    """This blocks while it reads the CA store, so it is called in a thread."""
    return httpx.AsyncClient(
        headers={"User-Agent": "llmproxy"}, verify=client_context(), timeout=None, trust_env=False
    )


def _root_cause_name(error: BaseException) -> str:
    """Gives only the class of the root cause, because a message may quote the URL or a header."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return type(error).__name__
