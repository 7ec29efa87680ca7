"""The connection to Valkey or Redis: its key names, its clock, and whether it is up.

It knows nothing of what is stored, so that anything which replicas must agree on can use it.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from llmproxy.config import schema
from llmproxy.config.store_url import parse_store_url
from llmproxy.errors import CommandError
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

FORMAT = 1
Command = Sequence[str | bytes | int]

_PATIENCE = 1.0
_PATIENCE_WHEN_JOINING = 4.0
_CHECK_INTERVAL = 0.5
_FIRST_RETRY, _SLOWEST_RETRY = 0.1, 2.0
_LONGEST_CAUSE = 200
# A script that writes, so that a read-only or full store, or a user who may run no scripts, counts as down.
_CHECK = """
local checks = redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], 600)
return {checks, redis.call('TIME')}
"""


class StoreDown(Exception):
    """The commands may or may not have run."""


class Store:
    def __init__(self, config: schema.State) -> None:
        try:
            self._url = parse_store_url(config.url.get_secret_value() if config.url else "")
        except ValueError as error:
            raise CommandError(f"state.url: {error}") from None
        try:
            from llmproxy.state.client import Client
        except ImportError:
            raise CommandError(
                "state.url needs the redis package; in llmproxy's source, run: pip install '.[valkey]'"
            ) from None
        self.replica_id = secrets.token_hex(8)
        self.errors = 0
        # Called when the store turns out to have lost data: it was emptied, restarted or failed over.
        self.on_loss: list[Callable[[], None]] = []
        # Called after an outage, with the moment of the last check before it. Later writes may be lost.
        self.on_rejoin: list[Callable[[float], None]] = []
        self._client, self._tasks = Client(self._url), Tasks()
        self._prefix = f"{config.prefix}:v{FORMAT}:"
        self._patience = max(_PATIENCE, config.timeout)
        self._up, self._tried = asyncio.Event(), asyncio.Event()
        self._checks, self._checked_at = 0, 0.0
        self._clock_offset = float("-inf")

    @property
    def up(self) -> bool:
        return self._up.is_set()

    async def until_up(self) -> None:
        await self._up.wait()

    def key(self, name: str) -> str:
        return self._prefix + name

    def to_store_time(self, moment: float) -> int:
        """From our monotonic clock to microseconds on the store's, which is the same for all replicas.

        Only once the store has been up.
        """
        return int((moment + self._clock_offset) * 1e6)

    def to_local_time(self, stamp: int) -> float:
        """The reverse of `stamp`, but never in the future."""
        return min(stamp / 1e6 - self._clock_offset, monotonic())

    async def start(self) -> None:
        """Returns after the first attempt to join, whatever came of it. If cancelled, attempts go on."""
        self._tasks.keep_running(self._check_forever)
        await self._tried.wait()

    async def close(self) -> None:
        await self._tasks.close()
        self._up.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self._client.close()

    async def run(self, *commands: Command, blocks_for: float = 0) -> list[Any]:
        """One round trip, and a reply for each command. Raises StoreDown, at once if that is known."""
        if not self.up:
            raise StoreDown
        return await self._send(commands, self._patience + blocks_for)

    async def _send(self, commands: Sequence[Command], patience: float) -> list[Any]:
        try:
            async with asyncio.timeout(patience):
                return await self._client.run(commands)
        except OSError as error:
            self._failed(str(error) or f"no reply within {patience:g} s")
            raise StoreDown from None

    def _failed(self, cause: str) -> None:
        self.errors += 1
        if self.up or not self._tried.is_set():
            for secret in filter(None, (self._url.password, self._url.options.get("sentinel_password"))):
                cause = cause.replace(secret, "***")
            log.warning(
                "The store at %s is down, so this replica routes alone: %s", self._url, cause[:_LONGEST_CAUSE]
            )
        self._up.clear()

    async def _check_forever(self) -> None:
        retry = _FIRST_RETRY
        while True:
            was_up = self.up
            with suppress(StoreDown):
                await self._check()
            self._tried.set()
            if was_up and self.up:
                retry = _FIRST_RETRY
            if self.up:
                await asyncio.sleep(_CHECK_INTERVAL)
            if not self.up:
                await asyncio.sleep(retry)
                retry = min(retry * 2, _SLOWEST_RETRY)
                await self._client.drop_idle_connections()  # they may lead to a server that was replaced

    async def _check(self) -> None:
        command, asked = ("EVAL", _CHECK, 1, self.key(f"replica:{self.replica_id}")), monotonic()
        patience = self._patience if self.up else max(self._patience, _PATIENCE_WHEN_JOINING)
        [(checks, (seconds, microseconds))] = await self._send([command], patience)
        # The store read its clock between our question and its answer; a slow answer thus spoils nothing.
        clock = int(seconds) + int(microseconds) / 1e6
        self._clock_offset = min(max(self._clock_offset, clock - monotonic()), clock - asked)
        lost, self._checks = checks <= self._checks, checks
        if not self.up:
            log.info("Joined the store at %s as replica %s", self._url, self.replica_id)
            self._up.set()
            for rejoined in self.on_rejoin if self._checked_at else ():
                rejoined(self._checked_at)
        self._checked_at = asked
        if lost:
            log.warning("The store at %s has lost data, and is being refilled", self._url)
            for callback in self.on_loss:
                callback()
