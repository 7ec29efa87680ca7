import asyncio

import pytest

from llmproxy.discovery.contract import DiscoveryFailure
from tests.support.kubernetes import cluster  # noqa: F401
from tests.support.waiting import eventually


class Follower:
    """Runs a source and keeps all that it yields."""

    def __init__(self, source):
        self.sets = []
        self.failures = []
        self.failing = False
        self.task = asyncio.create_task(self._run(source))

    async def _run(self, source):
        async for update in source.watch():
            self.failing = isinstance(update, DiscoveryFailure)
            self.failures.append(update.reason) if self.failing else self.sets.append(update)

    @property
    def names(self):
        if self.task.done():
            self.task.result()
        return sorted(spec.name for spec in self.sets[-1]) if self.sets else None

    async def sees(self, *names):
        try:
            await eventually(lambda: self.names == sorted(names))
        except AssertionError:
            pytest.fail(f"wanted {names}, have {self.names} after the failures {self.failures[-3:]}")
        return {spec.name: spec for spec in self.sets[-1]}

    async def fails(self, text):
        await eventually(lambda: self.failing and text in self.failures[-1], what=f"a failure with {text!r}")

    async def recovers(self):
        await eventually(lambda: not self.failing)


@pytest.fixture
async def follow():
    followers = []

    def start(source):
        followers.append(Follower(source))
        return followers[-1]

    yield start
    for follower in followers:
        follower.task.cancel()
    for result in await asyncio.gather(*(each.task for each in followers), return_exceptions=True):
        assert isinstance(result, asyncio.CancelledError), result
