"""An engine that runs on the event loop's time, and shows the metrics that a gateway would scrape."""

import asyncio
import math

from llmproxy.planning.plan.engine import Engine, EngineModel, Job
from llmproxy.protocol.engine_metrics import EngineMetrics


class Server:
    def __init__(self, model: EngineModel, reported_tokens: int) -> None:
        """`reported_tokens` is the size that it gives for its cache. With 0 it shows nothing of it."""
        self._timing = model.timing
        self._reported_tokens = reported_tokens
        self._engine = Engine(model)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def send(self, job: Job) -> None:
        self._loop.call_later(self._timing.delay(job.prompt), self._receive, job)

    def metrics(self) -> EngineMetrics:
        engine, size = self._engine, self._reported_tokens
        if not size:
            return EngineMetrics(waiting=len(engine.waiting), running=engine.running)
        return EngineMetrics(
            waiting=len(engine.waiting),
            running=engine.running,
            kv_use=min(engine.cache.used / size, 1.0),
            kv_tokens=size,
            cache_hits=engine.hits,
            cache_queries=engine.queries,
        )

    def _receive(self, job: Job) -> None:
        due = self._engine.due
        self._engine.add(job, self._loop.time())
        if self._engine.due != due:
            if self._timer:
                self._timer.cancel()
            self._set_timer()

    def _advance(self) -> None:
        self._engine.advance()
        self._set_timer()

    def _set_timer(self) -> None:
        due = self._engine.due
        self._timer = self._loop.call_at(due, self._advance) if due < math.inf else None
