"""The real gate, scheduler and queue in front of the planner's engines, for `run_in_virtual_time`."""

import asyncio
import dataclasses
from functools import partial

from llmproxy.admission.gate import Gate
from llmproxy.admission.queue import WaitQueue
from llmproxy.admission.ticket import Ticket
from llmproxy.config import schema
from llmproxy.planning.plan import server as planner
from llmproxy.planning.plan.cache import Caching
from llmproxy.planning.plan.engine import EngineModel, Job, Timing
from llmproxy.planning.plan.prompts import TOKEN_BYTES
from llmproxy.protocol.prompt import hash_blocks
from llmproxy.sessions import Sessions, state_key
from llmproxy.telemetry.records import RequestRecord
from tests.support.fleet import make_pool, make_request, make_scheduler

_H100 = Timing(6.5e-3, 20e-6, 1e-9, 25e-6, 45e-9)  # With an 8B model.
_SCRAPE_INTERVAL = 0.5
# A replica hears of its peers' load and prompts after this long.
_PEER_DELAY = 0.02


def now():
    return asyncio.get_running_loop().time()


class Server(planner.Server):
    def __init__(self, kv_tokens=400_000, offload_tokens=0, max_num_seqs=256, speed=0.2):
        timing = Timing(*(seconds / speed for seconds in _H100))
        caching = Caching(max(kv_tokens, offload_tokens))
        super().__init__(EngineModel(timing, caching, kv_tokens, batch_sequences=max_num_seqs), kv_tokens)

    async def generate(self, messages, output_tokens, on_first_token):
        """Gives the number of prompt tokens that were cached."""
        ended = asyncio.Event()
        job = Job(
            tuple(hash_blocks(messages)), output_tokens, lambda _: on_first_token(), lambda _: ended.set()
        )
        self.send(job)
        await ended.wait()
        return job.cached


@dataclasses.dataclass
class Turn:
    """One request, as its client saw it."""

    client: object
    record: RequestRecord
    first_token_at: float | None = None
    ended_at: float | None = None
    cached_tokens: int = 0

    @property
    def wait(self):
        """For the first token, or so far."""
        return (self.first_token_at or now()) - self.record.started


class Replica:
    def __init__(self, servers, holds, queue, pool):
        self.pool = make_pool(*(server.metrics() for server in servers), clock=now, **pool)
        self.queue = WaitQueue(schema.Queue(**queue))
        self.gate = Gate(self.pool, self.queue, Sessions(schema.Sessions(), now), _raise)
        self.gate.scheduler = make_scheduler("balanced")
        self.gate.set_holding(holds)


class VirtualFleet:
    """Endpoints A, B, C and so on stand for the servers. Requests go to the replicas in turn."""

    def __init__(self, servers, replicas=1, holds=True, queue=None, has_rivals=False, **pool):
        self._has_rivals = has_rivals
        self.servers = {chr(ord("A") + index): server for index, server in enumerate(servers)}
        self.replicas = [Replica(servers, holds, queue or {}, pool) for _ in range(replicas)]
        self.pool = self.replicas[0].pool
        self.turns = []
        self.unscraped = set()  # The names of the servers whose metrics page does not answer.
        self._clients = []
        for replica in self.replicas:
            replica.pool.cache.on_prompt.append(partial(self._tell_peers, replica))
            replica.pool.cache.on_park.append(partial(self._tell_peers_of_parking, replica))
        self._services = [asyncio.create_task(self._scrape_forever())]
        if replicas > 1:
            self._services.append(asyncio.create_task(self._share_load_forever()))

    def start(self, work):
        self._clients.append(asyncio.create_task(work))

    def dismiss_clients(self):
        for task in self._clients:
            task.cancel()

    def stop(self):
        for task in (*self._clients, *self._services):
            task.cancel()

    async def run_for(self, seconds):
        """Gives the turns that were open at some time during that. A client's exception fails the test."""
        began = now()
        await asyncio.sleep(seconds)
        for task in (*self._clients, *self._services):
            if task.done() and not task.cancelled():
                task.result()
        return [turn for turn in self.turns if (turn.ended_at or now()) > began]

    async def ask(self, messages, output_tokens=20, client=None, session="", **fields):
        """Takes a request through the steps that the gateway does."""
        replica = self.replicas[len(self.turns) % len(self.replicas)]
        tokens = sum(map(len, messages)) // TOKEN_BYTES
        blocks = hash_blocks(messages)[::-1]
        fields = {"stream": True, "has_rivals": self._has_rivals, **fields}
        request = make_request(
            replica.pool, blocks=blocks, prompt_tokens=tokens, max_tokens=output_tokens, **fields
        )
        turn = Turn(client, RequestRecord("", "POST", request.path, started=now()))
        turn.record.prompt_tokens = tokens
        ticket = Ticket(request, turn.record, state_key("", session or str(len(self.turns))), not session)
        self.turns.append(turn)

        def on_first_token():
            turn.first_token_at = now()
            if request.stream:
                lease.first_token(now())

        try:
            await replica.gate.pre_schedule(ticket)
            lease = await replica.gate.admit(ticket)
            server = self.servers[lease.endpoint.name]
            turn.cached_tokens = await server.generate(messages, output_tokens, on_first_token)
            lease.completed(output_tokens)
            turn.ended_at = now()
        finally:
            if ticket.lease:
                ticket.lease.release()
        return turn

    async def _scrape_forever(self):
        while True:
            for name, server in self.servers.items():
                await asyncio.sleep(_SCRAPE_INTERVAL / len(self.servers))
                for replica in self.replicas:
                    endpoint = replica.pool.by_name[name]
                    if name in self.unscraped:
                        endpoint.forget_metrics()
                    else:
                        replica.pool.record_scrape(endpoint, server.metrics(), now())
                        replica.gate.scraped(endpoint)

    async def _share_load_forever(self):
        while True:
            await asyncio.sleep(_PEER_DELAY)
            for replica in self.replicas:
                for name, endpoint in replica.pool.by_name.items():
                    seen = [peer.pool.by_name[name] for peer in self.replicas if peer is not replica]
                    prefill = sum(each.prefill.tokens for each in seen)
                    endpoint.set_peer_load(sum(each.sequences for each in seen), prefill)

    def _tell_peers_of_parking(self, sender, endpoint, blocks):
        for peer in self.replicas:
            if peer is not sender:
                index = peer.pool.by_name[endpoint.name].prefixes
                asyncio.get_running_loop().call_later(_PEER_DELAY, index.park, blocks[0])

    def _tell_peers(self, sender, endpoint, blocks):
        def deliver(pool):
            pool.cache.record_peers_prompt(pool.by_name[endpoint.name], blocks, now())

        for peer in self.replicas:
            if peer is not sender:
                asyncio.get_running_loop().call_later(_PEER_DELAY, deliver, peer.pool)


def _raise(_, error):
    raise error
