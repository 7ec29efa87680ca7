"""Keeps the usage of all of a machine's workers in their supervisor, where it outlives each of them."""

import time
from collections.abc import Mapping, Sequence

import orjson

from llmproxy.state.bus import Message, Topic
from llmproxy.state.machine import Machine
from llmproxy.state.usage import UsageArchive
from llmproxy.tenants.ledger import Ledger, Pair, Period, Resolution, Rows, add_row

_USAGE = Topic("usage", is_batched=True)


class WorkerUsage:
    """A worker's side."""

    def __init__(self, machine: Machine, ledger: Ledger, archive: UsageArchive | None) -> None:
        self._machine = machine
        self._ledger = ledger
        self._archive = archive
        ledger.on_post = lambda rows: machine.bus.send(_USAGE, _pack(rows))
        machine.group.answer("usage.post", self._post_and_save)

    def post(self) -> None:
        self._ledger.post(time.time())

    async def post_all(self) -> None:
        self.post()
        await self._machine.group.ask("usage.post")

    async def totals(self, periods: Sequence[Period]) -> Rows | None:
        question = orjson.dumps([(*period.resolution, period.start) for period in periods])
        if (answer := await self._machine.ask_supervisor("usage.totals", question)) is None:
            return None
        rows: Rows = {}
        for key, model, counts in orjson.loads(answer):
            add_row(rows, (key, model), counts)
        return rows

    async def _post_and_save(self, _: bytes) -> bytes:
        self.post()
        if self._archive:
            await self._archive.save()
        return b""


class UsageKeeper:
    """The supervisor's side."""

    def __init__(self, machine: Machine) -> None:
        self._bus = machine.bus
        self._ledger = Ledger()
        machine.bus.follow([_USAGE], self._receive)
        machine.group.answer("usage.totals", self._totals)

    def _receive(self, message: Message) -> None:
        rows = {(key, model): counts for key, model, counts in orjson.loads(message.data)}
        self._ledger.enter(rows, time.time())

    async def _totals(self, question: bytes) -> bytes:
        self._bus.catch_up()
        periods = [Period(Resolution(length, kept), start) for length, kept, start in orjson.loads(question)]
        rows: Rows = {}
        await self._ledger.add_up(periods, rows)
        return _pack(rows)


def _pack(rows: Mapping[Pair, Sequence[int]]) -> bytes:
    return orjson.dumps([(*pair, list(counts)) for pair, counts in rows.items()])
