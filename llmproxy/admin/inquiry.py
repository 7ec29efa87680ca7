"""Asks the other replicas, and says how much of the gateway an answer covers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import TypeAdapter

from llmproxy.cluster.replica import Replica
from llmproxy.cluster.store import Store

T = TypeVar("T")


class Coverage(NamedTuple):
    """How many of the replicas an answer speaks for."""

    answered: int  # This replica is among them.
    silent: int
    store_is_down: bool
    gaps: tuple[str, ...]  # It says in sentences what is missing.

    def fields(self) -> dict[str, Any]:
        """Gives the members that every answer of the admin API has."""
        return {
            "partial": " ".join(self.gaps) or None,
            "coverage": {
                "answered": self.answered,
                "silent": self.silent,
                "older": 0,  # The field is part of the API. A replica that takes no questions is silent.
                "store_is_down": self.store_is_down,
            },
        }


class Inquiries:
    """Questions and answers in JSON. Without a store there is nobody to ask, and every answer is whole."""

    def __init__(self, replica: Replica | None) -> None:
        self.member = replica.store.replica_id if replica else ""
        self._replica = replica

    def answer(
        self, subject: str, question: TypeAdapter[T], answerer: Callable[[T], Awaitable[object]]
    ) -> None:
        async def answer(data: bytes) -> bytes:
            return orjson.dumps(await answerer(question.validate_json(data)))

        if self._replica:
            self._replica.group.answer(subject, answer)

    async def ask(
        self, subject: str, question: object, answer: TypeAdapter[T]
    ) -> tuple[dict[str, T], Coverage]:
        """Gives the others' answers by member. It waits at most a second for one that is slow or dead."""
        if not self._replica:
            return {}, Coverage(answered=1, silent=0, store_is_down=False, gaps=())
        answers = await self._replica.group.ask(subject, orjson.dumps(question))
        silent = len(answers.silent)
        by_member = {}
        for member, data in answers.by_member.items():
            try:
                by_member[member] = answer.validate_json(data)
            except ValueError:
                silent += 1
            await asyncio.sleep(0)  # Many large answers would hold up the streams.
        return by_member, _coverage(self._replica.store, len(by_member) + 1, silent)


def _coverage(store: Store, answered: int, silent: int) -> Coverage:
    gaps = []
    if not store.up:
        gaps.append(
            "Other replicas are left out, and get no drain or registration from here, because the store "
            f"is down: {store.cause.rstrip('.')}."
        )
    if silent:
        gaps.append(
            f"{silent} of the gateway's {answered + silent} processes did not answer in time, "
            "so their requests are left out."
        )
    return Coverage(answered, silent, not store.up, tuple(gaps))
