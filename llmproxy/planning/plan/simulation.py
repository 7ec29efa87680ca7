"""Runs requests through the real dispatcher to simulated servers, in virtual time."""

import asyncio
import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llmproxy.admission.gate import Gate
from llmproxy.admission.queue import WaitQueue
from llmproxy.config.schema import Config
from llmproxy.contract import (
    Abort,
    Arrival,
    Outcome,
    PoolSettings,
    Refuse,
    Report,
    RequestLine,
    Result,
    Send,
    Settings,
    ToDispatcher,
)
from llmproxy.dispatch.calls import Calls
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.dispatch.retry_budget import RetryBudget
from llmproxy.dispatch.routing import Destination, Routing
from llmproxy.dispatch.services import Services
from llmproxy.fleet.pool import Pool
from llmproxy.planning.plan.engine import EngineModel, Job
from llmproxy.planning.plan.figures import Figures, Tally
from llmproxy.planning.plan.prompts import TOKEN_BYTES
from llmproxy.planning.plan.server import Server
from llmproxy.planning.plan.virtual_time import run_in_virtual_time
from llmproxy.planning.plan.workload import Request
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.model_list import ListedModel
from llmproxy.protocol.prompt import Prompt
from llmproxy.protocol.replies.facts import Usage
from llmproxy.protocol.replies.reader import Reader
from llmproxy.registry import Builder, build_stages
from llmproxy.scheduling.scheduler import Scheduler
from llmproxy.sessions import Sessions
from llmproxy.storage.database import Database
from llmproxy.storage.records import DatabaseRecords
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts
from llmproxy.upstream.connector import Connector

_MODEL = _POOL = "simulated"
_PATH = "/v1/chat/completions"
_SETTLED_AFTER = 180.0  # Once a fleet has been idle for this long, more scrapes change nothing.
# Chance in the first picks moves a short run's figures by a fifth, so it is run several times.
_ENOUGH_REQUESTS, _MOST_RUNS = 5000, 5
# A fleet that keeps a request waiting for this long is overloaded. To follow it further would take long.
_LONGEST_WAIT = 300.0
_LOOKS = 150_000
_PROGRESS_EVERY = 500
_READING = Reader().reading()


class Fleet(NamedTuple):
    """The servers to simulate, and how requests are spread over them."""

    servers: int
    engine: EngineModel
    reported_tokens: int  # The size that each gives for its cache, or 0.
    scheduler: str
    holds: bool
    max_in_flight: int | None


def simulate(requests: Sequence[Request], fleet: Fleet, on_progress: Callable[[float], None]) -> Figures:
    """`on_progress` is told the share of the work that is done."""
    config, tally = _config(requests, fleet), Tally()
    runs = min(math.ceil(_ENOUGH_REQUESTS / len(requests)), _MOST_RUNS)
    # A gateway may spend a tenth of its time on held requests, which would be minutes for each hour here. So
    # a long run gives the queue less, but still enough to look at every line about once a second.
    seconds = max(request.at for request in requests) + 1
    looks_per_second = max(_LOOKS / seconds, fleet.servers**2)

    async def run(number: int) -> None:
        dispatcher, gate = _dispatcher(config, fleet.servers, looks_per_second)
        servers = {name: Server(fleet.engine, fleet.reported_tokens) for name in gate.pool.by_name}
        relay = _Relay(requests, servers, config, tally, lambda share: on_progress((number + share) / runs))
        relay.start(Calls(dispatcher, relay))
        await _scrape(gate, servers, relay)

    for number in range(runs):
        if not tally.overloaded:
            run_in_virtual_time(run(number), seed=number)
    return tally.figures()


def _config(requests: Sequence[Request], fleet: Fleet) -> Config:
    """Each criticality is a model's name, and each key's number is both its name and its secret."""
    keys = sorted({str(request.line.key) for request in requests})
    pool = {
        "discovery": ["static"],
        "scheduler": fleet.scheduler,
        "hold": {"enabled": fleet.holds},
        "max_in_flight": fleet.max_in_flight,
    }
    document = {
        "pools": {_POOL: pool},
        "models": {
            name: {"criticality": name, "targets": [{"name": _MODEL}]}
            for name in sorted({request.line.criticality for request in requests})
        },
        # The recorded blocks show already which keys share a cache.
        "auth": {
            "keys": [{"name": key, "key": key} for key in keys if len(keys) > 1],
            "separate_caches": False,
        },
    }
    return Config.model_validate(document)


def _dispatcher(config: Config, servers: int, looks_per_second: float) -> tuple[Dispatcher, Gate]:
    clock, pool_config = asyncio.get_running_loop().time, config.pools[_POOL]
    pool = Pool(_POOL, pool_config, clock)
    builder = Builder(Path())
    specs = [EndpointSpec(_POOL, number, str(number)) for number in range(servers)]
    pool.set_members(specs, builder("extractor", "topology"))
    for endpoint in pool.endpoints:
        endpoint.models = {_MODEL: ListedModel(None, None, {"id": _MODEL})}
        endpoint.health.probe_passed(0.0)
        pool.refresh(endpoint)
    pool.models_changed()

    queue, sessions = WaitQueue(config.queue), Sessions(config.sessions, clock)
    queue.looks_per_second = min(queue.looks_per_second, looks_per_second)
    gate = Gate(pool, queue, sessions, _raise)
    gate.scheduler = Scheduler(*build_stages(builder, pool_config.scheduler), _raise)
    gate.set_holding(pool_config.holds)
    recorder = Recorder(Logs(io.StringIO()), clock)
    recorder.on_end.clear()  # Nobody would read the logs and metrics.
    storage = DatabaseRecords(Database(None))
    dispatcher = Dispatcher(Services(sessions, Accounts(queue.charge, clock), recorder, storage))
    settings = PoolSettings(None, "", config.timeouts, config.resume, None, False)
    dispatcher.route_by(Routing(config, {_POOL: Destination(gate, Connector(), RetryBudget(), settings)}))
    dispatcher.admit_by(config.auth, "")
    dispatcher.ready.set()
    return dispatcher, gate


def _raise(_: object, error: Exception) -> None:
    raise error


async def _scrape(gate: Gate, servers: dict[str, Server], relay: "_Relay") -> None:
    """Does the monitor's work until the last request has ended."""
    pool = gate.pool
    while not relay.is_done:
        for name, server in servers.items():
            pool.record_scrape(pool.by_name[name], server.metrics(), pool.clock())
            gate.scraped(pool.by_name[name])
        await asyncio.sleep(pool.config.monitor.metrics)
        if not relay.is_done and pool.clock() - relay.idle_since > _SETTLED_AFTER:
            relay.arrived.clear()
            await relay.arrived.wait()


class _Relay:
    """Plays the clients and the relay: it opens each request, and tells the dispatcher what comes of it."""

    _dispatcher: ToDispatcher

    def __init__(
        self,
        requests: Sequence[Request],
        servers: dict[str, Server],
        config: Config,
        tally: Tally,
        on_progress: Callable[[float], None],
    ) -> None:
        self.arrived = asyncio.Event()
        self._requests = requests
        self._servers = servers
        self._tally = tally
        self._session_header = config.sessions.header
        self._on_progress = on_progress
        self._loop = asyncio.get_running_loop()
        self.idle_since = self._began = self._loop.time()  # It is infinite while a request is open.
        self._open = 0
        self._unfinished = len(requests)
        self._tasks = Tasks()
        self._followers: defaultdict[int | None, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            self._followers[request.after].append(number)
        self._openers = sorted(self._followers.pop(None), key=lambda number: -requests[number].at)

    @property
    def is_done(self) -> bool:
        return not self._unfinished or self._tally.overloaded

    def start(self, dispatcher: ToDispatcher) -> None:
        self._dispatcher = dispatcher
        self._await_opener()

    # Nothing that the dispatcher tells a relay unasked matters here.

    def configure(self, settings: Settings) -> None: ...

    def held(self, number: int, pool: str, reply_headers: str) -> None: ...

    def abort(self, number: int, abort: Abort) -> None: ...

    def _await_opener(self) -> None:
        """One timer serves all requests that wait for no other, which keeps the loop's heap small."""
        if self._openers:
            self._loop.call_at(self._began + self._requests[self._openers[-1]].at, self._send_opener)

    def _send_opener(self) -> None:
        self._send(self._openers.pop())
        self._await_opener()

    def _send(self, number: int) -> None:
        self._open += 1
        self.idle_since = math.inf
        self.arrived.set()
        self._tasks.start(self._serve(number, self._loop.time()))

    async def _serve(self, number: int, started: float) -> None:
        request = self._requests[number]
        order = await self._dispatcher.open(self._arrival(number, started))
        if isinstance(order, Refuse):
            self._tally.refused += 1
            self._close(number, None, Result(order.status, order.code))
            return
        assert isinstance(order, Send)
        on_first_token = partial(self._first_token, number, started)
        on_end = partial(self._end, number)
        job = Job(
            request.blocks, request.output, on_first_token, on_end, request.line.sequences, request.warm
        )
        self._servers[order.target.spec.name].send(job)

    def _arrival(self, number: int, started: float) -> Arrival:
        request = self._requests[number]
        line = request.line
        size = line.input_length * TOKEN_BYTES
        facts = BodyFacts(Prompt(request.blocks, size))
        facts.model, facts.stream = line.criticality, line.stream
        facts.max_tokens, facts.sequences = line.max_tokens, line.sequences
        headers = {"x-api-key": str(line.key)}
        if line.has_session and line.conversation is not None:
            headers[self._session_header] = f"{request.copy}-{line.conversation}"[-64:]
        return Arrival(number, RequestLine("", "POST", _PATH, "", started, None), _PATH, headers, facts, size)

    def _first_token(self, number: int, started: float, job: Job) -> None:
        now, request = self._loop.time(), self._requests[number]
        self._tally.add(now - started if request.is_timed else None, job.prompt, job.cached)
        self._tally.overloaded |= request.is_timed and now - started > _LONGEST_WAIT
        if request.line.stream:
            self._dispatcher.first_token(number, now)

    def _end(self, number: int, job: Job) -> None:
        usage = Usage(job.prompt, job.output * job.sequences, job.cached)
        outcome = Outcome(None, "", 200, True, True, self._loop.time(), usage, None)
        self._close(number, Report(outcome, _READING, False), Result(200))

    def _close(self, number: int, report: Report | None, result: Result) -> None:
        self._dispatcher.close(number, report, result)
        for follower in self._followers.pop(number, ()):
            request = self._requests[follower]
            due = max(self._began + request.at, self._loop.time() + request.pause)
            self._loop.call_at(due, self._send, follower)
        self._open -= 1
        self._unfinished -= 1
        if not self._open:
            self.idle_since = self._loop.time()
        if not self._unfinished % _PROGRESS_EVERY:
            self._on_progress(1 - self._unfinished / len(self._requests))
