"""A back end with a standing queue, in front of which the proxy holds requests."""

import asyncio

import pytest

from llmproxy.admission.hold import level
from tests.support.backend import answer, vllm_metrics
from tests.support.waiting import eventually

FILLERS = 6


class Overload:
    """Its engine runs one request at a time, and ends none before `relieve` is called."""

    def __init__(self):
        self._open = 0
        self._relieved = asyncio.Event()
        self.tasks = []

    async def script(self, received):
        if "service_tier" not in received.json:
            self._open += 1
            await self._relieved.wait()
            self._open -= 1
        await answer(received)

    async def metrics(self, received):
        page = vllm_metrics(waiting=max(self._open - 1, 0), running=min(self._open, 1))
        await received.reply(page, headers={"content-type": "text/plain"})

    def send(self, running, **options):
        self.tasks.append(asyncio.create_task(running.chat(**options)))
        return self.tasks[-1]

    async def fill(self, running):
        """Returns when the proxy has seen the queue stand, and a second user to be fair to."""
        await running.chat(service_tier="flex")
        self.backend.requests.clear()
        for _ in range(FILLERS):
            self.send(running)
        await eventually(lambda: len(self.backend.requests) == FILLERS)
        scrapes = self._scrapes()
        await eventually(lambda: self._scrapes() > scrapes + 15)

    def relieve(self):
        self._relieved.set()

    def _scrapes(self):
        return sum(poll.target == "/metrics" for poll in self.backend.polls)


@pytest.fixture
async def overload(backend, monkeypatch):
    # At the tests' pace of scraping, this is ten scrapes.
    monkeypatch.setattr(level, "_STANDING", 0.3)
    made = Overload()
    made.backend = await backend(script=made.script, metrics=made.metrics)
    yield made
    for task in made.tasks:
        task.cancel()
    await asyncio.gather(*made.tasks, return_exceptions=True)
