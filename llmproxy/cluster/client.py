"""The one module that knows the `redis` package."""

import asyncio
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

from redis.asyncio import ConnectionPool, Redis, SSLConnection
from redis.asyncio.sentinel import Sentinel, SentinelManagedSSLConnection
from redis.exceptions import RedisError, ResponseError

from llmproxy.config.store_url import CLUSTER_MODE, StoreUrl
from llmproxy.config.tls import client_context
from llmproxy.errors import CommandError

# This is short, so that a frozen sentinel leaves time to ask the next one.
_SENTINEL_TIMEOUT = 0.5
_CONNECT_TIMEOUT = 2.0


class _Tls(SSLConnection):
    """A connection with a ready context. The package would build one each time, which blocks the loop."""

    def __init__(self, context: ssl.SSLContext, **options: Any) -> None:
        super().__init__(**options)
        self.ssl_context.context = context


class _TlsBehindSentinel(SentinelManagedSSLConnection, _Tls):
    pass


class Client:
    """A pool of connections. It raises OSError for whatever goes wrong, and times no command out."""

    def __init__(self, url: StoreUrl) -> None:
        common: dict[str, Any] = {"protocol": 2}
        if url.tls:
            common |= {"connection_class": _Tls, "context": _tls_context(url.options)}
        server: dict[str, Any] = common | {
            "db": url.db,
            "username": url.username,
            "password": url.password,
            "socket_timeout": None,
            "socket_connect_timeout": _CONNECT_TIMEOUT,
        }
        # A server in cluster mode may refuse to select another database, so it is asked its mode in this one.
        self._database_zero: Redis | None = None
        self._sentinels = [_sentinel(url, *address, common) for address in url.hosts if url.service]
        if url.service:
            finder = Sentinel([])
            finder.sentinels = self._sentinels
            if url.tls:
                server["connection_class"] = _TlsBehindSentinel
            self._redis: Redis = finder.master_for(url.service, **server)
        else:
            [(host, port)] = url.hosts
            self._redis = Redis.from_pool(ConnectionPool(host=host, port=port, **server))
            server["db"] = 0
            self._database_zero = Redis.from_pool(ConnectionPool(host=host, port=port, **server))

    async def run(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        try:
            with _honouring_cancellation():
                replies: list[Any] = await pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        except ResponseError as error:
            raise OSError(CLUSTER_MODE if await self._is_in_cluster_mode() else str(error)) from None
        except (RedisError, ValueError) as error:  # A reply in another protocol raises ValueError.
            raise OSError(str(error) or type(error).__name__) from None
        return replies

    async def _is_in_cluster_mode(self) -> bool:
        """A cluster refuses commands with any of five errors, and none of them names the mode.

        Every user may say HELLO, whereas INFO and CLUSTER need a permission.
        """
        if self._database_zero is None:
            return False
        try:
            fields = await self._database_zero.execute_command("HELLO")  # type: ignore[no-untyped-call]
        except RedisError:
            return False
        return (b"mode", b"cluster") in pairwise(fields)

    async def drop_idle_connections(self) -> None:
        with suppress(RedisError, OSError):
            await self._redis.connection_pool.disconnect(inuse_connections=False)

    async def close(self) -> None:
        for client in filter(None, (self._redis, self._database_zero, *self._sentinels)):
            with suppress(RedisError, OSError):
                await client.connection_pool.disconnect()


@contextmanager
def _honouring_cancellation() -> Iterator[None]:
    """The package talks to sentinels through `asyncio.wait_for`, which on Python 3.11 can swallow one."""
    task = asyncio.current_task()
    assert task
    requests_before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > requests_before:
            raise asyncio.CancelledError


def _sentinel(url: StoreUrl, host: str, port: int, common: dict[str, Any]) -> Redis:
    pool = ConnectionPool(
        host=host,
        port=port,
        username=url.options.get("sentinel_username"),
        password=url.options.get("sentinel_password"),
        socket_timeout=_SENTINEL_TIMEOUT,
        socket_connect_timeout=_SENTINEL_TIMEOUT,
        **common,
    )
    return Redis.from_pool(pool)


def _tls_context(options: dict[str, str]) -> ssl.SSLContext:
    try:
        context = client_context(options.get("ssl_ca_certs"))
    except (OSError, ValueError) as error:
        raise CommandError(f"state.url: cannot load ssl_ca_certs: {error}") from None
    if certificate := options.get("ssl_certfile"):
        try:
            # The empty password keeps OpenSSL from prompting for one.
            context.load_cert_chain(certificate, options.get("ssl_keyfile"), password="")
        except (OSError, ValueError) as error:
            raise CommandError(f"state.url: cannot load ssl_certfile: {error}") from None
    return context
