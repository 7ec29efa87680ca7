"""Endpoints behind a DNS name. Every address is an endpoint of its own."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from llmproxy.config.values import Address, Duration, parse_address
from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.entries import Labels, Port, Scheme
from llmproxy.discovery.polling import Reading, poll
from llmproxy.discovery.resolver import Answer, Resolver, as_address, local_addresses
from llmproxy.discovery.urls import parse_host
from llmproxy.fleet.spec import EndpointSpec, authority

_FAMILIES = ("A", "AAAA")
_SHORTEST_TTL = 1.0  # a TTL of 0 must not become a busy loop
_TARGETS_AT_ONCE = 16

Record = Annotated[
    Literal["A", "AAAA", "SRV"], BeforeValidator(lambda text: text.upper() if isinstance(text, str) else text)
]


class DnsDiscovery:
    def __init__(
        self,
        name: str,
        port: Port | None = None,
        record: Record | None = None,
        refresh: Duration = 5.0,
        nameservers: list[str] | None = None,
        scheme: Scheme = "http",
        labels: Labels | None = None,
    ) -> None:
        try:
            self.name = parse_host(name.strip())
        except ValueError:
            raise ValueError(
                "`name` is not a DNS name; write one such as vllm.internal, and set `port` and `scheme` apart"
            ) from None
        if record == "SRV" and port is not None:
            raise ValueError("SRV records carry their own ports; remove `port`")
        if record != "SRV" and port is None:
            raise ValueError("`port` is missing; add one, such as `port: 8000`, or set `record: SRV`")
        self.port = port or 0
        self.kinds: Sequence[str] = (record,) if record else _FAMILIES
        self.refresh = refresh
        self.nameservers = [_nameserver(each) for each in nameservers or ()]
        self.tls = scheme == "https"
        self.labels = dict(labels or {})

    def __str__(self) -> str:
        return f"dns {authority(self.name, self.port)}" if self.port else f"dns SRV {self.name}"

    def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        return poll(_Lookups(self).read)


def _nameserver(text: str) -> Address:
    if bare := as_address(text.strip().strip("[]")):
        return Address(str(bare), 53)
    if ":" in text and as_address((address := parse_address(text)).host):
        return address
    raise ValueError(f"the name server {text!r} is not an IP address; write 10.0.0.2 or 127.0.0.1:5353")


@dataclass
class _Round:
    """What one look-up has learnt so far."""

    resolver: Resolver
    ttl: float
    answers: dict[tuple[str, str], Answer] = field(default_factory=dict)
    failure: str = ""


class _Lookups:
    """Remembers each query's last records, so that a query that fails takes no endpoint away."""

    def __init__(self, source: DnsDiscovery) -> None:
        self._source = source
        self._known: dict[tuple[str, str], Answer] = {}
        self._full_name = ""  # the name, with its search domain, that last had records

    async def read(self) -> Reading:
        source = self._source
        if source.port and (local := await self._without_dns()):
            return Reading(source.refresh, self._specs((each, source.port, source.name) for each in local))
        try:
            current = _Round(await asyncio.to_thread(Resolver, source.nameservers), source.refresh)
        except ValueError as error:
            return Reading(source.refresh, failure=str(error))
        found = await self._search(current)
        if source.port:
            places = [(record.address, source.port, source.name) for record in found]
        else:
            places = await self._follow(current, found)
        # After a failure, a query that was not reached may still need its records next time.
        self._known = current.answers if places or not current.failure else self._known
        valid_for = min(source.refresh, max(current.ttl, _SHORTEST_TTL))
        return Reading(valid_for, self._specs(places), current.failure)

    async def _without_dns(self) -> list[str]:
        source = self._source
        if as_address(source.name):
            return [source.name]
        if source.nameservers:
            return []
        return await asyncio.to_thread(local_addresses, source.name, source.kinds)

    async def _search(self, current: _Round) -> list[Any]:
        """Tries each search domain until one has records."""
        failure, gone = "", False
        for name in current.resolver.candidates(self._source.name):
            answers = await current.resolver.ask(name, self._source.kinds)
            records, failed = self._merge(current, name, answers)
            if records or (failed and name == self._full_name):
                # A passing failure must not send requests to a namesake in a later search domain.
                self._full_name, current.failure = name, failed
                return records
            failure = failure or failed
            gone = gone or name == self._full_name
            if all(answer.timed_out for answer in answers.values()):
                break
        # Once the name that had the records has none, failures in other domains say nothing about it.
        current.failure = "" if gone else failure
        return []

    async def _follow(self, current: _Round, services: list[Any]) -> list[tuple[str, int, str]]:
        """Finds the addresses of SRV targets. The target `.` means that there is no such service."""
        ports: dict[str, set[int]] = {}
        for service in services:
            if service.port and str(service.target) != ".":
                ports.setdefault(str(service.target).lower(), set()).add(service.port)
        slots = asyncio.Semaphore(_TARGETS_AT_ONCE)

        async def follow(target: str) -> list[tuple[str, int, str]]:
            async with slots:
                records, failed = self._merge(current, target, await current.resolver.ask(target, _FAMILIES))
            current.failure = current.failure or failed
            return [(record.address, port, target) for record in records for port in ports[target]]

        return [place for places in await asyncio.gather(*map(follow, ports)) for place in places]

    def _merge(self, current: _Round, name: str, answers: dict[str, Answer]) -> tuple[list[Any], str]:
        """Gives a name's records, the remembered ones standing in for a failed query, and any failure."""
        records: list[Any] = []
        failure = ""
        answered = any(answer.records for answer in answers.values())
        for kind, answer in answers.items():
            usable = self._known.get((name, kind), answer) if answer.failure else answer
            # A family that had no records and fails beside one that works costs nothing: it is no news.
            if answer.failure and (usable.records or not answered):
                failure = failure or answer.failure
            if usable.records:
                current.answers[name, kind] = usable
                records += usable.records
            current.ttl = min(current.ttl, answer.ttl)
        return records, failure

    def _specs(self, places: Iterable[tuple[str, int, str]]) -> Sequence[EndpointSpec]:
        source = self._source
        # Sorted, because servers shuffle their records and that is no change.
        names = {(host, port): name.rstrip(".") for host, port, name in sorted(places)}
        return tuple(
            EndpointSpec(
                host,
                port,
                authority(host, port),
                tls=source.tls,
                labels=source.labels,
                server_name="" if name == host else name,
            )
            for (host, port), name in names.items()
        )
