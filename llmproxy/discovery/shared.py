"""With workers, only their leader runs a source. The others take what it finds from a table."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import fields
from hashlib import blake2b
from typing import Any

import orjson

from llmproxy.discovery.contract import Discovery, DiscoveryFailure
from llmproxy.discovery.static import StaticDiscovery
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.state.machine import Machine

_Found = Sequence[EndpointSpec] | DiscoveryFailure


class SharedSources:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._table = machine.tables["discovery"]
        self._running: list[str] = []  # The keys of the sources that are being watched.

    def share(self, pool: str, config: object, source: Discovery) -> Discovery:
        """A source that asks nobody outside the gateway says so with `is_local`, and runs in every worker."""
        if isinstance(source, StaticDiscovery) or getattr(source, "is_local", False):
            return source
        text = orjson.dumps(
            (pool, config), default=str, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS
        )
        return _SharedSource(self, blake2b(text, digest_size=16).hexdigest(), source)

    async def forget_removed(self) -> None:
        """Call it after a reload. A source that a later one brings back must not begin with its old set."""
        if self._machine.is_leader:
            for key in self._table.values.keys() - self._running:
                await self._table.remove(key)

    async def watch(self, key: str, source: Discovery) -> AsyncIterator[_Found]:
        self._running.append(key)
        try:
            async for found in self._follow_leader(key):
                yield found
            async for found in self._lead(key, source):
                yield found
        finally:
            self._running.remove(key)

    async def _follow_leader(self, key: str) -> AsyncIterator[_Found]:
        """Ends when this worker has become the leader."""
        changed = asyncio.Event()

        def note_change(_: str) -> None:
            changed.set()

        tables = (self._table, self._machine.status)
        for table in tables:
            table.on_change.append(note_change)
        seen: dict[str, Any] = {}
        try:
            while True:
                changed.clear()
                if (entry := self._table.values.get(key, seen)) != seen:
                    if not entry["failure"] or entry["specs"] != seen.get("specs", []):
                        yield [EndpointSpec(**spec) for spec in entry["specs"]]
                    if entry["failure"]:
                        yield DiscoveryFailure(entry["failure"])
                    seen = entry
                if self._machine.is_leader:
                    return
                await changed.wait()
        finally:
            for table in tables:
                table.on_change.remove(note_change)

    async def _lead(self, key: str, source: Discovery) -> AsyncIterator[_Found]:
        try:
            async for found in source.watch():
                self._pass_on(key, found)
                yield found
        except Exception as error:
            # Without this the others would go on waiting for the source's first answer.
            self._pass_on(key, DiscoveryFailure(f"the source raised {type(error).__name__}"))
            raise

    def _pass_on(self, key: str, found: _Found) -> None:
        """An entry keeps the last good set through failures, for a worker that starts during them."""
        entry = self._table.values.get(key) or {"specs": [], "failures": 0}
        if isinstance(found, DiscoveryFailure):
            entry = {**entry, "failure": found.reason, "failures": entry["failures"] + 1}
        else:
            entry = {**entry, "failure": "", "specs": [_plain(spec) for spec in found]}
        self._table.set_nowait(key, entry)


class _SharedSource:
    def __init__(self, sources: SharedSources, key: str, source: Discovery) -> None:
        self._sources = sources
        self._key = key
        self._source = source

    def __str__(self) -> str:
        return str(self._source)

    def watch(self) -> AsyncIterator[_Found]:
        return self._sources.watch(self._key, self._source)


def _plain(spec: EndpointSpec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(spec)} | {"labels": dict(spec.labels)}
