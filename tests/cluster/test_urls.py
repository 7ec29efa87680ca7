import sys

import pytest
import trustme

from llmproxy.cluster.store import Store
from llmproxy.config import schema
from llmproxy.config.store_url import parse_store_url
from llmproxy.errors import CommandError
from tests.cluster.fleet import home, stored_name
from tests.support.programs import free_port
from tests.support.waiting import eventually

UP = "llmproxy_state_up"


@pytest.fixture
def tls(tmp_path):
    """Config lines that make a server speak TLS. Beside them lie ca.pem and client.pem."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("server", "client"):
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    files = {"cert": "server", "key": "server", "ca-cert": "ca"}
    return [f"tls-{option}-file {tmp_path}/{name}.pem" for option, name in files.items()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://valkey", ("valkey:6379", 0, None, None)),
        ("redis://:p%2Fw@[::1]:7000/3", ("[::1]:7000", 3, None, "p/w")),
        ("rediss://me:p@w:d@valkey/", ("valkey:6379", 0, "me", "p@w:d")),
        ("redis://pw@valkey", ("valkey:6379", 0, None, "pw")),
        ("redis+sentinel://:pw@one,two:5000/main/2", ("one:26379,two:5000/main", 2, None, "pw")),
    ],
)
def test_urls(text, expected):
    url = parse_store_url(text)
    assert (str(url), url.db, url.username, url.password) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://:hunter2@valkey",
        "redis://:hunter2@",
        "redis://me:hunter2",
        "redis://:hunter2/x@valkey",
        "redis://:hunter2@valkey:70000",
        "redis://:hunter2@valkey:",
        "redis://:hunter2@valkey:0",
        "redis://:hunter2@val key",
        "redis://valkey/hunter2",
        "redis://valkey?hunter2=1",
        "redis://:hunter2@valkey?ssl_ca_certs=ca.pem",
        "rediss://:hunter2@valkey?ssl_keyfile=key.pem",
        "redis://:hunter2@one,two",
        "redis+sentinel://:hunter2@one",
    ],
)
async def test_a_bad_url_is_refused_without_its_password(text, proxy, backend):
    with pytest.raises(Exception, match=r"state\.url") as caught:
        await proxy(await backend(), state={"url": text})
    assert "hunter2" not in str(caught.value)


def test_a_missing_ca_file_is_named_as_the_cause(tmp_path):
    with pytest.raises(CommandError, match="cannot load ssl_ca_certs"):
        Store(schema.State(url=f"rediss://127.0.0.1?ssl_ca_certs={tmp_path}/none.pem"))


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "llmproxy.cluster.client", raising=False)
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    with pytest.raises(CommandError, match=r"\[valkey\]"):
        Store(schema.State(url="redis://127.0.0.1"))


async def test_a_password_and_a_database(fleet, valkey):
    server = await valkey(password="right/one")
    right = await fleet.replica(state={"url": f"redis://:right%2Fone@127.0.0.1:{server.port}/2"})
    await right.until_metric(UP, 1)
    assert list(await server.client.info("keyspace")) == ["db2"]
    wrong = await fleet.replica(state={"url": f"redis://:hunter2@127.0.0.1:{server.port}"})
    await wrong.served_by(session="s")
    await eventually(lambda: "invalid username-password" in wrong.log)
    assert "hunter2" not in wrong.log


async def test_tls_checks_the_server_and_shows_a_client_certificate(fleet, valkey, tls, tmp_path):
    await valkey(f"tls-port {(port := free_port())}", *tls)
    options = f"ssl_ca_certs={tmp_path}/ca.pem&ssl_certfile={tmp_path}/client.pem"
    trusting = await fleet.replica(state={"url": f"rediss://127.0.0.1:{port}?{options}"})
    await trusting.until_metric(UP, 1)
    doubting = await fleet.replica(state={"url": f"rediss://127.0.0.1:{port}"})
    await eventually(lambda: "certificate verify failed" in doubting.log)
    assert await doubting.metric(UP) == 0


async def test_sentinel_over_tls(fleet, valkey, tls, tmp_path):
    await valkey(f"tls-port {(port := free_port())}", *tls)
    watching = f"sentinel monitor main 127.0.0.1 {port} 1"
    await valkey(f"tls-port {(asked := free_port())}", *tls, "tls-replication yes", watching, sentinel=True)
    options = f"ssl_ca_certs={tmp_path}/ca.pem&ssl_certfile={tmp_path}/client.pem"
    replica = await fleet.replica(state={"url": f"rediss+sentinel://127.0.0.1:{asked}/main?{options}"})
    await replica.until_metric(UP, 1)


async def test_replicas_follow_a_sentinel_failover(fleet, valkey):
    primary = await valkey(password="pw")
    standby = await valkey(f"replicaof 127.0.0.1 {primary.port}", "masterauth pw", password="pw")

    async def in_step():
        return (await standby.client.info("replication"))["master_link_status"] == "up"

    await eventually(in_step)
    settings = [
        f"monitor main 127.0.0.1 {primary.port} 1",
        "auth-pass main pw",
        "down-after-milliseconds main 500",
    ]
    lines = [f"sentinel {line}" for line in (*settings, "failover-timeout main 3000")]
    frozen, sentinel = await valkey(sentinel=True), await valkey(*lines, password="spw", sentinel=True)
    frozen.freeze()
    await eventually(lambda: sentinel.client.sentinel_slaves("main"))
    hosts = f"127.0.0.1:{frozen.port},127.0.0.1:{sentinel.port}"
    first, second = await fleet.pair(
        state={"url": f"redis+sentinel://:pw@{hosts}/main?sentinel_password=spw"}
    )

    primary.kill()
    served_by = await first.served_by(session="s")
    await eventually(lambda: home(second, "s") == served_by, timeout=60)
    assert await standby.client.exists(stored_name("session", "s"))
