"""Notes and questions between replicas, and the messages by which each announces itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Literal, NamedTuple

import orjson
from pydantic import BaseModel

from llmproxy.cluster.members import Members, is_recent
from llmproxy.cluster.store import FORMAT, Store, StoreDown
from llmproxy.cluster.streams import Message, Reader, Stream
from llmproxy.cluster.wire import StoreTime
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_GROUP = Stream("group")
_MAX_ANSWER = 4 * 2**20
_HEARTBEAT = 1.0
_MAX_OPEN_QUESTIONS = 256

Answerer = Callable[[bytes], Awaitable[bytes]]
_Kind = Literal["alive", "left", "note", "question", "answer", "failure"]


class Answers(NamedTuple):
    by_member: dict[str, bytes]
    silent: list[str]  # These were asked and are still members, but failed or did not answer in time.


class _Head(BaseModel):
    """A message is this as a line of JSON, and then its data."""

    v: Literal[1]
    kind: _Kind
    at: StoreTime
    subject: str = ""  # For `left` it is the member.
    number: int = 0  # It pairs an answer with its question.
    to: list[str] | None = None


class _Inquiry:
    """A question of ours that is waiting for its answers."""

    def __init__(self, members: Collection[str]) -> None:
        self.awaited = set(members)
        self.answers: dict[str, bytes] = {}
        self.done = asyncio.Event()

    def settle(self, member: str, answer: bytes | None) -> None:
        if member in self.awaited:
            self.awaited.remove(member)
            if answer is not None:
                self.answers[member] = answer
            if not self.awaited:
                self.done.set()


class Group:
    """Tells and asks the other members. While the store is down, nobody hears us and nobody is asked."""

    def __init__(self, store: Store, members: Members, tasks: Tasks) -> None:
        # Each is called when notes may have been missed.
        self.on_gap: list[Callable[[], None]] = []
        self._store = store
        self._members = members
        self._tasks = tasks
        self._reader = Reader(store, (_GROUP, _inbox(store.replica_id)), self._receive, self._report_gap)
        self._listeners: dict[str, Callable[[bytes], None]] = {}
        self._answerers: dict[str, Answerer] = {}
        self._inquiries: dict[int, _Inquiry] = {}
        self._numbers = count(1)
        self._open_questions = 0
        members.on_leave.append(self._stop_waiting_for)

    def start(self) -> None:
        self._tasks.keep_running(self._reader.read_forever)
        self._tasks.keep_running(self._announce_forever)

    async def until_caught_up(self) -> None:
        await self._reader.caught_up.wait()

    async def leave(self) -> None:
        await self._send(_GROUP, "left", subject=self._store.replica_id)

    def listen(self, subject: str, receive: Callable[[bytes], None]) -> None:
        """`receive` is given the data of each note. It raises ValueError for a bad one."""
        self._listeners[subject] = receive

    def answer(self, subject: str, answerer: Answerer) -> None:
        """`answerer` is given the data of each question. It raises ValueError for a bad one."""
        self._answerers[subject] = answerer

    async def tell(self, subject: str, data: bytes) -> None:
        """Sends a note to the others. One who cannot be reached now never gets it."""
        await self._send(_GROUP, "note", data, subject=subject)

    async def ask(
        self, subject: str, data: bytes = b"", *, timeout: float = 1.0, members: Collection[str] | None = None
    ) -> Answers:
        """Asks all others, or those named, and returns as soon as each has answered or left."""
        asked = list(self._members if members is None else members)
        if not (asked and self._store.up):
            return Answers({}, [])
        number = next(self._numbers)
        inquiry = self._inquiries[number] = _Inquiry(asked)
        to = None if members is None else asked
        # Sending is a task of its own, so that the store's time-out runs on after ours and finds it frozen.
        self._tasks.start(self._send(_GROUP, "question", data, subject=subject, number=number, to=to))
        try:
            async with move_on_after(timeout):
                await inquiry.done.wait()
        finally:
            del self._inquiries[number]
        silent = [name for name in asked if name not in inquiry.answers and name in self._members]
        return Answers(inquiry.answers, silent)

    async def _send(self, stream: Stream, kind: _Kind, data: bytes = b"", **fields: object) -> None:
        store = self._store
        if store.up:
            head = orjson.dumps(
                {"v": FORMAT, "kind": kind, "at": store.to_shared_time(monotonic()), **fields}
            )
            with suppress(StoreDown):
                await store.run(*stream.append_commands(store, b"%b\n%b" % (head, data)))

    async def _announce_forever(self) -> None:
        while True:
            await self._store.until_up()
            await self._send(_GROUP, "alive")
            await asyncio.sleep(_HEARTBEAT)

    def _report_gap(self) -> None:
        for callback in self.on_gap:
            callback()

    def _stop_waiting_for(self, member: str) -> None:
        for inquiry in self._inquiries.values():
            inquiry.settle(member, None)

    def _receive(self, message: Message) -> None:
        sender = message.sender
        if sender == self._store.replica_id:
            return
        line, _, data = message.data.partition(b"\n")
        head = _Head.model_validate_json(line)
        sent_at = self._store.to_local_time(head.at)
        if head.kind == "left":
            self._members.said_goodbye(head.subject)
        elif head.kind == "alive":
            self._members.heard_from(sender, sent_at)
        elif head.kind in ("answer", "failure"):
            if inquiry := self._inquiries.get(head.number):
                inquiry.settle(sender, data if head.kind == "answer" else None)
        elif message.is_history:
            pass  # It was meant for those who were members then.
        elif head.kind == "note":
            if receive := self._listeners.get(head.subject):
                receive(data)
        elif is_recent(sent_at) and (not head.to or self._store.replica_id in head.to):
            self._tasks.start(self._reply(sender, head, data))

    async def _reply(self, asker: str, question: _Head, data: bytes) -> None:
        """An answerer's bug is logged as a failed task, and the asker finds us silent."""
        answer = None
        if question.subject in self._answerers and self._open_questions < _MAX_OPEN_QUESTIONS:
            self._open_questions += 1
            try:
                with self._store.ignoring_unreadable():
                    answer = await self._answerers[question.subject](data)
            finally:
                self._open_questions -= 1
        if answer and len(answer) > _MAX_ANSWER:
            log.warning("The answer about %s is too large to send: %d bytes", question.subject, len(answer))
            answer = None
        kind: _Kind = "failure" if answer is None else "answer"
        await self._send(_inbox(asker), kind, answer or b"", number=question.number)


def _inbox(member: str) -> Stream:
    """Answers can be large, so each goes to a stream that only the asker reads."""
    return Stream(f"{_GROUP.name}:to:{member}", kept_bytes=_MAX_ANSWER)
