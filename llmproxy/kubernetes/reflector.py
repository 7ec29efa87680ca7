"""Keeps a copy of a collection up to date by listing it and then watching it, like client-go's reflector."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Generic, TypeVar

from llmproxy.kubernetes.api import Json, KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError

# A page is parsed on the event loop, so it is kept small enough not to hold up the streams.
PAGE_SIZE = 100
MIN_BACKOFF = 0.5
MAX_BACKOFF = 15.0
_GONE = 410
_THROTTLED = 429

T = TypeVar("T")


class Reflector(Generic[T]):
    """Holds what `transform` makes of each object, by name. An object that it turns into None is left out."""

    def __init__(
        self,
        api: KubernetesApi,
        resource: str,
        namespace: str | None,
        selector: str,
        transform: Callable[[Json], T | None],
    ) -> None:
        self._api = api
        self._resource = resource
        self._namespace = namespace
        self._query = {"labelSelector": selector}
        self._transform = transform
        self._backoff = MIN_BACKOFF
        self._items: dict[str, T] = {}
        # A watch goes on from this version. It is None when events may have been lost, which takes a list.
        self._version: str | None = None

    async def follow(self) -> AsyncGenerator[Mapping[str, T] | KubernetesError]:
        """Yields the whole copy after each list and each change. It yields errors too, and then goes on."""
        while True:
            retry_after = 0.0
            try:
                async with aclosing(self._list_and_watch()) as copies:
                    async for copy in copies:
                        yield copy
            except KubernetesError as error:
                retry_after = error.retry_after
                # A throttled watch has lost no event, and a list would add to the server's load.
                if error.status != _THROTTLED:
                    self._version = None
                # One 410 is routine: the server has dropped old history. Several in a row are a fault.
                if error.status != _GONE or self._backoff > MIN_BACKOFF:
                    yield error
            except (AttributeError, KeyError, TypeError) as error:
                self._version = None
                yield KubernetesError(f"the Kubernetes API sent malformed {self._resource}: {error!r}")
            await asyncio.sleep(max(self._backoff * random.uniform(0.5, 1), retry_after))
            self._backoff = min(self._backoff * 2, MAX_BACKOFF)

    async def _list_and_watch(self) -> AsyncGenerator[Mapping[str, T]]:
        namespace = self._namespace or await self._api.namespace()
        path = f"/api/v1/namespaces/{namespace}/{self._resource}"
        # After an error the copy is reported even if unchanged, but not before the server has answered.
        is_reported = False
        if self._version is None:
            self._items, self._version = await self._list(path)
            is_reported = True
            yield dict(self._items)
        while True:
            started = time.monotonic()
            query = {**self._query, "resourceVersion": self._version}
            try:
                async with aclosing(self._api.watch(path, query)) as batches:
                    async for events in batches:
                        if self._apply_all(events) or not is_reported:
                            is_reported = True
                            yield dict(self._items)
            finally:
                # A watch that lasted resets the back-off. A list does not, since RBAC may allow only lists.
                if time.monotonic() - started > MAX_BACKOFF:
                    self._backoff = MIN_BACKOFF
            # This pause prevents a busy loop against a server that ends every watch at once.
            await asyncio.sleep(started + MIN_BACKOFF - time.monotonic())

    async def _list(self, path: str) -> tuple[dict[str, T], str]:
        """Gives the items of all pages, and the resource version from which to watch."""
        items: dict[str, T] = {}
        query: dict[str, str | int] = {**self._query, "limit": PAGE_SIZE}
        while True:
            page = await self._api.get(path, query)
            for item in page["items"] or ():
                self._apply(items, "ADDED", item)
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def _apply_all(self, events: list[Json]) -> bool:
        """Tells whether the events changed anything."""
        changed = False
        for event in events:
            changed |= self._apply(self._items, event["type"], event["object"])
            self._version = event["object"]["metadata"]["resourceVersion"]
            self._backoff = MIN_BACKOFF
        return changed

    def _apply(self, items: dict[str, T], event_type: str, item: Json) -> bool:
        """Tells whether the event changed anything."""
        if event_type == "BOOKMARK":
            return False
        name = item["metadata"]["name"]
        before = items.pop(name, None)
        after = None if event_type == "DELETED" else self._transform(item)
        if after is not None:
            items[name] = after
        return after != before
