"""The processes that act as one gateway: who they are, and how to tell them or ask them something.

A group works over any number of buses. With none, this process is alone: nobody hears it and nobody answers.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic
from typing import Annotated, Literal, NamedTuple

import orjson
from pydantic import BaseModel, Field

from llmproxy.state.bus import Bus, BusDown, Message, Subscription, Topic, is_echo
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

MAX_DATA = 4 * 2**20
_HEARTBEAT = 1.0
_MEMBER_LIFETIME = 3.0
_MAX_MEMBERS = 1024
_MAX_OPEN_QUESTIONS = 256
_STORE_TIMEOUT = 1.0

Answerer = Callable[[bytes], Awaitable[bytes]]
_Kind = Literal["alive", "left", "note", "question", "answer", "failure"]


class Answers(NamedTuple):
    by_member: dict[str, bytes]
    silent: list[str]  # These were asked and are still members, but failed or did not answer in time.


class _Head(BaseModel):
    """A message is this as a line of JSON, and then its data."""

    v: Literal[1]
    kind: _Kind
    at: Annotated[int, Field(ge=0, lt=2**62)]
    subject: str = ""  # For `left` it is the member.
    number: int = 0  # It pairs an answer with its question.
    to: list[str] | None = None


class _Member(NamedTuple):
    bus: Bus
    heard_at: float


class _Inquiry:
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
    def __init__(self, name: str, member: str, buses: Sequence[Bus], is_listed: bool = True) -> None:
        """A member that is not listed is among nobody's `others`, and is asked only by name."""
        self.member = member
        self.buses = buses
        self.unreadable = 0  # messages that were ignored
        # Each is called with a member that has said goodbye, was reported dead or has fallen silent.
        self.on_leave: list[Callable[[str], None]] = []
        # Each is called when notes may have been missed.
        self.on_gap: list[Callable[[], None]] = []
        self._is_listed = is_listed
        self._name = name
        self._topic = Topic(name)
        self._members: dict[str, _Member] = {}
        self._listeners: dict[str, Callable[[str, bytes], None]] = {}
        self._answerers: dict[str, Answerer] = {}
        self._inquiries: dict[int, _Inquiry] = {}
        self._numbers = count(1)
        self._open_questions = 0
        self._subscriptions: list[Subscription] = []
        self._tasks = Tasks()

    @property
    def others(self) -> list[str]:
        """The other members that can be reached now."""
        return [name for name, member in self._members.items() if member.bus.up]

    @property
    def is_whole(self) -> bool:
        """False while the store is down, when there may be members that `others` lacks."""
        return all(bus.up for bus in self.buses)

    def listen(self, subject: str, receive: Callable[[str, bytes], None]) -> None:
        """`receive` is given the sender and the data of each note. It raises ValueError for a bad one."""
        self._listeners[subject] = receive

    def answer(self, subject: str, answerer: Answerer) -> None:
        """`answerer` is given the data of each question. It raises ValueError for a bad one."""
        self._answerers[subject] = answerer

    async def tell(self, subject: str, data: bytes) -> None:
        """Sends a note to the others. One who cannot be reached now never gets it."""
        await self._broadcast("note", data, subject=subject)

    async def tell_own_machine(self, subject: str, data: bytes) -> None:
        for bus in self.buses:
            if bus.is_local:
                await self._send(bus, self._topic, "note", data, subject=subject)

    async def ask(
        self, subject: str, data: bytes = b"", *, timeout: float = 1.0, members: Collection[str] | None = None
    ) -> Answers:
        """Asks all others, or those named, and returns as soon as each has answered or left."""
        asked = self.others if members is None else list(members)
        if not asked:
            return Answers({}, [])
        number = next(self._numbers)
        inquiry = self._inquiries[number] = _Inquiry(asked)
        to = None if members is None else asked
        # Sending is a task of its own, so that a frozen store does not keep us from our workers' answers.
        self._tasks.start(self._broadcast("question", data, subject=subject, number=number, to=to))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await inquiry.done.wait()
        finally:
            del self._inquiries[number]
        silent = [name for name in asked if name not in inquiry.answers and name in self._members]
        return Answers(inquiry.answers, silent)

    async def report_dead(self, member: str) -> None:
        """Says goodbye for a member that could not."""
        self._forget(member)
        await self._broadcast("left", subject=member)

    async def start(self) -> None:
        """Returns once it knows the members on each bus that is up."""
        for bus in self.buses:
            topics = [self._topic, self._inbox(self.member)]
            self._subscriptions.append(
                bus.follow(topics, partial(self._receive, bus), partial(self._report_gap, bus))
            )
            if self._is_listed:
                self._tasks.keep_running(partial(self._beat_forever, bus))
        if not all(bus.is_local for bus in self.buses):
            self._tasks.keep_running(self._expire_forever)
        for bus, subscription in zip(self.buses, self._subscriptions, strict=True):
            if bus.up:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if bus.is_local else _STORE_TIMEOUT):
                        await subscription.caught_up.wait()

    async def close(self) -> None:
        await self._tasks.close()
        while self._subscriptions:
            self._subscriptions.pop().cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STORE_TIMEOUT):
                await self._broadcast("left", subject=self.member)

    def _inbox(self, member: str) -> Topic:
        """Answers can be large, so each goes to a topic that only the asker follows."""
        return Topic(f"{self._name}:to:{member}", kept_bytes=MAX_DATA)

    async def _broadcast(self, kind: _Kind, data: bytes = b"", **fields: object) -> None:
        for bus in self.buses:
            await self._send(bus, self._topic, kind, data, **fields)

    async def _send(self, bus: Bus, topic: Topic, kind: _Kind, data: bytes = b"", **fields: object) -> None:
        if bus.up:
            head = orjson.dumps({"v": 1, "kind": kind, "at": bus.to_shared_time(monotonic()), **fields})
            with suppress(BusDown):
                await bus.publish((topic, b"%b\n%b" % (head, data)))

    async def _beat_forever(self, bus: Bus) -> None:
        while True:
            await bus.until_up()
            await self._send(bus, self._topic, "alive")
            await asyncio.sleep(_HEARTBEAT)

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT / 2)
            cutoff = monotonic() - _MEMBER_LIFETIME
            # A worker stays a member however long it is silent, since its supervisor reports its end.
            for name, member in list(self._members.items()):
                if member.heard_at < cutoff and not member.bus.is_local:
                    self._forget(name)

    def _report_gap(self, bus: Bus) -> None:
        if bus.is_local:
            # We may have missed a worker's end. Those that live are known again at their next heartbeats.
            self._members = {name: member for name, member in self._members.items() if member.bus is not bus}
        for callback in self.on_gap:
            callback()

    def _forget(self, member: str) -> None:
        self._members.pop(member, None)
        for inquiry in self._inquiries.values():
            inquiry.settle(member, None)
        for callback in self.on_leave:
            callback(member)

    def _receive(self, bus: Bus, message: Message) -> None:
        if not is_echo(bus, message):
            try:
                self._act_on(bus, message)
            except ValueError:
                self.unreadable += 1

    def _act_on(self, bus: Bus, message: Message) -> None:
        line, _, data = message.data.partition(b"\n")
        head = _Head.model_validate_json(line)
        sender = message.sender
        sent_at = bus.to_local_time(head.at)
        is_recent = sent_at > monotonic() - _MEMBER_LIFETIME
        if head.kind == "left":
            self._forget(head.subject)
        elif head.kind == "alive":
            if (is_recent or bus.is_local) and (sender in self._members or len(self._members) < _MAX_MEMBERS):
                self._members[sender] = _Member(bus, sent_at)
        elif head.kind in ("answer", "failure"):
            if inquiry := self._inquiries.get(head.number):
                inquiry.settle(sender, data if head.kind == "answer" else None)
        elif message.is_history:
            pass  # It was meant for those who were members then.
        elif head.kind == "note":
            if receive := self._listeners.get(head.subject):
                receive(sender, data)
        elif is_recent and (self.member in head.to if head.to else self._is_listed):
            self._tasks.start(self._reply(bus, sender, head, data))

    async def _reply(self, bus: Bus, asker: str, question: _Head, data: bytes) -> None:
        answer = await self._find_answer(question.subject, data)
        kind: _Kind = "failure" if answer is None else "answer"
        await self._send(bus, self._inbox(asker), kind, answer or b"", number=question.number)

    async def _find_answer(self, subject: str, data: bytes) -> bytes | None:
        if subject not in self._answerers or self._open_questions >= _MAX_OPEN_QUESTIONS:
            return None
        self._open_questions += 1
        try:
            answer = await self._answerers[subject](data)
        except ValueError:
            self.unreadable += 1
            return None
        except Exception:
            log.exception("Another process's question about %s could not be answered", subject)
            return None
        finally:
            self._open_questions -= 1
        if len(answer) > MAX_DATA:
            log.warning("The answer about %s has %d bytes, which is too many to send", subject, len(answer))
            return None
        return answer
