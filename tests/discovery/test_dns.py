import contextlib
import json
import subprocess

import dns.asyncresolver
import httpx
import pytest

from llmproxy.discovery import resolver
from llmproxy.discovery.dns import DnsDiscovery
from tests.support.dns import mock_dns
from tests.support.programs import free_port, require
from tests.support.waiting import eventually

A, AAAA, SRV = ("vllm.test.", "A"), ("vllm.test.", "AAAA"), ("_http._tcp.vllm.test.", "SRV")


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """Keeps every test away from the machine's resolver."""
    monkeypatch.setattr(resolver, "RESOLV_CONF", tmp_path / "resolv.conf")
    monkeypatch.setattr(resolver, "HOSTS", tmp_path / "hosts")


@pytest.fixture
async def server():
    async with mock_dns() as server:
        yield server


@pytest.fixture
def system(server, monkeypatch):
    """Writes a resolv.conf for the mock server. The format has no place for a port, so that is patched in."""
    reset = dns.asyncresolver.Resolver.reset

    def reset_to_mock_port(self):
        reset(self)
        self.port = server.port

    monkeypatch.setattr(dns.asyncresolver.Resolver, "reset", reset_to_mock_port)
    return lambda settings: resolver.RESOLV_CONF.write_text(f"nameserver 127.0.0.1\n{settings}\n")


def source(server, **keys):
    defaults = {"name": "vllm.test", "port": 80, "refresh": 0.02, "nameservers": [server.address]}
    return DnsDiscovery(**defaults | keys)


async def rounds(server, key, count=3):
    wanted = server.queries.count(key) + count
    await eventually(lambda: server.queries.count(key) >= wanted)


async def test_every_address_is_an_endpoint_and_order_is_no_change(server, follow):
    server.records = {A: ["10.0.0.1", "10.0.0.2"], AAAA: ["fd00::1"]}
    follower = follow(source(server, scheme="https", labels={"zone": "a"}))
    spec = (await follower.sees("10.0.0.1:80", "10.0.0.2:80", "[fd00::1]:80"))["[fd00::1]:80"]
    assert (spec.url, spec.server_name, spec.labels) == ("https://[fd00::1]:80", "vllm.test", {"zone": "a"})
    await rounds(server, A, 6)
    assert len(follower.sets) == 1
    await follow(source(server, record="AAAA")).sees("[fd00::1]:80")


@pytest.mark.parametrize(("fault", "reason"), [("SERVFAIL", "SERVFAIL"), ("drop", "timed out")])
async def test_a_failure_keeps_the_set_and_no_records_empty_it(server, follow, monkeypatch, fault, reason):
    monkeypatch.setattr(resolver, "QUERY_TIMEOUT", 0.3)
    server.records = {A: ["10.0.0.1", "10.0.0.2"]}
    follower = follow(source(server))
    await follower.sees("10.0.0.1:80", "10.0.0.2:80")
    server.records = {A: ["10.0.0.2", "10.0.0.3"]}
    await follower.sees("10.0.0.2:80", "10.0.0.3:80")
    server.faults = {A: fault, AAAA: fault}
    await follower.fails(reason)
    await rounds(server, A, 2)
    assert follower.names == ["10.0.0.2:80", "10.0.0.3:80"]
    server.faults = {}
    await follower.recovers()
    server.records = {}
    await follower.sees()


async def test_a_failing_family_keeps_its_endpoints_while_the_other_changes(server, follow):
    server.records = {A: ["10.0.0.1"], AAAA: ["fd00::1"]}
    follower = follow(source(server))
    await follower.sees("10.0.0.1:80", "[fd00::1]:80")
    server.faults = {AAAA: "SERVFAIL"}
    await follower.fails("AAAA")
    server.records = {A: ["10.0.0.2"]}
    await follower.sees("10.0.0.2:80", "[fd00::1]:80")


async def test_a_network_that_drops_aaaa_queries_is_no_failure(server, system, follow):
    system("search other.test test")
    server.records, server.faults = {A: ["10.0.0.1"]}, {AAAA: "drop", ("vllm.other.test.", "AAAA"): "drop"}
    follower = follow(source(server, name="vllm", nameservers=None))
    await follower.sees("10.0.0.1:80")
    assert not follower.failures


async def test_a_short_ttl_comes_before_the_refresh(server, follow):
    server.records, server.ttl = {A: ["10.0.0.1"]}, 0
    follower = follow(source(server, refresh=3600))
    await follower.sees("10.0.0.1:80")
    server.records = {A: ["10.0.0.2"]}
    await follower.sees("10.0.0.2:80")


async def test_an_answer_too_large_for_udp_is_whole(server, follow):
    server.records = {A: [f"10.0.0.{i}" for i in range(200)]}
    await follow(source(server)).sees(*(f"10.0.0.{i}:80" for i in range(200)))


@pytest.mark.parametrize(("count", "needs_tcp"), [(6, False), (60, True), (200, True)])
async def test_a_server_that_trims_without_a_sign_gives_every_record(server, follow, count, needs_tcp):
    server.records = {A: [f"10.0.0.{i}" for i in range(count)]}
    server.trims = True
    await follow(source(server)).sees(*(f"10.0.0.{i}:80" for i in range(count)))
    assert bool(server.tcp_queries) == needs_tcp


async def test_a_full_datagram_serves_where_tcp_is_dropped(server, follow):
    server.records = {A: [f"10.0.0.{i}" for i in range(60)]}
    server.answers_tcp = False
    await follow(source(server)).sees(*(f"10.0.0.{i}:80" for i in range(60)))
    assert server.tcp_queries


async def test_a_server_that_refuses_edns_is_asked_without_it(server, follow):
    server.records = {A: ["10.0.0.1"]}
    server.knows_edns = False
    follower = follow(source(server))
    await follower.sees("10.0.0.1:80")
    assert not follower.failures


async def test_srv_gives_ports_and_a_failing_target_stays(server, follow):
    server.records = {
        SRV: ["0 1 81 a.test.", "0 1 82 a.test.", "1 1 83 b.test."],
        ("a.test.", "A"): ["10.0.0.1"],
        ("b.test.", "AAAA"): ["fd00::2"],
    }
    follower = follow(source(server, name=SRV[0], record="SRV", port=None))
    specs = await follower.sees("10.0.0.1:81", "10.0.0.1:82", "[fd00::2]:83")
    assert specs["10.0.0.1:81"].server_name == "a.test"
    server.faults = {("b.test.", "AAAA"): "SERVFAIL"}
    await follower.fails("b.test.")
    server.records[SRV] = ["0 1 81 a.test.", "1 1 83 b.test."]
    await follower.sees("10.0.0.1:81", "[fd00::2]:83")
    server.records[SRV] = ["0 0 0 ."]
    await follower.sees()


@pytest.mark.parametrize(("ndots", "found"), [(1, "10.0.0.1:80"), (5, "10.0.0.2:80")])
async def test_search_domains_and_ndots(server, system, follow, ndots, found):
    system(f"search one.test two.test\noptions ndots:{ndots}")
    server.records = {A: ["10.0.0.1"], ("vllm.test.two.test.", "A"): ["10.0.0.2"]}
    await follow(source(server, nameservers=None)).sees(found)


async def test_only_the_domain_that_had_the_records_decides(server, system, follow):
    system("search one.test two.test")
    first, second = ("vllm.one.test.", "A"), ("vllm.two.test.", "A")
    server.records = {first: ["10.0.0.1"], second: ["10.0.0.2"]}
    follower = follow(source(server, name="vllm", nameservers=None))
    await follower.sees("10.0.0.1:80")
    server.faults = {first: "SERVFAIL"}
    await rounds(server, first)
    assert follower.failing and follower.names == ["10.0.0.1:80"]
    server.records, server.faults = {}, {("vllm.", "A"): "SERVFAIL"}
    await follower.sees()


@pytest.mark.parametrize(
    ("name", "found"),
    [("localhost", ["127.0.0.1:80"]), ("GPU", ["10.0.0.1:80", "10.0.0.2:80"]), ("10.0.0.9", ["10.0.0.9:80"])],
)
async def test_the_hosts_file_and_addresses_need_no_name_server(follow, name, found):
    resolver.HOSTS.write_text("::1 localhost\n10.0.0.1 a gpu\n10.0.0.2\tgpu\n10.0.0.3 b # gpu\n")
    await follow(DnsDiscovery(name, 80)).sees(*found)


async def test_missing_settings_are_reported(follow):
    await follow(DnsDiscovery("vllm.test", 80)).fails("set `nameservers`")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "vllm"}, "`port` is missing"),
        ({"name": "vllm:8000"}, "set `port`"),
        ({"name": "vllm", "port": 1, "record": "SRV"}, "remove `port`"),
        ({"name": "vllm", "port": 1, "nameservers": ["dns.test:53"]}, "not an IP address"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        DnsDiscovery(**keys)


async def test_with_coredns(tmp_path, follow):
    def publish(serial, *records):
        head = ["$ORIGIN test.", "$TTL 30", f"@ IN SOA ns.test. admin.test. {serial} 60 60 60 1"]
        (tmp_path / "new").write_text("\n".join([*head, *records, ""]))
        (tmp_path / "new").rename(tmp_path / "zone")

    port = free_port()
    (tmp_path / "Corefile").write_text(
        f"test:{port} {{\nbind 127.0.0.1\nfile zone {{\nreload 100ms\n}}\n}}\n"
    )
    fixed = ["alias IN CNAME vllm", "_http._tcp.vllm IN SRV 0 1 81 vllm"]
    publish(1, *fixed, "vllm IN A 10.0.0.1", "vllm IN AAAA fd00::1")
    keys = {"refresh": 0.05, "nameservers": [f"127.0.0.1:{port}"]}
    with subprocess.Popen([require("coredns"), "-quiet"], cwd=tmp_path, stdout=subprocess.DEVNULL) as coredns:
        try:
            plain = follow(DnsDiscovery("alias.test", 80, **keys))
            service = follow(DnsDiscovery(SRV[0], record="SRV", **keys))
            await plain.sees("10.0.0.1:80", "[fd00::1]:80")
            await service.sees("10.0.0.1:81", "[fd00::1]:81")
            publish(2, *fixed, "vllm IN A 10.0.0.2")
            await plain.sees("10.0.0.2:80")
            await service.sees("10.0.0.2:81")
            # These fit a datagram with room to spare, just fit one, and need TCP.
            for serial, count in enumerate((6, 60, 200), start=3):
                publish(serial, *fixed, *(f"vllm IN A 10.0.1.{i}" for i in range(count)))
                await plain.sees(*(f"10.0.1.{i}:80" for i in range(count)))
            publish(6)
            await plain.sees()
            await service.sees()
        finally:
            coredns.kill()


async def test_with_consul_which_trims_its_answers(tmp_path, follow):
    ports = {name: free_port() for name in ("dns", "http", "server", "serf_lan", "serf_wan")}
    settings = {"ports": {**ports, "grpc": -1}, "disable_update_check": True}
    (tmp_path / "consul.json").write_text(json.dumps(settings))
    command = [require("consul"), "agent", "-dev", "-bind=127.0.0.1", "-config-file=consul.json"]
    keys = {"refresh": 0.2, "nameservers": [f"127.0.0.1:{ports['dns']}"]}
    api = httpx.Client(base_url=f"http://127.0.0.1:{ports['http']}", trust_env=False)

    def register(i):
        node = {"Node": f"gpu-{i}", "Address": f"127.1.0.{i}", "Service": {"Service": "vllm", "Port": 80}}
        with contextlib.suppress(httpx.TransportError):
            return api.put("/v1/catalog/register", json=node).is_success

    with api, subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as consul:
        try:
            await eventually(lambda: register(0))
            plain = follow(DnsDiscovery("vllm.service.consul", 80, **keys))
            service = follow(DnsDiscovery("vllm.service.consul", record="SRV", **keys))
            # Without EDNS it gives 3 records. With it, it gives 74 of type A, or 19 of type SRV.
            for count, follower in ((6, plain), (25, service), (100, plain)):
                assert all(map(register, range(count)))
                await follower.sees(*(f"127.1.0.{i}:80" for i in range(count)))
        finally:
            consul.kill()
