import random
from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.config.values import Fraction
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class LoraAffinity:
    # This is the chance of keeping the endpoints where the adapter is active, when others have room for it.
    threshold: Fraction = 0.999
    # Current vLLM lists an active adapter as both running and waiting. The original rule counts it twice.
    count_once: bool = False

    def __str__(self) -> str:
        return "keeps endpoints where the adapter is active, or else those with room for it"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        active = []
        with_room = []
        for endpoint in candidates:
            if not (metrics := endpoint.metrics):
                continue
            running = metrics.running_adapters
            waiting = metrics.waiting_adapters
            used_slots = len(running | waiting) if self.count_once else len(running) + len(waiting)
            if request.model in running or request.model in waiting:
                active.append(endpoint)
            elif used_slots < metrics.max_adapters:
                with_room.append(endpoint)
        if active and with_room:
            return active if random.random() < self.threshold else with_room
        return active or with_room
