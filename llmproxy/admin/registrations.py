"""Servers that register themselves. They are kept in a shared table, which feeds the pools' `api` sources."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmproxy.admin.bodies import read_object
from llmproxy.admin.entries import Disuse, Entries, EntryId
from llmproxy.admin.inquiry import Inquiries
from llmproxy.cluster.tables import Table
from llmproxy.config.errors import ConfigError, validate
from llmproxy.config.values import Context
from llmproxy.discovery.api import ApiDiscovery, Registered
from llmproxy.discovery.contract import Discovery
from llmproxy.discovery.entries import Entry
from llmproxy.discovery.urls import parse_endpoint
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import problems_of
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.telemetry.printable import printable

log = logging.getLogger(__name__)

MAX_REGISTRATION_BYTES = 4096
MAX_PER_POOL = 1024
# A pool that loses its `api` source by a mistaken reload gets its servers back if that is undone in time.
_WITHOUT_SOURCE_FOR = 600.0
_EXAMPLE = '{"pool": "default", "url": "http://gpu-1:8000"}'


class _Registration(Entry):
    pool: str = ""


def read_registration(body: bytes, default_pool: str) -> tuple[str, EndpointSpec]:
    """Gives the pool's name, which may be empty, and the endpoint."""
    fields = read_object(body, _EXAMPLE)
    try:
        registration = validate(_Registration, fields, Context(Path()))
    except ConfigError as error:
        raise Refused(400, "invalid_endpoint", printable("; ".join(str(error).splitlines()))) from None
    return registration.pool or default_pool, registration.spec()


class Registrations:
    def __init__(self, table: Table, inquiries: Inquiries) -> None:
        self.entries = Entries("registration", table, inquiries, self._judge)
        self._specs: dict[EntryId, EndpointSpec] = {}
        self._lists: dict[str, Registered] = {}  # by pool
        self._sources: dict[str, ApiDiscovery] = {}  # by pool
        self._prepared_sources: dict[str, ApiDiscovery] = {}
        self._has_served: set[EntryId] = set()  # They have been ready since they last registered.
        self.entries.on_change.append(self._changed)

    def prepare(self, sources: Mapping[str, Sequence[Discovery]]) -> None:
        """Takes each pool's sources before they start."""
        self._prepared_sources = {}
        for pool, own in sources.items():
            for source in own:
                if isinstance(source, ApiDiscovery):
                    source.registered = self._lists.setdefault(pool, Registered())
                    self._prepared_sources.setdefault(pool, source)
                    self._feed(pool)

    def configure(self, pools: Mapping[str, Pool]) -> None:
        for name, pool in pools.items():
            if self.entries.pools.get(name) is not pool:
                pool.on_state.append(partial(self._note_state, name))
        self.entries.pools = pools
        self._sources = self._prepared_sources

    async def add(self, pool_name: str, spec: EndpointSpec) -> dict[str, Any]:
        """Registering a URL again replaces its name and labels, and gives it time to start again."""
        pool = self._pool_for(pool_name)
        entry = EntryId(pool.name, spec.url)
        replaced = self._check_conflicts(pool, spec)
        if entry not in self._specs and not replaced and len(self._lists[pool.name].specs) >= MAX_PER_POOL:
            message = (
                f"The pool {quoted(pool.name)} has {MAX_PER_POOL} registered endpoints, which is the most."
            )
            raise Refused(409, "too_many_endpoints", message)
        if self._specs.get(entry) != spec:
            log.info("%s registers with pool %s at %s", spec.name, pool.name, spec.url)
        if replaced:
            log.info("%s replaces %s, which has that name and is not up", spec.url, replaced.url)
            await self.entries.remove(replaced)
        # The time makes a repeated registration a change, which every process notices.
        value = {"name": spec.name, "labels": dict(spec.labels), "at": time.time()}
        return _describe(pool.name, spec, await self.entries.set(entry, value))

    async def remove(self, name: str, pool_name: str) -> dict[str, Any]:
        entry = self._find(name, pool_name)
        spec = self._specs[entry]
        log.info("%s is no longer registered with pool %s", spec.name, entry.pool)
        return _describe(entry.pool, spec, await self.entries.remove(entry))

    def _pool_for(self, name: str) -> Pool:
        pools = self.entries.pools
        if name and name not in pools:
            known = ", ".join(pools)
            raise Refused(404, "pool_not_found", f"There is no pool {quoted(name)}. The pools are: {known}.")
        if not self._sources or (name and name not in self._sources):
            subject = f"The pool {quoted(name)} takes no" if name else "No pool takes"
            message = f"{subject} registrations. Add `{{type: api}}` to the pool's `discovery`, and reload."
            raise Refused(409, "no_api_source", message)
        if not name and len(self._sources) > 1:
            raise Refused(400, "pool_required", f"Add `pool`, with one of: {', '.join(self._sources)}.")
        return pools[name or next(iter(self._sources))]

    def _check_conflicts(self, pool: Pool, spec: EndpointSpec) -> EntryId | None:
        """Gives the entry that this one replaces: a job that has died may come back on another port."""
        is_new = EntryId(pool.name, spec.url) not in self._specs
        if is_new and any(each.url == spec.url for each in pool.endpoints):
            message = f"The pool {quoted(pool.name)} has {spec.url} already, from another source."
            raise Refused(409, "endpoint_exists", message)
        holder = pool.by_name.get(spec.name)
        if holder is None or holder.url == spec.url:
            return None
        entry = EntryId(pool.name, holder.url)
        # A process that never saw the holder up has it starting, not ejected. Before its first probe it has
        # no problems, and keeps its name.
        if entry in self._specs and holder.health.state is not State.READY and problems_of(holder):
            return entry
        message = (
            f"The endpoint at {holder.url} is named {quoted(spec.name)}. Remove it, or use another name."
        )
        raise Refused(409, "name_in_use", message)

    def _find(self, name: str, pool_name: str) -> EntryId:
        """Finds an entry by its name, or else by its URL in any spelling that a registration takes."""
        specs = {entry: spec for entry, spec in self._specs.items() if pool_name in ("", entry.pool)}
        found = [entry for entry, spec in specs.items() if spec.name == name]
        url = ""
        with suppress(ValueError):
            url = parse_endpoint(name).url
        found = found or [entry for entry in specs if entry.url == url]
        if len(found) > 1:
            matches = ", ".join(f"{entry.url} in the pool {entry.pool}" for entry in found)
            message = f"{quoted(name)} could be: {matches}. Name it by its URL and its pool."
            raise Refused(409, "ambiguous_endpoint", message)
        if found:
            return found[0]
        for pool in self.entries.pools.values():
            if pool_name in ("", pool.name) and any(
                name == each.name or url == each.url for each in pool.endpoints
            ):
                message = f"{quoted(name)} did not register. Remove it from its own source, or drain it."
                raise Refused(409, "not_registered", message)
        where = f" with the pool {quoted(pool_name)}" if pool_name else ""
        raise Refused(404, "endpoint_not_found", f"No endpoint {quoted(name)} is registered{where}.")

    def _changed(self, entry: EntryId) -> None:
        self._has_served.discard(entry)
        self._specs.pop(entry, None)
        if (value := self.entries.get(entry)) is not None:
            try:
                fields = {"url": entry.url, "name": value["name"], "labels": value["labels"]}
                self._specs[entry] = Entry.model_validate(fields).spec()
            except (ValidationError, LookupError, TypeError):
                log.warning("The store holds a registration that cannot be read; it is ignored")
        self._feed(entry.pool)

    def _feed(self, pool: str) -> None:
        # The order is the same in every process, because it settles which of two equal names is changed.
        if registered := self._lists.get(pool):
            registered.replace([self._specs[entry] for entry in sorted(self._specs) if entry.pool == pool])

    def _note_state(self, pool: str, endpoint: Endpoint, _earlier: State | None = None) -> None:
        entry = EntryId(pool, endpoint.url)
        if entry in self._specs and endpoint.health.state is State.READY:
            self._has_served.add(entry)

    def _judge(self, entry: EntryId, endpoint: Endpoint | None) -> Disuse | None:
        source = self._sources.get(entry.pool)
        if source is None or endpoint is None:
            return Disuse(_WITHOUT_SOURCE_FOR, "its pool takes no registrations")
        self._note_state(entry.pool, endpoint)
        is_meant_to_be_down = self.entries.pools[entry.pool].is_dormant
        if endpoint.health.state is State.READY or is_meant_to_be_down:
            return None
        if entry in self._has_served:
            return Disuse(source.lapse_after or math.inf, f"it was down for {source.lapse_after:g} s")
        return Disuse(source.start_within or math.inf, f"it did not start within {source.start_within:g} s")


def _describe(pool: str, spec: EndpointSpec, has_reached_all: bool) -> dict[str, Any]:
    late = "The store is down or a process did not answer. The others get this change when they can."
    return {
        "pool": pool,
        "name": spec.name,
        "url": spec.url,
        "labels": dict(spec.labels),
        "partial": None if has_reached_all else late,
    }
