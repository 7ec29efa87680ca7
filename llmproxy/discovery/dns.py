"""Endpoints behind a DNS name. Every address is an endpoint of its own."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

from llmproxy.config.values import Address, Duration, parse_address
from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.entries import Labels, Port, Scheme
from llmproxy.discovery.polling import PollResult, poll
from llmproxy.discovery.resolver import Answer, Resolver, as_address, local_addresses
from llmproxy.discovery.urls import parse_host
from llmproxy.protocol.endpoint_spec import EndpointSpec, authority

_FAMILIES = ("A", "AAAA")
_SHORTEST_TTL = 1.0  # A TTL of 0 must not become a busy loop.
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
        return poll(_Poller(self).read)


def _nameserver(text: str) -> Address:
    if bare := as_address(text.strip().strip("[]")):
        return Address(str(bare), 53)
    if ":" in text and as_address((address := parse_address(text)).host):
        return address
    raise ValueError(f"the name server {text!r} is not an IP address; write 10.0.0.2 or 127.0.0.1:5353")


class _Target(NamedTuple):
    address: str
    port: int
    dns_name: str  # The address was found under this name, which its certificate must match.


@dataclass
class _Lookup:
    """Collects what the queries of one look-up have learnt so far."""

    resolver: Resolver
    ttl: float
    answers: dict[tuple[str, str], Answer] = field(default_factory=dict)
    failure: str = ""


class _Poller:
    """Remembers each query's last records, so that a query that fails takes no endpoint away."""

    def __init__(self, source: DnsDiscovery) -> None:
        self._source = source
        self._last_answers: dict[tuple[str, str], Answer] = {}  # The keys are a name and a kind of record.
        self._last_full_name = ""  # This name, with its search domain, was the last to have records.

    async def read(self) -> PollResult:
        source = self._source
        is_srv = not source.port
        if not is_srv and (addresses := await self._addresses_without_dns()):
            targets = [_Target(address, source.port, source.name) for address in addresses]
            return PollResult(source.refresh, self._specs(targets))
        try:
            resolver = await asyncio.to_thread(Resolver, source.nameservers)
        except ValueError as error:
            return PollResult(source.refresh, failure=str(error))
        lookup = _Lookup(resolver, ttl=source.refresh)
        records = await self._search(lookup)
        if is_srv:
            targets = await self._resolve_srv(lookup, records)
        else:
            targets = [_Target(record.address, source.port, source.name) for record in records]
        # A look-up that failed outright may not have reached every query, so the old answers are kept.
        if targets or not lookup.failure:
            self._last_answers = lookup.answers
        valid_for = min(source.refresh, max(lookup.ttl, _SHORTEST_TTL))
        return PollResult(valid_for, self._specs(targets), lookup.failure)

    async def _addresses_without_dns(self) -> list[str]:
        source = self._source
        if as_address(source.name):
            return [source.name]
        if source.nameservers:
            return []
        return await asyncio.to_thread(local_addresses, source.name, source.kinds)

    async def _search(self, lookup: _Lookup) -> list[Any]:
        """Tries each search domain until one has records."""
        first_failure = ""
        last_name_is_gone = False
        for name in lookup.resolver.candidates(self._source.name):
            answers = await lookup.resolver.query(name, self._source.kinds)
            records, failure = self._fresh_or_stale(lookup, name, answers)
            had_records = name == self._last_full_name
            # A passing failure ends the search too, or requests could go to a namesake in a later domain.
            if records or (failure and had_records):
                self._last_full_name = name
                lookup.failure = failure
                return records
            first_failure = first_failure or failure
            last_name_is_gone = last_name_is_gone or had_records
            if all(answer.timed_out for answer in answers.values()):
                break
        # Once the name that had the records has none, failures in other domains say nothing about it.
        lookup.failure = "" if last_name_is_gone else first_failure
        return []

    async def _resolve_srv(self, lookup: _Lookup, services: list[Any]) -> list[_Target]:
        """Finds the addresses of SRV targets. The target `.` means that there is no such service."""
        ports: dict[str, set[int]] = {}
        for service in services:
            if service.port and str(service.target) != ".":
                ports.setdefault(str(service.target).lower(), set()).add(service.port)
        slots = asyncio.Semaphore(_TARGETS_AT_ONCE)

        async def resolve(name: str) -> list[_Target]:
            async with slots:
                answers = await lookup.resolver.query(name, _FAMILIES)
            records, failure = self._fresh_or_stale(lookup, name, answers)
            lookup.failure = lookup.failure or failure
            return [_Target(record.address, port, name) for record in records for port in ports[name]]

        return [target for targets in await asyncio.gather(*map(resolve, ports)) for target in targets]

    def _fresh_or_stale(
        self, lookup: _Lookup, name: str, answers: dict[str, Answer]
    ) -> tuple[list[Any], str]:
        """Gives a name's records and the first failure. A query that failed gives its last records."""
        records: list[Any] = []
        failure = ""
        any_has_records = any(answer.records for answer in answers.values())
        for kind, answer in answers.items():
            usable = self._last_answers.get((name, kind), answer) if answer.failure else answer
            # A family's failure is not reported if it had no records before and the other family has some.
            if answer.failure and (usable.records or not any_has_records):
                failure = failure or answer.failure
            if usable.records:
                lookup.answers[name, kind] = usable
                records += usable.records
            lookup.ttl = min(lookup.ttl, answer.ttl)
        return records, failure

    def _specs(self, targets: Iterable[_Target]) -> Sequence[EndpointSpec]:
        source = self._source
        # Servers shuffle their records, so they are sorted here, or every look-up would seem a change.
        names = {(address, port): dns_name.rstrip(".") for address, port, dns_name in sorted(targets)}
        return tuple(
            EndpointSpec(
                address,
                port,
                authority(address, port),
                tls=source.tls,
                labels=source.labels,
                server_name="" if dns_name == address else dns_name,
            )
            for (address, port), dns_name in names.items()
        )
