"""The prefill server's side: it leases a prompt's blocks, and answers on the side channel."""

import asyncio
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from llmproxy.config.values import Address
from llmproxy.sim.bodies import Body, json_reply, read_body
from llmproxy.sim.generation import Generation
from llmproxy.sim.rank import Rank
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.transfer.connectors import Connector, PrefillLeg

# This is the index of a rank, and a leg's key.
_Key = tuple[int, str]
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class _Lease:
    sequence: Sequence
    expiry: asyncio.TimerHandle


class Producer:
    """A lease holds blocks, so the cache's size bounds the leases. Connections bound the rest."""

    def __init__(self, settings: SimSettings, connector: Connector, ranks: list[Rank]) -> None:
        self._settings = settings
        self._connector = connector
        self._ranks = ranks
        self._prefilling: dict[_Key, Sequence] = {}
        self._leases: dict[_Key, _Lease] = {}
        self._readers: dict[_Key, asyncio.Event] = {}
        app = web.Application()
        app.router.add_get("/query", self._query)
        app.router.add_post("/read", self._read)
        app.router.add_post("/renew", self._renew)
        app.router.add_post("/release", self._release)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)

    @property
    def address(self) -> Address:
        host, port = self._runner.addresses[0][:2]
        return Address(_LOOPBACK_FOR.get(host, host), port)

    @property
    def leases(self) -> int:
        return len(self._leases)

    async def start(self, host: str) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, self._settings.transfer_port, backlog=2048).start()

    async def close(self) -> None:
        # The side channel closes first, or a reader would take the freed blocks for a late read.
        if self._runner.server:
            await self._runner.cleanup()
        for key in list(self._leases):
            self._free(key)

    async def prefill(self, generation: Generation, leg: PrefillLeg) -> None:
        """Runs until it is cancelled, which the end of the request does."""
        sequence = generation.sequence
        key = (generation.rank.index, leg.key)
        self._prefilling[key] = sequence
        try:
            if key in self._readers:
                generation.rank.unblock(sequence)
            await asyncio.sleep(self._connector.lease_seconds)
            if sequence.blocked:
                generation.rank.abort(sequence, Ending.TRANSFER_FAILED)
        finally:
            self._prefilling.pop(key, None)

    def mark(self, generation: Generation, leg: PrefillLeg) -> None:
        """Makes the request a prefill leg. It must not have started."""
        generation.sequence.on_prefilled = partial(self._lease, generation, leg)
        if leg.waits_for_reader:
            generation.sequence.blocked = True
            generation.sequence.max_tokens = 1

    def _lease(self, generation: Generation, leg: PrefillLeg) -> None:
        key = (generation.rank.index, leg.key)
        self._free(key)
        expiry = asyncio.get_running_loop().call_later(self._connector.lease_seconds, self._expire, key)
        self._leases[key] = _Lease(generation.sequence, expiry)
        if leg.replies_with_params:
            generation.transfer_params = self._params(generation, leg)
        if key in self._readers:
            self._readers[key].set()

    def _params(self, generation: Generation, leg: PrefillLeg) -> Body:
        sequence = generation.sequence
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, sequence.allocated_blocks + 1))],
            "remote_engine_id": generation.rank.engine_id,
            "remote_request_id": leg.key,
            "remote_host": self.address.host,
            "remote_port": self.address.port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": sequence.computed_tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": sequence.cached_tokens,
        }

    def _expire(self, key: _Key) -> None:
        self._ranks[key[0]].transfers.expired += 1
        self._free(key)

    def _free(self, key: _Key) -> None:
        if lease := self._leases.pop(key, None):
            lease.expiry.cancel()
            self._ranks[key[0]].release(lease.sequence)

    async def _query(self, request: web.Request) -> web.Response:
        """This is the listing of Mooncake's bootstrap server."""
        workers = {"0": {"0": f"tcp://{self.address}"}}
        return json_reply(
            {str(rank.index): {"engine_id": rank.engine_id, "worker_addr": workers} for rank in self._ranks}
        )

    async def _read(self, request: web.Request) -> web.Response:
        """As with RDMA, a read succeeds whether or not the blocks still hold the prompt."""
        key = await self._key(request)
        if self._connector.is_concurrent and key not in self._leases:
            await self._until_leased(key)
        lease = self._leases.get(key)
        digest = lease.sequence.digest if lease and not lease.sequence.garbled else None
        return json_reply({"location": self._settings.location, "digest": digest})

    async def _until_leased(self, key: _Key) -> None:
        """The reader bounds this wait, by hanging up."""
        leased = self._readers.setdefault(key, asyncio.Event())
        if key in self._prefilling:
            self._ranks[key[0]].unblock(self._prefilling[key])
        try:
            await leased.wait()
        finally:
            self._readers.pop(key, None)

    async def _renew(self, request: web.Request) -> web.Response:
        key = await self._key(request)
        if lease := self._leases.get(key):
            loop = asyncio.get_running_loop()
            left = max(lease.expiry.when() - loop.time(), self._connector.lease_seconds * 2 / 3)
            lease.expiry.cancel()
            lease.expiry = loop.call_later(left, self._expire, key)
        return json_reply({})

    async def _release(self, request: web.Request) -> web.Response:
        key = await self._key(request)
        was_leased = key in self._leases
        if key in self._prefilling:
            # The reader has left, so a prefill that is still under way need not keep its blocks.
            self._prefilling[key].on_prefilled = None
        if not was_leased and not self._connector.is_concurrent:
            self._ranks[key[0]].transfers.late_notifications += 1
        self._free(key)
        return json_reply({"was_leased": was_leased})

    async def _key(self, request: web.Request) -> _Key:
        body = await read_body(request)
        key = str(body.get("key"))
        if body.get("engine_id") is None and key.isdecimal():
            return int(key) % len(self._ranks), key
        for rank in self._ranks:
            if rank.engine_id == body.get("engine_id"):
                return rank.index, key
        raise web.HTTPNotFound
