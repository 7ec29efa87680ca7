"""Asks name servers, and tells "there are no records" from "there was no answer".

The system's `getaddrinfo` cannot serve here: it knows no SRV and no TTL, and it hides the failure of one
address family behind the other's answer.
"""

import asyncio
import contextlib
import copy
import io
import ipaddress
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rcode
import dns.resolver

from llmproxy.config.values import Address

RESOLV_CONF = Path("/etc/resolv.conf")
HOSTS = Path("/etc/hosts")
SERVER_TIMEOUT = 2.0
QUERY_TIMEOUT = 5.0
# Some networks drop AAAA queries, so once one family has answered, the other gets only this long.
OTHER_FAMILY_WAIT = 1.0
# EDNS offers a datagram of this size, which is the largest that no usual network has to fragment.
DATAGRAM_BYTES = 1232
# This is well within OTHER_FAMILY_WAIT, so that a network that drops TCP does not cost the datagram's answer.
TCP_CHECK_TIMEOUT = 0.7
_SMALLEST_RECORD_BYTES = 16


@dataclass(frozen=True)
class Answer:
    records: tuple[Any, ...] = ()
    ttl: float = math.inf
    failure: str = ""
    timed_out: bool = False


class Resolver:
    def __init__(self, nameservers: Sequence[Address]) -> None:
        """With no `nameservers` this reads the system's settings, so it blocks and may raise ValueError."""
        try:
            self._client = dns.asyncresolver.Resolver(str(RESOLV_CONF), configure=not nameservers)
        except (dns.exception.DNSException, ValueError) as error:
            raise ValueError(f"{RESOLV_CONF} gives no name server ({error}); set `nameservers`") from None
        self._client.timeout = min(self._client.timeout, SERVER_TIMEOUT)
        self._client.lifetime = QUERY_TIMEOUT
        if nameservers:
            self._client.nameservers = [dns.nameserver.Do53Nameserver(*each) for each in nameservers]
            self._client.domain = dns.name.root
        self._client_without_edns = copy.copy(self._client)
        self._client_without_edns.use_edns(False)
        # Without EDNS, Consul gives three records and no sign that there are more.
        self._client.use_edns(0, payload=DATAGRAM_BYTES)

    def candidates(self, name: str) -> list[str]:
        """Gives the full names to try, in the order that resolv.conf(5) gives."""
        if name.endswith("."):
            return [name]
        domains = self._client.search or [self._client.domain]
        searched = [f"{name}.{domain}" for domain in domains if domain != dns.name.root]
        ndots = 1 if self._client.ndots is None else self._client.ndots
        return [f"{name}.", *searched] if name.count(".") >= ndots else [*searched, f"{name}."]

    async def query(self, name: str, kinds: Sequence[str]) -> dict[str, Answer]:
        """Asks for all kinds of record concurrently, and gives the answers by kind."""
        tasks = {kind: asyncio.create_task(self._query_one(name, kind)) for kind in kinds}
        try:
            done, pending = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            if pending:
                answered = any(not task.result().failure for task in done)
                await asyncio.wait(pending, timeout=OTHER_FAMILY_WAIT if answered else None)
            return {
                kind: task.result() if task.done() else _timed_out(name, kind) for kind, task in tasks.items()
            }
        finally:
            for task in tasks.values():
                task.cancel()

    async def _query_one(self, name: str, kind: str) -> Answer:
        try:
            answer = await self._resolve(name, kind)
        except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
            return Answer()
        except dns.exception.Timeout:
            return _timed_out(name, kind)
        except (dns.exception.DNSException, OSError) as error:
            return Answer(failure=f"the {kind} query for {name} failed: {error}")
        return Answer(tuple(answer), answer.chaining_result.minimum_ttl)

    async def _resolve(self, name: str, kind: str) -> dns.resolver.Answer:
        try:
            answer = await self._client.resolve(name, kind, search=False)
        except dns.resolver.NoNameservers as error:
            if not _refuses_edns(error):
                raise
            return await self._client_without_edns.resolve(name, kind, search=False)
        if _may_be_trimmed(answer):
            # Where TCP is blocked, the datagram is the best answer that there is.
            with contextlib.suppress(dns.exception.DNSException, OSError):
                return await self._client.resolve(
                    name, kind, search=False, tcp=True, lifetime=TCP_CHECK_TIMEOUT
                )
        return answer


def _refuses_edns(error: dns.resolver.NoNameservers) -> bool:
    """RFC 6891 has a server that does not know EDNS answer FORMERR. Some answer NOTIMP."""
    replies = [reply for *_, reply in error.kwargs["errors"] if reply is not None]
    return any(reply.rcode() in (dns.rcode.FORMERR, dns.rcode.NOTIMP) for reply in replies)


def _may_be_trimmed(answer: dns.resolver.Answer) -> bool:
    """Tells whether a reply is so near a datagram's size that the server may have left records out.

    A server should then set the flag TC, on which the library turns to TCP, but Consul by default does not.
    Some of its versions measure a reply before they compress the names, so this does too.
    """
    if len(answer) * _SMALLEST_RECORD_BYTES > DATAGRAM_BYTES:
        return False  # No datagram holds so many, so they came over TCP.
    reply = answer.response
    uncompressed = io.BytesIO()
    for records in (*reply.answer, *reply.authority, *reply.additional):
        records.to_wire(uncompressed)
    return uncompressed.tell() > DATAGRAM_BYTES / 2


def _timed_out(name: str, kind: str) -> Answer:
    return Answer(failure=f"the {kind} query for {name} timed out; check the name servers", timed_out=True)


def local_addresses(name: str, kinds: Sequence[str]) -> list[str]:
    """Gives the addresses that the hosts file has for a name. It blocks."""
    name = name.rstrip(".")
    try:
        lines = HOSTS.read_text(errors="replace").lower().splitlines()
    except OSError:
        lines = []
    rows = (line.partition("#")[0].split() for line in lines)
    listed = [row[0] for row in rows if name in row[1:]]
    if name == "localhost":
        listed += ["127.0.0.1", "::1"]
    found = {address for text in listed if (address := as_address(text))}
    wanted = [address for address in found if ("A" if address.version == 4 else "AAAA") in kinds]
    # Both loopback addresses lead to one server, which is one endpoint and often listens on IPv4 alone.
    if any(address.is_loopback and address.version == 4 for address in wanted):
        wanted = [address for address in wanted if not (address.is_loopback and address.version == 6)]
    return [str(address) for address in wanted]


def as_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
