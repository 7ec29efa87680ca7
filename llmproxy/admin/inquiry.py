"""Asks the gateway's other processes, and says how much of the gateway an answer covers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import TypeAdapter

from llmproxy.state.deployment import Deployment

T = TypeVar("T")


class Coverage(NamedTuple):
    answered: int  # These are processes, and this one is among them.
    silent: int
    older: int  # These replicas are of a release that takes no part in the admin API.
    store_is_down: bool
    gaps: tuple[str, ...]  # It says in sentences what is missing.

    def fields(self) -> dict[str, Any]:
        """Gives the members that every answer of the admin API has."""
        return {
            "partial": " ".join(self.gaps) or None,
            "coverage": {
                "answered": self.answered,
                "silent": self.silent,
                "older": self.older,
                "store_is_down": self.store_is_down,
            },
        }


class Inquiries:
    def __init__(self, deployment: Deployment) -> None:
        self.member = deployment.group.member
        self._deployment = deployment

    def answer(
        self, subject: str, question: TypeAdapter[T], answerer: Callable[[T], Awaitable[object]]
    ) -> None:
        async def answer(data: bytes) -> bytes:
            return orjson.dumps(await answerer(question.validate_json(data)))

        self._deployment.group.answer(subject, answer)

    async def ask(
        self, subject: str, question: object, answer: TypeAdapter[T]
    ) -> tuple[dict[str, T], Coverage]:
        """Gives the others' answers by member. It waits at most a second for one that is slow or dead."""
        answers = await self._deployment.group.ask(subject, orjson.dumps(question))
        silent = len(answers.silent)
        by_member = {}
        for member, data in answers.by_member.items():
            try:
                by_member[member] = answer.validate_json(data)
            except ValueError:
                silent += 1
            await asyncio.sleep(0)  # Many large answers would hold up the streams.
        return by_member, self._coverage(len(by_member) + 1, silent)

    def _coverage(self, answered: int, silent: int) -> Coverage:
        gaps = []
        store = self._deployment.store
        store_is_down = store is not None and not store.up
        if store and store_is_down:
            gaps.append(
                "Other replicas are left out, and get no drain or registration from here, because the store "
                f"is down: {store.cause.rstrip('.')}."
            )
        if silent:
            gaps.append(
                f"{silent} of the gateway's {answered + silent} processes did not answer in time, "
                "so their requests are left out."
            )
        if older := self._deployment.count_older_replicas():
            gaps.append(
                f"Replicas of an older release ({older}) are left out, and no drain reaches them; "
                "use their own admin listeners."
            )
        return Coverage(answered, silent, older, store_is_down, tuple(gaps))
