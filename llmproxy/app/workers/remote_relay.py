"""A worker's relay as the dispatcher sees it: this makes and answers the calls that come over the link."""

import asyncio
import pickle
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from llmproxy.app.workers.link import Handlers, Link
from llmproxy.contract import Refuse, Report, Result
from llmproxy.dispatch.calls import Calls
from llmproxy.dispatch.dispatcher import Dispatcher

_SILENT = Refuse(
    503, "worker_stalled", "The worker with this request stalled while it waited.", retry_after=1
)


class RemoteRelay:
    def __init__(self, link: Link, dispatcher: Dispatcher) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._deciding: dict[int, asyncio.Task[None]] = {}  # By the request's number.
        self._uploads: dict[int, bytearray] = {}  # These are the turns that are arriving in pieces.
        self.configure = partial(link.send, "configure")
        self.held = partial(link.send, "held")
        self.abort = partial(link.send, "abort")
        calls = self._calls = Calls(dispatcher, self)
        self.handlers: Handlers = {
            "open": partial(self._decide, calls.open),
            "next": lambda number, report: self._decide(calls.next, number, number, report),
            "page": partial(self._decide, calls.page),
            "look_up": partial(self._decide, calls.look_up),
            "batches": partial(self._decide, calls.batches),
            "piece": self._take_piece,
            "keep": self._keep,
            "drop_upload": lambda upload: self._uploads.pop(upload, None),
            "close": self._close,
            "first_token": calls.first_token,
            "stored": calls.stored,
            "resumed": calls.resumed,
            "prefilled": calls.prefilled,
            "prompt_counted": calls.prompt_counted,
            "progress": calls.progress,
            "log": calls.log,
        }

    async def disconnect(self) -> None:
        """Releases all that the relay's requests held."""
        for task in self._deciding.values():
            task.cancel()
        await asyncio.gather(*self._deciding.values(), return_exceptions=True)
        self._calls.disconnect()

    def turn_away_waiters(self) -> None:
        """A relay that does not run must not be given places that others could use."""
        for number, task in list(self._deciding.items()):
            if number > 0 and not task.cancelling():  # The other numbers are those of questions.
                self._link.send("answer", number, _SILENT)
                self._close(number, None, Result(_SILENT.status, _SILENT.code, _SILENT.message))

    def _decide(
        self, decide: Callable[..., Coroutine[Any, Any, object]], number: int, *arguments: object
    ) -> None:
        self._deciding[number] = self._loop.create_task(self._answer(decide, number, arguments))

    async def _answer(
        self, decide: Callable[..., Coroutine[Any, Any, object]], number: int, arguments: tuple[object, ...]
    ) -> None:
        try:
            self._link.send("answer", number, await decide(*arguments))
        finally:
            del self._deciding[number]

    def _take_piece(self, number: int, upload: int, piece: bytes) -> None:
        self._uploads.setdefault(upload, bytearray()).extend(piece)
        self._link.send("answer", number, True)

    def _keep(self, number: int, key_name: str, upload: int) -> None:
        self._decide(self._calls.keep, number, key_name, pickle.loads(self._uploads.pop(upload)))

    def _close(self, number: int, report: Report | None, result: Result) -> None:
        """As in one process, a request that leaves while it waits is first taken out of the queue."""
        if task := self._deciding.get(number):
            task.add_done_callback(lambda _: self._calls.close(number, report, result))
            self._loop.call_soon(task.cancel)  # By then the task has begun, so the request is recorded.
        else:
            self._calls.close(number, report, result)
