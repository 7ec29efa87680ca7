"""Keeps a worker running in each slot, and gives the workers the gateway's connections."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric

from llmproxy.app.plan import Plan
from llmproxy.app.port import bind
from llmproxy.app.workers.acceptor import Acceptor
from llmproxy.app.workers.process import WorkerProcess, start_worker, worker_command
from llmproxy.clock import RunningClock
from llmproxy.config.values import Address
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.errors import CommandError
from llmproxy.tasks import Tasks
from llmproxy.telemetry.counts import Histogram
from llmproxy.telemetry.metrics import scalar
from llmproxy.waiting import Backoff, first_of

log = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.25
# A worker that is silent for this long is killed, since a liveness probe would be answered by the others.
_HUNG = 30.0
_START_TIMEOUT = 120.0
_CLOSE_TIMEOUT = 10.0
# The delay before a replacement doubles each time, until a worker has run for this long.
_SETTLED = 10.0
_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0


class WorkerPool:
    def __init__(self, size: int, dispatcher: Dispatcher, clock: RunningClock, loop_lag: Histogram) -> None:
        self._size = size
        self._clock = clock
        self._start_worker = partial(
            start_worker, worker_command(), dispatcher=dispatcher, clock=clock, loop_lag=loop_lag
        )
        self._workers: dict[WorkerProcess, asyncio.Task[int]] = {}  # Each task gives its worker's exit code.
        self._restarts = 0
        self._acceptor = Acceptor(self._takers)
        self._replacing = Tasks()
        self._tasks = Tasks()
        dispatcher.services.catch_up = self._catch_up

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    async def listen(self, plan: Plan) -> Address:
        address = plan.config.listen
        self._acceptor.listeners = listeners = bind(address, plan.config.reuse_port)
        return Address(address.host, listeners[0].getsockname()[1])

    async def start(self) -> None:
        """Raises CommandError if a worker cannot start, as one process would."""
        self._tasks.keep_running(self._watch_forever)
        try:
            workers = [await self._add(slot) for slot in range(1, self._size + 1)]
        except OSError as error:
            raise CommandError(f"cannot start a worker: {error}") from None
        for worker, exit_code in workers:
            if not await _has_started(worker, exit_code):
                raise CommandError("a worker could not start")
        for worker, exit_code in workers:
            self._replacing.start(self._keep_slot_filled(worker, exit_code))
        self._acceptor.start()
        log.info("Started %d workers", self._size)

    def switch(self, plan: Plan) -> None:
        """The workers load the certificate themselves, when they get their settings."""

    def stop_listening(self) -> None:
        self._acceptor.stop_listening()

    async def drain(self, grace: bool) -> None:
        await self._tell_all_to_end("drain", grace, timeout=None)

    async def close(self) -> None:
        self.stop_listening()
        for worker in self._workers:
            if not worker.is_responsive:
                worker.kill()
        await self._tell_all_to_end("stop", timeout=_CLOSE_TIMEOUT)
        for worker in self._workers:
            worker.kill()
        await asyncio.gather(*self._workers.values())
        await self._tasks.close()

    def metrics(self) -> Iterator[Metric]:
        serving = sum(worker.started.is_set() and not worker.draining.is_set() for worker in self._workers)
        yield scalar("gauge", "workers", "Worker processes that serve.", serving)
        yield scalar("counter", "worker_restarts", "Workers that ended and were replaced.", self._restarts)

    async def _catch_up(self) -> None:
        await asyncio.gather(*(worker.catch_up() for worker in self._workers))

    async def _add(self, slot: int) -> tuple[WorkerProcess, "asyncio.Task[int]"]:
        worker = await self._start_worker(slot)
        exit_code = self._workers[worker] = asyncio.create_task(self._remove_when_ended(worker))
        return worker, exit_code

    async def _remove_when_ended(self, worker: WorkerProcess) -> int:
        code = await worker.wait()
        del self._workers[worker]
        self._acceptor.place(worker.take_back_connections())
        worker.close()
        return code

    async def _keep_slot_filled(self, worker: WorkerProcess, exit_code: "asyncio.Task[int]") -> None:
        backoff = Backoff(_FIRST_DELAY, _MAX_DELAY)
        while True:
            since = self._clock.now()
            await first_of(worker.draining.wait(), asyncio.wait([exit_code]))
            news = f"has ended {_in_words(exit_code.result())}" if exit_code.done() else "is draining"
            log.warning("%s %s; starting another", worker, news)
            if self._clock.now() - since > _SETTLED:
                backoff.reset()
            while True:
                await backoff.sleep()
                try:
                    worker, exit_code = await self._add(worker.slot)
                    break
                except OSError as error:
                    log.warning("Worker %d could not be started: %s", worker.slot, error)
            self._restarts += 1
            if await _has_started(worker, exit_code):
                log.info("%s is serving", worker)

    async def _tell_all_to_end(self, order: str, *arguments: object, timeout: float | None) -> None:
        await self._replacing.close()
        for worker in self._workers:
            if worker.started.is_set():
                worker.send(order, *arguments)
            else:
                worker.kill()  # It has nothing to finish.
        if self._workers:
            await asyncio.wait(self._workers.values(), timeout=timeout)

    def _takers(self) -> list[WorkerProcess]:
        """Gives those that are best placed for a new connection. Draining ones still answer probes."""
        started = [worker for worker in self._workers if worker.started.is_set()]
        responsive = [worker for worker in started if worker.is_responsive] or started
        return [worker for worker in responsive if not worker.draining.is_set()] or responsive

    async def _watch_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            for worker in self._workers:
                if worker.silent_for > (_HUNG if worker.started.is_set() else _START_TIMEOUT):
                    log.error("%s has hung for %.0f s", worker, worker.silent_for)
                    worker.kill()
                elif not worker.is_responsive and worker not in self._takers():
                    self._acceptor.place(worker.take_back_connections())
                    worker.turn_away_waiters()


async def _has_started(worker: WorkerProcess, exit_code: "asyncio.Task[int]") -> bool:
    """Waits until the worker has either started or ended."""
    await first_of(worker.started.wait(), asyncio.wait([exit_code]))
    return worker.started.is_set()


def _in_words(exit_code: int) -> str:
    if exit_code >= 0:
        return f"with status {exit_code}"
    return f"by signal {-exit_code} ({signal.strsignal(-exit_code)})"
