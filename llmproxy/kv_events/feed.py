"""Keeps one engine's mirror in step with its publisher. The engine has a mirror only while that works."""

import logging
from collections.abc import Callable
from contextlib import closing
from time import monotonic

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.mirror.mirror import Mirror
from llmproxy.kv_events.decoding import Decoder
from llmproxy.kv_events.loop_share import LoopShare
from llmproxy.kv_events.subscription import Break, Subscription
from llmproxy.protocol.kv_events import Cleared

log = logging.getLogger(__name__)


class NoTags(Exception):
    """The server is too old to say which request a block was stored for."""


class Feed:
    def __init__(self, engine: Endpoint, address: str, replay_address: str | None, share: LoopShare) -> None:
        self._engine = engine
        self._addresses = address, replay_address
        self._share = share
        self._decoder = Decoder()
        self._mirror = Mirror()
        self._next_number: int | None = None
        self._is_in_batch = False

    async def run(self, on_connect: Callable[[], None]) -> None:
        """Returns when the connection is lost. The next run goes on where this one has ended.

        Raises OSError if there is no connection, and ValueError for events that cannot be read.
        """
        with closing(Subscription(*self._addresses, self._next_number)) as subscription:
            await subscription.connect()
            self._engine.mirror = self._mirror
            on_connect()
            try:
                await subscription.read(self._take)
            finally:
                self._next_number = subscription.next_number
                if self._is_in_batch:
                    self._mirror.clear()  # The rest of that batch is lost.
                    self._is_in_batch = False
                if self._engine.mirror is self._mirror:
                    self._engine.mirror = None

    async def _take(self, batch: bytes | Break) -> None:
        self._is_in_batch = True
        await self._share.wait()
        if batch is Break.GAP:
            log.info(
                "Some KV events of %s were lost; its older blocks are estimated", self._engine.engine_name
            )
            self._mirror.clear()
        elif batch is Break.RESTART:
            self._engine.prefixes.clear()
            self._mirror.clear()
        else:
            for piece in self._decoder.pieces(batch):
                for event in piece:
                    if isinstance(event, Cleared):
                        self._engine.prefixes.clear()
                    self._mirror.apply(event, monotonic())
                await self._share.wait()
        self._is_in_batch = False
        if self._decoder.has_tags is False:
            raise NoTags
