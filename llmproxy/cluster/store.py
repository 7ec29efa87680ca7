"""The connection to Valkey or Redis: its key names, its clock, and whether it is up.

It knows nothing of what is stored, so that anything which replicas must agree on can use it.
"""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from llmproxy.config import schema
from llmproxy.config.store_url import CLUSTER_MODE, parse_store_url
from llmproxy.errors import CommandError
from llmproxy.tasks import Tasks
from llmproxy.waiting import Backoff, move_on_after

log = logging.getLogger(__name__)

FORMAT = 1
Command = Sequence[str | bytes | int]

_COMMAND_TIMEOUT = 1.0
_CONNECT_TIMEOUT = 4.0  # for the health check that has to open the connection
_CHECK_INTERVAL = 0.5
_FIRST_RETRY_DELAY = 0.1
_MAX_RETRY_DELAY = 2.0
_MAX_LOGGED_CAUSE = 200
# The health check is a script that writes. So a store counts as down if it is read-only or full, or if our
# user may run no scripts. It returns how many of our checks the store remembers, and the store's clock.
_CHECK_SCRIPT = """
local checks = redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], 600)
return {checks, redis.call('TIME')}
"""


class StoreDown(Exception):
    """The store gave no answer. The commands may or may not have run."""


class Store:
    """Runs commands, and checks in the background whether the store is up and has kept its data."""

    def __init__(self, config: schema.State) -> None:
        try:
            self._url = parse_store_url(config.url.get_secret_value() if config.url else "")
        except ValueError as error:
            raise CommandError(f"state.url: {error}") from None
        try:
            from llmproxy.cluster.client import Client
        except ImportError:
            raise CommandError(
                "state.url needs the redis package; in llmproxy's source, run: pip install '.[valkey]'"
            ) from None
        self.replica_id = f"{secrets.token_hex(8)}-0"  # Format 1 gives a name this shape.
        self.errors = 0
        self.unreadable = 0  # How many messages and values were ignored.
        self.cause = ""  # Why it was last found to be down.
        self.data_losses = 0  # How often it has turned out to be emptied, restarted or failed over.
        # Each is called after such a loss.
        self.on_data_loss: list[Callable[[], None]] = []
        # Each is called after an outage, with the moment from which our writes may have been lost.
        self.on_reconnect: list[Callable[[float], None]] = []
        self._client = Client(self._url)
        self._tasks = Tasks()
        self._prefix = f"{config.prefix}:v{FORMAT}:"
        self._timeout = max(_COMMAND_TIMEOUT, config.timeout)
        self._up = asyncio.Event()
        self._first_check_done = asyncio.Event()
        self._check_count = 0  # as the store last gave it
        self._checked_at = 0.0
        self._clock_offset = -math.inf  # the store's clock minus our monotonic one

    @property
    def up(self) -> bool:
        return self._up.is_set()

    async def until_up(self) -> None:
        await self._up.wait()

    def key(self, name: str) -> str:
        return self._prefix + name

    def to_shared_time(self, moment: float) -> int:
        """Converts from our monotonic clock to microseconds on the store's, which all replicas share.

        This works only once the store has been up.
        """
        return int((moment + self._clock_offset) * 1e6)

    def to_local_time(self, shared_time: int) -> float:
        """Reverses `to_shared_time`, but never gives a moment in the future."""
        return min(shared_time / 1e6 - self._clock_offset, monotonic())

    async def start(self) -> None:
        """Returns after the first attempt to connect, whatever came of it. If cancelled, attempts go on."""
        self._tasks.keep_running(self._check_forever)
        await self._first_check_done.wait()

    async def close(self) -> None:
        await self._tasks.close()
        self._up.clear()
        async with move_on_after(_COMMAND_TIMEOUT):
            await self._client.close()

    async def run(self, *commands: Command, blocks_for: float = 0) -> list[Any]:
        """Sends the commands in one round trip, and gives a reply for each.

        Raises StoreDown if that fails, and at once if the store is known to be down.
        """
        if not self.up:
            raise StoreDown
        return await self._send(commands, self._timeout + blocks_for)

    @contextmanager
    def ignoring_unreadable(self) -> Iterator[None]:
        """Surrounds the reading of one message or value, and counts the ValueError of a bad one."""
        try:
            yield
        except ValueError:
            if not self.unreadable:
                log.warning("The store holds data that is not of format %d; it is ignored", FORMAT)
            self.unreadable += 1

    async def _send(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        try:
            async with asyncio.timeout(timeout):
                return await self._client.run(commands)
        except OSError as error:  # TimeoutError is one too, and has no message.
            self._mark_down(str(error) or f"no reply within {timeout:g} s")
            raise StoreDown from None

    def _mark_down(self, cause: str) -> None:
        self.errors += 1
        is_newly_a_cluster = cause == CLUSTER_MODE and self.cause != CLUSTER_MODE
        if cause != CLUSTER_MODE:
            for secret in filter(None, (self._url.password, self._url.options.get("sentinel_password"))):
                cause = cause.replace(secret, "***")
        self.cause = cause[:_MAX_LOGGED_CAUSE]
        # Only the first failure of an outage is logged, unless a later one shows that waiting will not help.
        if self.up or not self._first_check_done.is_set() or is_newly_a_cluster:
            log.warning("The store at %s is down, so this replica routes alone: %s", self._url, self.cause)
        self._up.clear()

    async def _check_forever(self) -> None:
        backoff = Backoff(_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY)
        while True:
            was_up = self.up
            with suppress(StoreDown):
                await self._check()
            self._first_check_done.set()
            # The back-off is reset only after two good checks in a row, so a flapping store keeps it.
            if was_up and self.up:
                backoff.reset()
            if self.up:
                await asyncio.sleep(_CHECK_INTERVAL)
            if not self.up:  # Any command may have failed during that sleep.
                await backoff.sleep()
                await self._client.drop_idle_connections()  # They may lead to a server that was replaced.

    async def _check(self) -> None:
        # The script uses only the first key. With the others, it fails on a cluster as our commands would.
        keys = [self.key(name) for name in (f"replica:{self.replica_id}", "events", "load")]
        command: Command = ("EVAL", _CHECK_SCRIPT, len(keys), *keys)
        timeout = self._timeout if self.up else max(self._timeout, _CONNECT_TIMEOUT)
        sent_at = monotonic()
        [(check_count, (seconds, microseconds))] = await self._send([command], timeout)
        self._sync_clock(int(seconds) + int(microseconds) / 1e6, sent_at)
        # The count rises for as long as the store keeps its keys.
        lost_data = check_count <= self._check_count
        self._check_count = check_count
        if not self.up:
            log.info("Joined the store at %s as replica %s", self._url, self.replica_id)
            self._up.set()
            if self._checked_at:
                for on_reconnect in self.on_reconnect:
                    on_reconnect(self._checked_at)
        self._checked_at = sent_at
        if lost_data:
            log.warning("The store at %s has lost data, and is being refilled", self._url)
            self.data_losses += 1
            for on_data_loss in self.on_data_loss:
                on_data_loss()

    def _sync_clock(self, store_clock: float, sent_at: float) -> None:
        """The store read its clock between `sent_at` and now, which bounds the offset on both sides.

        The offset moves only as far as those bounds demand, so a slow reply does not spoil a good estimate.
        """
        lowest = store_clock - monotonic()
        highest = store_clock - sent_at
        self._clock_offset = min(max(self._clock_offset, lowest), highest)
