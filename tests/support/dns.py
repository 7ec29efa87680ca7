"""A name server on loopback whose records and faults a test sets."""

import asyncio
import contextlib
import random

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.support.programs import free_port


class MockDns(asyncio.DatagramProtocol):
    """`records` and `faults` are keyed by (full name, kind). A fault is an rcode's name, or "drop"."""

    def __init__(self):
        self.records = {}
        self.faults = {}
        self.ttl = 30
        self.queries = []
        self.trims = False  # As Consul does, it cuts a datagram short and does not set the flag TC.
        self.knows_edns = True
        self.answers_tcp = True
        self.tcp_queries = 0
        self.port = None
        self._random = random.Random(0)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, data, peer):
        if reply := self._reply(data):
            size = max(reply.request_payload, 512)
            if self.trims and reply.answer:
                reply.answer = [_trimmed(reply.answer[0], size)]
            self._transport.sendto(reply.to_wire(max_size=size, prefer_truncation=True), peer)

    async def serve_tcp(self, reader, writer):
        with contextlib.closing(writer):
            size = int.from_bytes(await reader.readexactly(2))
            self.tcp_queries += 1
            if not self.answers_tcp:
                await reader.read()
            elif reply := self._reply(await reader.readexactly(size)):
                writer.write(reply.to_wire(max_size=65535, prepend_length=True))

    def _reply(self, data):
        query = dns.message.from_wire(data)
        name, kind = key = str(query.question[0].name), dns.rdatatype.to_text(query.question[0].rdtype)
        self.queries.append(key)
        fault = self.faults.get(key)
        if fault == "drop":
            return None
        reply = dns.message.make_response(query)
        if query.edns >= 0 and not self.knows_edns:
            reply.use_edns(False)
            reply.set_rcode(dns.rcode.FORMERR)
        elif fault:
            reply.set_rcode(dns.rcode.from_text(fault))
        elif records := self.records.get(key):
            shuffled = self._random.sample(records, len(records))
            reply.answer.append(dns.rrset.from_text_list(name, self.ttl, "IN", kind, shuffled))
        elif not any(known == name and values for (known, _), values in self.records.items()):
            reply.set_rcode(dns.rcode.NXDOMAIN)
        return reply


def _trimmed(records, size):
    """Keeps three without EDNS, and with it as many as fit uncompressed."""
    each = len(records.name.to_wire()) + 10 + len(records[0].to_wire())
    count = 3 if size == 512 else (size - 64) // each
    return dns.rrset.from_rdata_list(records.name, records.ttl, list(records)[:count])


@contextlib.asynccontextmanager
async def mock_dns():
    server = MockDns()
    server.port = free_port()
    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: server, local_addr=("127.0.0.1", server.port)
    )
    with contextlib.closing(transport):
        async with await asyncio.start_server(server.serve_tcp, "127.0.0.1", server.port):
            yield server
