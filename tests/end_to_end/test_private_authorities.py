"""Every connection that the proxy opens trusts the same private authorities, whatever the Python.

By its own defaults Python 3.13 refuses the first authority here, and 3.11 the second. So on either version
these tests find a connection that was left to the defaults.
"""

import datetime
import ssl
from typing import NamedTuple

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from llmproxy.cluster.client import Client
from llmproxy.config.store_url import parse_store_url
from llmproxy.kubernetes.api import KubernetesApi
from tests.support.kubernetes_mock import write_kubeconfig
from tests.support.programs import free_port
from tests.support.proxy import pool_of
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually


def without_key_usage():
    """Gives an authority like the one that a plain `openssl req -x509` makes."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=private")
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return trustme.CA.from_pem(certificate.public_bytes(pem), key_pem)


def intermediate():
    return trustme.CA().create_child_ca()


class Private(NamedTuple):
    authority: trustme.CA
    ca_file: str
    server_file: str
    serving: ssl.SSLContext


@pytest.fixture(params=[without_key_usage, intermediate])
def private(request, tmp_path):
    authority = request.param()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    leaf = authority.issue_cert("127.0.0.1")
    leaf.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    leaf.configure_cert(serving)
    return Private(authority, str(tmp_path / "ca.pem"), str(tmp_path / "server.pem"), serving)


async def test_a_back_end_under_the_pools_authority(private, backend, proxy):
    running = await proxy(await backend(tls=private.serving), pool={"ca": private.ca_file})
    assert (await running.chat()).status == 200


async def test_a_webhook_and_a_back_end_under_the_systems_authority(private, backend, proxy, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", private.ca_file)
    a = await backend(tls=private.serving, health=503)

    async def start_it(received):
        a.health = 200
        await received.reply()

    hook = await backend("hook", tls=private.serving, script=start_it)
    plugin = {"type": "scale-from-zero", "activator": {"type": "webhook", "up": hook.url, "down": hook.url}}
    running = await proxy(pools={"default": pool_of(a, pre_schedule=plugin)}, models={"m": {}})
    assert (await running.chat()).status == 200


async def test_the_store(private, valkey):  # noqa: F811
    port = free_port()
    files = [f"tls-{kind}-file {private.server_file}" for kind in ("cert", "key")]
    await valkey(f"tls-port {port}", "tls-auth-clients no", *files)
    client = Client(parse_store_url(f"rediss://127.0.0.1:{port}?ssl_ca_certs={private.ca_file}"))
    try:
        assert await client.run([("ECHO", "hello")]) == [b"hello"]
    finally:
        await client.close()


async def test_the_kubernetes_api(private, backend, tmp_path):
    server = await backend(tls=private.serving, script=lambda received: received.reply({"major": "1"}))
    config = write_kubeconfig(tmp_path / "config", server.url, private.authority, {})
    assert await KubernetesApi(config).get("/apis") == {"major": "1"}


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "among the public ones"])
async def test_the_collector_of_traces(private, backend, proxy, monkeypatch, is_named):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    for winner in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(winner, raising=False)
    if is_named:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", private.ca_file)
    else:
        monkeypatch.setattr("requests.adapters.DEFAULT_CA_BUNDLE_PATH", private.ca_file)
    collector = await backend("collector", tls=private.serving, script=lambda received: received.reply())
    await (await proxy(await backend(), tracing={"endpoint": collector.url})).chat()
    assert (await eventually(lambda: collector.requests))[0].target == "/v1/traces"


async def test_a_collector_under_an_unknown_authority_gets_nothing(
    private, backend, proxy, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    collector = await backend("collector", tls=private.serving, script=lambda received: received.reply())
    await (await proxy(await backend(), tracing={"endpoint": collector.url})).chat()
    await eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    assert not collector.requests
