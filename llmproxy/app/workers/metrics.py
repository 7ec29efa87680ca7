"""The supervisor gathers the workers' `/metrics` pages, since it can keep a dead one's counts."""

import zlib
from collections.abc import Iterator

from prometheus_client import Metric

from llmproxy.app.workers.crew import Crew
from llmproxy.state.machine import Machine
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.metrics import process_metrics, scalar
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.totals import Totals

_PAGE_TIMEOUT = 2.0
# These are of the supervisor's own page. The rest of it describes a proxy, which the supervisor is not.
_OWN = ("llmproxy_config_", "llmproxy_process_", "llmproxy_dropped_log_lines")


class MetricsKeeper:
    def __init__(self, machine: Machine, crew: Crew, recorder: Recorder, logs: Logs) -> None:
        self._machine = machine
        self._crew = crew
        self._recorder = recorder
        self._logs = logs
        self._totals = Totals()
        recorder.page.sources.append(self._own_metrics)
        recorder.render = self._gather
        machine.group.answer("metrics.totals", self._give_totals)
        machine.group.answer("metrics.save", self._save)

    async def _give_totals(self, _: bytes) -> bytes:
        return zlib.compress(await self._recorder.render_metrics(), 1)

    async def _save(self, _: bytes) -> bytes:
        """A worker asks for this before it stops, so that its last requests are counted."""
        await self._recorder.render_metrics()
        return b""

    async def _gather(self) -> bytes:
        crew = self._crew
        workers = [child for child in crew.children if child.has_started]
        asked = [child.member for child in workers if child not in crew.unresponsive()]
        answers = await self._machine.group.ask("metrics.page", members=asked, timeout=_PAGE_TIMEOUT)
        pages: dict[str, bytes | None] = {self._machine.supervisor: await self._recorder.page.render()}
        for child in workers:
            answer = answers.by_member.get(child.member)
            if answer or child in crew.children:
                pages[child.member] = zlib.decompress(answer) if answer else None
        return await self._totals.add_up(pages)

    def _own_metrics(self) -> Iterator[Metric]:
        ready = sum(child.is_serving for child in self._crew.children)
        yield scalar("gauge", "workers", "Worker processes that serve.", ready)
        yield scalar(
            "counter", "worker_restarts", "Workers that ended and were replaced.", self._crew.replaced
        )
        for metric in process_metrics(self._recorder.counts, 0, self._logs.dropped):
            if metric.name.startswith(_OWN):
                yield metric
