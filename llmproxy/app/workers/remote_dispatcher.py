"""The dispatcher as a worker's relay sees it: the contract's calls, made over the link."""

import asyncio
import pickle
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any, TypeVar

from llmproxy.app.workers.link import Link
from llmproxy.contract import (
    Arrival,
    Finish,
    Lookup,
    Order,
    Page,
    Progress,
    Refuse,
    Report,
    RequestLine,
    Result,
)
from llmproxy.protocol.batch_calls import BatchAnswer, BatchQuestion
from llmproxy.protocol.turns import History, Turn

T = TypeVar("T")

_UNAVAILABLE = Refuse(503, "dispatcher_unavailable", "The gateway cannot take requests now.", retry_after=1)
_PIECE = 2**20
_PIECES_UNDER_WAY = 4


class RemoteDispatcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        # By the request's number: where the answer goes, and the answer to give if the dispatcher dies.
        self._questions: dict[int, tuple[asyncio.Future[Any], object]] = {}
        self._page_numbers = count(-1, -1)
        self._uploads = asyncio.Semaphore(_PIECES_UNDER_WAY)
        self.close = partial(link.send, "close")
        self.first_token = partial(link.send, "first_token")
        self.stored = partial(link.send, "stored")
        self.resumed = partial(link.send, "resumed")
        self.prefilled = partial(link.send, "prefilled")
        self.prompt_counted = partial(link.send, "prompt_counted")

    async def open(self, arrival: Arrival) -> Order:
        return await self._ask("open", arrival.number, (arrival,), _UNAVAILABLE)

    async def next(self, number: int, report: Report) -> Order:
        return await self._ask("next", number, (report,), Finish())

    async def page(self, path: str, headers: Mapping[str, str]) -> Page | Refuse:
        return await self._ask("page", next(self._page_numbers), (path, headers), _UNAVAILABLE)

    async def look_up(self, headers: Mapping[str, str], lookup: Lookup) -> History | bytes | Refuse | None:
        return await self._ask("look_up", next(self._page_numbers), (headers, lookup), _UNAVAILABLE)

    async def keep(self, key_name: str, turn: Turn) -> bool:
        """A turn goes in pieces, since a large one would hold up the other requests on the link."""
        upload, data = next(self._page_numbers), pickle.dumps(turn, pickle.HIGHEST_PROTOCOL)
        try:
            for start in range(0, len(data), _PIECE):
                piece = data[start : start + _PIECE]
                async with self._uploads:
                    if not await self._ask("piece", next(self._page_numbers), (upload, piece), False):
                        return False
            return await self._ask("keep", next(self._page_numbers), (key_name, upload), False)
        finally:
            self._link.send("drop_upload", upload)

    async def batches(self, headers: Mapping[str, str], question: BatchQuestion) -> BatchAnswer | Refuse:
        return await self._ask("batches", next(self._page_numbers), (headers, question), _UNAVAILABLE)

    def progress(self, attempts: list[Progress]) -> None:
        if not self._link.is_backed_up:
            self._link.send("progress", attempts)

    def log(self, line: RequestLine, key_name: str, result: Result) -> None:
        if not self._link.is_backed_up:
            self._link.send("log", line, key_name, result)

    def answer(self, number: int, answer: object) -> None:
        """If the request was cancelled meanwhile, its `close` releases what the answer gave it."""
        if (question := self._questions.get(number)) and not question[0].done():
            question[0].set_result(answer)

    def give_up(self) -> None:
        """Answers all that wait, since the dispatcher has gone."""
        for number, (_, default) in self._questions.items():
            self.answer(number, default)

    async def _ask(self, name: str, number: int, arguments: tuple[object, ...], default: T) -> T:
        while self._link.is_backed_up:
            await self._link.writable.wait()
        if self._link.lost.is_set():
            return default
        answer: asyncio.Future[T] = self._loop.create_future()
        self._questions[number] = answer, default
        self._link.send(name, number, *arguments)
        try:
            return await answer
        finally:
            del self._questions[number]
