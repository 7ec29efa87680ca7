"""The decode server's side: it reads a prompt's blocks from the prefill server."""

import asyncio
import time
from contextlib import suppress

import aiohttp

from llmproxy.config.values import Address
from llmproxy.sim import timing
from llmproxy.sim.bodies import Body
from llmproxy.sim.generation import Generation
from llmproxy.sim.sequence import Ending
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.transfer.connectors import Connector, DecodeLeg

_HEARTBEATS_PER_LEASE = 6
_NOTICE_SECONDS = 5


class _UnreachableError(Exception):
    """The prefill server is gone, is not the engine that the request names, or took too long."""


class Consumer:
    def __init__(self, settings: SimSettings, connector: Connector) -> None:
        self._settings = settings
        self._connector = connector
        self._notices: set[asyncio.Task[None]] = set()
        self._http: aiohttp.ClientSession

    def start(self) -> None:
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def close(self) -> None:
        await asyncio.gather(*self._notices)
        await self._http.close()

    def mark(self, generation: Generation, leg: DecodeLeg) -> None:
        """Makes the request a decode leg. It must not have started."""
        generation.sequence.on_allocated = generation.allocated.set
        generation.sequence.reported_hit = leg.cached_tokens

    async def pull(self, generation: Generation, leg: DecodeLeg) -> None:
        """The end of the request cancels this."""
        rank = generation.rank
        try:
            await self._until_allocated(generation, leg)
            intact = await self._transfer(generation, leg)
        except _UnreachableError:
            rank.transfers.failed += 1
            if self._settings.recompute_on_failure:
                rank.recompute(generation.sequence)
            else:
                rank.abort(generation.sequence, Ending.TRANSFER_FAILED)
        except asyncio.CancelledError:
            self.decline(leg)
            raise
        else:
            rank.receive(generation.sequence, intact=intact)

    def decline(self, leg: DecodeLeg) -> None:
        """Tells the prefill server that its blocks will not be read."""
        if not self._http.closed:
            notice = asyncio.create_task(self._notify(leg, "release"))
            self._notices.add(notice)
            notice.add_done_callback(self._notices.discard)

    async def _until_allocated(self, generation: Generation, leg: DecodeLeg) -> None:
        """Renews the lease for as long as the request is queued here."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._connector.lease_seconds / _HEARTBEATS_PER_LEASE):
                    await generation.allocated.wait()
                    return
            await self._notify(leg, "renew")

    async def _transfer(self, generation: Generation, leg: DecodeLeg) -> bool:
        """Gives whether the blocks held this prompt from the start of the transfer to its end."""
        rank = generation.rank
        tokens = generation.sequence.external_tokens
        wait = self._connector.lease_seconds if self._connector.is_concurrent else _NOTICE_SECONDS
        source = await self._call(leg, "read", wait)
        seconds = timing.network_seconds(tokens, source["location"], self._settings.location)
        # A rank has one link, so its transfers go one after another.
        now = time.monotonic()
        rank.link_free_at = max(now, rank.link_free_at) + seconds / self._settings.speed
        elapsed = rank.link_free_at - now
        await asyncio.sleep(elapsed)
        released = await self._call(leg, "release", _NOTICE_SECONDS)
        rank.transfers.completed += 1
        rank.transfers.seconds += elapsed
        rank.transfers.bytes += tokens * timing.KV_BYTES_PER_TOKEN
        return bool(released["was_leased"] and source["digest"] == generation.sequence.digest)

    async def _notify(self, leg: DecodeLeg, action: str) -> None:
        with suppress(_UnreachableError):
            await self._call(leg, action, _NOTICE_SECONDS)

    async def _call(self, leg: DecodeLeg, action: str, seconds: float) -> Body:
        address = Address(leg.host, leg.port)
        # Any client can name the host, and a simulator has no business with other machines.
        if not address.is_loopback:
            raise _UnreachableError
        try:
            async with self._http.post(
                f"http://{address}/{action}",
                json={"engine_id": leg.engine_id, "key": leg.key},
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
                raise_for_status=True,
            ) as reply:
                body: Body = await reply.json()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _UnreachableError from error
        return body
