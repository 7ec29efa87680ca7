"""Asks a vLLM whether its engine can generate, which its `/health` does not say.

`/health_generate` makes an idle engine run a forward pass, and a stopping server waits for the answer. So
it is asked only while there is a doubt, one question at a time, and with a short time limit.
"""

import asyncio
from time import monotonic

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import Halt, State
from llmproxy.fleet.pool import Pool
from llmproxy.monitor.advice import NO_SUCH_PAGE
from llmproxy.monitor.poller import Poller
from llmproxy.monitor.rounds import Rounds
from llmproxy.protocol.replies.document import parse_object
from llmproxy.upstream.fetch import Page

# The engine answers between two steps, so this must be longer than a step.
_ANSWER_WITHIN = 3.0


class EngineCheck:
    def __init__(self, pool: Pool, endpoint: Endpoint, poller: Poller) -> None:
        self.rounds = Rounds()
        self._pool = pool
        self._endpoint = endpoint
        self._poller = poller
        self._lacks_route = False

    def server_stopped(self) -> None:
        """The next server at this address may be another release."""
        self._lacks_route = False

    async def run_forever(self) -> None:
        while True:
            async with self.rounds.next():
                has_asked = await self._check()
            if has_asked:
                await asyncio.sleep(self._pool.config.monitor.health / 2)

    async def _check(self) -> bool:
        """Gives whether the server was asked."""
        endpoint, health = self._endpoint, self._endpoint.health
        if endpoint.state is State.ASLEEP:
            # It needs no ejection, which would delay its waking. But requests that it has must move.
            health.halt = Halt.PAUSED if endpoint.leases else None
            return False
        if self._lacks_route or not _is_vllm(endpoint):
            health.halt = None
            return False
        # The server's own limit must run out before ours does.
        seconds = min(_ANSWER_WITHIN, self._pool.config.monitor.timeout * 0.75)
        page = await self._poller.get(f"/health_generate?timeout_s={seconds:g}")
        if page.failure:
            return True  # A server that does not answer at all is for the probes to judge.
        self._lacks_route = page.status in NO_SUCH_PAGE
        health.halt = read_halt(page)
        if health.halt and State.ASLEEP not in endpoint.overrides.values():
            health.eject(health.halt, monotonic())
            self._pool.refresh(endpoint)
        return True


def read_halt(page: Page) -> Halt | None:
    answer = (parse_object(page.body) or {}) if page.status == 503 else {}
    match answer.get("reason"):
        case "sleeping":
            return Halt.PAUSED
        case "probe_timeout" | "engine_dead":
            return Halt.HUNG
        # A sound engine gives this reason too, on a platform that has no forward probe.
        case "probe_failed" if "shutting down" in str(answer.get("error")):
            return Halt.STOPPING
    return None


def _is_vllm(endpoint: Endpoint) -> bool:
    """SGLang has a route of this name too, which queues a request."""
    first = next(iter(endpoint.models.values()), None) if endpoint.models else None
    return first is not None and first.entry.get("owned_by") == "vllm"
