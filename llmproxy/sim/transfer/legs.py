"""Gives each request of a server with a connector to the side that its leg belongs to."""

import asyncio

from llmproxy.sim.generation import Generation
from llmproxy.sim.rank import Rank
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.transfer.connectors import Connector, DecodeLeg, Leg, PrefillLeg
from llmproxy.sim.transfer.consumer import Consumer
from llmproxy.sim.transfer.producer import Producer


class Legs:
    def __init__(self, settings: SimSettings, connector: Connector, ranks: list[Rank]) -> None:
        self.connector = connector
        self.producer = Producer(settings, connector, ranks)
        self._consumer = Consumer(settings, connector)

    async def start(self, host: str) -> None:
        self._consumer.start()
        await self.producer.start(host)

    async def close(self) -> None:
        await self._consumer.close()
        await self.producer.close()

    def begin(self, generation: Generation, leg: Leg) -> None:
        """Comes just before the engine gets the request."""
        if isinstance(leg, PrefillLeg):
            self.producer.mark(generation, leg)
            task = asyncio.create_task(self.producer.prefill(generation, leg))
        else:
            self._consumer.mark(generation, leg)
            task = asyncio.create_task(self._consumer.pull(generation, leg))
        generation.sequence.on_finished = task.cancel

    def refuse(self, leg: Leg | None) -> None:
        """When the decode server refuses a request, the prefill server frees its blocks at once."""
        if isinstance(leg, DecodeLeg):
            self._consumer.decline(leg)
