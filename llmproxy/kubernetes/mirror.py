"""Keeps a copy of a collection up to date by listing it and then watching it."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Generic, TypeVar

from llmproxy.kubernetes.api import Json, KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError

PAGE_SIZE = 100  # small enough that parsing a page does not hold up the relay
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 15.0
_GONE = 410

T = TypeVar("T")


class Mirror(Generic[T]):
    """Holds what `reduce` makes of each object, by name. Objects reduced to None are left out."""

    def __init__(
        self,
        api: KubernetesApi,
        resource: str,
        namespace: str | None,
        selector: str,
        reduce: Callable[[Json], T | None],
    ) -> None:
        self._api = api
        self._resource = resource
        self._namespace = namespace
        self._query = {"labelSelector": selector}
        self._reduce = reduce
        self._pause = FIRST_PAUSE

    async def follow(self) -> AsyncGenerator[Mapping[str, T] | KubernetesError]:
        """Yields the whole copy after each list and each change. It outlives every error that it yields."""
        while True:
            try:
                async with aclosing(self._list_and_watch()) as copies:
                    async for copy in copies:
                        yield copy
            except KubernetesError as error:
                # One 410 is routine: the server has dropped old history. Several in a row are a fault.
                if error.status != _GONE or self._pause > FIRST_PAUSE:
                    yield error
            except (AttributeError, KeyError, TypeError) as error:
                yield KubernetesError(f"the Kubernetes API sent malformed {self._resource}: {error!r}")
            # Events may be lost across any error, so what follows is always a fresh list.
            await asyncio.sleep(self._pause * random.uniform(0.5, 1))
            self._pause = min(self._pause * 2, LONGEST_PAUSE)

    async def _list_and_watch(self) -> AsyncGenerator[Mapping[str, T]]:
        path = f"/api/v1/namespaces/{self._namespace or await self._api.namespace()}/{self._resource}"
        items, version = await self._list(path)
        yield dict(items)
        while True:
            began = time.monotonic()
            try:
                async with aclosing(
                    self._api.watch(path, {**self._query, "resourceVersion": version})
                ) as batches:
                    async for events in batches:
                        self._pause, changed = FIRST_PAUSE, False
                        for event in events:
                            changed |= self._apply(items, event["type"], event["object"])
                            version = event["object"]["metadata"]["resourceVersion"]
                        if changed:
                            yield dict(items)
            finally:
                # A list alone does not end the back-off: it may be allowed where watching is not.
                if time.monotonic() - began > LONGEST_PAUSE:
                    self._pause = FIRST_PAUSE
            # A server that ends every watch at once must not get a busy loop.
            await asyncio.sleep(began + FIRST_PAUSE - time.monotonic())

    async def _list(self, path: str) -> tuple[dict[str, T], str]:
        items: dict[str, T] = {}
        query: dict[str, str | int] = {**self._query, "limit": PAGE_SIZE}
        while True:
            page = await self._api.get(path, query)
            for item in page["items"] or ():
                self._apply(items, "ADDED", item)
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def _apply(self, items: dict[str, T], kind: str, item: Json) -> bool:
        """Tells whether the event changed anything."""
        if kind == "BOOKMARK":
            return False
        name = item["metadata"]["name"]
        before = items.pop(name, None)
        after = None if kind == "DELETED" else self._reduce(item)
        if after is not None:
            items[name] = after
        return after != before
