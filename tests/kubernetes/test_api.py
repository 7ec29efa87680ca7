import asyncio
import json
import os
import ssl
import sys
import time

import pytest
import trustme

from llmproxy.kubernetes import api, credentials
from llmproxy.kubernetes.api import KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from tests.support.kubernetes_mock import encoded, mock_kubernetes, pod, write_kubeconfig
from tests.support.programs import free_port
from tests.support.waiting import eventually

PODS = "/api/v1/namespaces/llm/pods"
EXEC_VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
async def mock():
    async with mock_kubernetes() as mock:
        yield mock


@pytest.fixture
def config(mock, tmp_path):
    def write(user=None, **cluster):
        return write_kubeconfig(tmp_path / "config", mock.url, mock.ca, user or {"token": "first"}, **cluster)

    return write


def plugin(code, **keys):
    return {"exec": {"apiVersion": EXEC_VERSION, "command": sys.executable, "args": ["-c", code], **keys}}


def tokens(mock):
    return [each.headers["Authorization"].removeprefix("Bearer ") for each in mock.requests]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_in_cluster_with_a_token_that_rotates(tmp_path, monkeypatch, host):
    try:
        free_port(host)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with mock_kubernetes(host) as mock:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(mock.port))
        client = KubernetesApi()
        with pytest.raises(KubernetesError, match="automountServiceAccountToken"):
            await client.get(PODS)
        mock.ca.cert_pem.write_to_path(tmp_path / "ca.crt")
        (tmp_path / "namespace").write_text("llm")
        for mock.token in ("first", "second"):
            (tmp_path / "token").write_text(f"{mock.token}\n")
            await client.get(PODS)
        assert tokens(mock) == ["first", "first", "second"]
        assert await client.namespace() == "llm"


async def test_a_token_file_is_read_again_before_it_is_refused(mock, config, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "REREAD_AFTER", 0)
    client = KubernetesApi(config({"tokenFile": "beside"}))
    for mock.token in ("first", "second"):
        (tmp_path / "beside").write_text(mock.token)
        await client.get(PODS)
    assert tokens(mock) == ["first", "second"]


async def test_merges_the_files_of_the_environment(config, tmp_path, monkeypatch):
    (tmp_path / "extra").write_text(
        "contexts: [{name: b, context: {cluster: test, user: test, namespace: two}}]"
    )
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "absent", tmp_path / "extra", config()]))
    )
    assert await KubernetesApi().namespace() == "default"
    assert await KubernetesApi(context="b").namespace() == "two"
    with pytest.raises(KubernetesError, match="no context 'c'; it has: b, test"):
        await KubernetesApi(context="c").namespace()


async def test_falls_back_to_the_home_folder(config, tmp_path):
    with pytest.raises(KubernetesError, match="no kubeconfig at"):
        await KubernetesApi().get(PODS)
    (tmp_path / ".kube").mkdir()
    config().rename(tmp_path / ".kube" / "config")
    assert (await KubernetesApi().get(PODS))["items"] == []


@pytest.mark.parametrize(("expiry", "runs"), [("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2)])
async def test_an_exec_plugin_runs_again_only_after_expiry(config, tmp_path, expiry, runs):
    reply = json.dumps({"status": {"token": "first", "expirationTimestamp": expiry}})
    log = "print(os.environ['KUBERNETES_EXEC_INFO'], file=open(os.environ['LOG'], 'a'))"
    code = f"import os; {log}; print({reply!r})"
    client = KubernetesApi(config(plugin(code, env=[{"name": "LOG", "value": str(tmp_path / "log")}])))
    await client.get(PODS)
    await client.get(PODS)
    seen = [json.loads(line)["spec"] for line in (tmp_path / "log").read_text().splitlines()]
    assert seen == [{"interactive": False}] * runs


async def test_an_exec_plugin_that_hangs_is_ended(config, monkeypatch):
    monkeypatch.setattr(credentials, "EXEC_TIMEOUT", 0.1)
    with pytest.raises(KubernetesError, match="wait for a login"):
        await KubernetesApi(config(plugin("import time; time.sleep(600)"))).get(PODS)


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"token": "hunter2"}, "401.*wrong or has expired"),
        ({"token": "hunter2\nx"}, "no HTTP header"),
        ({"token": ["hunter2"]}, "the user 'test': token"),
        ({"tokenFile": "absent"}, "No such file.*absent"),
        ({"client-certificate-data": "aHVudGVyMg=="}, "damaged"),
        ({"auth-provider": {"name": "oidc"}}, "has `auth-provider`"),
        (plugin("raise SystemExit('log in first')"), "exited with 1: log in first"),
        (plugin("print('hunter2')"), "did not print an ExecCredential"),
        (plugin("", command="./absent"), "install it"),
    ],
)
async def test_bad_users_name_the_cause_and_no_secret(config, user, message):
    with pytest.raises(KubernetesError, match=message) as caught:
        await KubernetesApi(config(user)).get(PODS)
    assert "hunter2" not in str(caught.value)


async def test_a_broken_kubeconfig_is_not_quoted(tmp_path):
    (tmp_path / "config").write_text("users:\n- token: hunter2: x")
    with pytest.raises(KubernetesError, match="line 2") as caught:
        await KubernetesApi(tmp_path / "config").get(PODS)
    assert "hunter2" not in str(caught.value)


async def test_checks_the_certificate_of_the_server(mock, config):
    stranger = {"certificate-authority-data": encoded(trustme.CA().cert_pem)}
    for cluster in (stranger, {"tls-server-name": "other.test"}):
        with pytest.raises(KubernetesError, match="CERTIFICATE_VERIFY_FAILED"):
            await KubernetesApi(config(**cluster)).get(PODS)
    assert not mock.requests
    for cluster in ({**stranger, "insecure-skip-tls-verify": True}, {"tls-server-name": "api.test"}):
        await KubernetesApi(config(**cluster)).get(PODS)


async def test_a_server_that_is_down_is_named(config):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(KubernetesError, match=f"{address} failed"):
        await KubernetesApi(config(server=f"https://{address}")).get(PODS)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_request_is_repeated_no_sooner_than_the_server_asks(mock, config, status):
    times = []

    def refuse_the_first(query):
        times.append(time.monotonic())
        return status if len(times) == 1 else None

    mock.refuse, mock.retry_after = refuse_the_first, "1"
    assert (await KubernetesApi(config()).get(PODS))["items"] == []
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("status", "header", "requests", "retry_after"),
    [
        pytest.param(429, "0", 11, 0, id="ten retries at most"),
        pytest.param(429, "60", 1, 60, id="a long wait is left to the caller"),
        pytest.param(429, "9" * 400, 1, api.MAX_RETRY_AFTER, id="an absurd wait is cut"),
        pytest.param(429, None, 1, 0, id="no header"),
        pytest.param(429, "-1", 1, 0, id="no number of seconds"),
        pytest.param(403, "0", 1, 0, id="not a status that waits"),
    ],
)
async def test_retries_are_bounded(mock, config, status, header, requests, retry_after):
    mock.refuse, mock.retry_after = lambda query: status, header
    with pytest.raises(KubernetesError, match=str(status)) as caught:
        await KubernetesApi(config()).get(PODS)
    assert (len(mock.requests), caught.value.retry_after) == (requests, retry_after)


async def test_a_reply_is_bounded(mock, config, monkeypatch):
    monkeypatch.setattr(api, "MAX_OBJECT_BYTES", 100)
    mock.pods = [pod("a")]
    with pytest.raises(KubernetesError, match="more than 100 bytes"):
        await KubernetesApi(config()).get(PODS)


@pytest.mark.xdist_group("kubernetes")
async def test_a_real_server_accepts_a_client_certificate(cluster):
    leaf = cluster.ca.issue_cert("client.test", common_name="alice")
    user = {
        "client-certificate-data": encoded(leaf.cert_chain_pems[0]),
        "client-key-data": encoded(leaf.private_key_pem),
    }
    with pytest.raises(KubernetesError, match=r'403.*User "alice" cannot list.*RBAC'):
        await KubernetesApi(cluster.kubeconfig("alice", user)).get(PODS)


@pytest.mark.xdist_group("kubernetes")
async def test_the_shipped_role_allows_scaling_and_no_more(cluster):
    namespace = cluster.namespace()
    client = KubernetesApi(namespace.kubeconfig)
    for resource in ("deployments", "statefulsets"):
        scale = namespace.add_workload(resource, "vllm")
        await client.patch(scale, {"spec": {"replicas": 2}})
        assert (await client.get(scale))["spec"] == {"replicas": 2}
        with pytest.raises(KubernetesError) as caught:
            await client.patch(scale.removesuffix("/scale"), {"spec": {"replicas": 3}})
        assert caught.value.status == 403


@pytest.mark.xdist_group("kubernetes")
@pytest.mark.parametrize(
    "keys",
    [
        "exec",
        "token exec",
        "token broken-exec",
        "tokenFile exec",
        "certificate exec",
        "certificate token",
        "token tokenFile",
        "token missing-tokenFile",
    ],
)
async def test_of_several_credentials_the_same_one_counts_as_for_kubectl(cluster, tmp_path, keys):
    def token_of(account):
        accounts = "/api/v1/namespaces/default/serviceaccounts"
        name = cluster.request("POST", accounts, {"metadata": {"generateName": f"{account}-"}})["metadata"]
        return cluster.request("POST", f"{accounts}/{name['name']}/token", {"spec": {}})["status"]["token"]

    (tmp_path / "token").write_text(token_of("file"))
    leaf = cluster.ca.issue_cert("client.test", common_name="certificate")
    issued = {"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": {"token": token_of("exec")}}
    parts = {
        "token": {"token": token_of("inline")},
        "tokenFile": {"tokenFile": str(tmp_path / "token")},
        "missing-tokenFile": {"tokenFile": str(tmp_path / "absent")},
        "exec": plugin(f"print({json.dumps(issued)!r})", interactiveMode="Never"),
        "broken-exec": plugin("exit(1)", interactiveMode="Never"),
        "certificate": {
            "client-certificate-data": encoded(leaf.cert_chain_pems[0]),
            "client-key-data": encoded(leaf.private_key_pem),
        },
    }
    user = {name: value for key in keys.split() for name, value in parts[key].items()}
    path = cluster.kubeconfig("several", user)
    name = cluster.kubectl("auth", "whoami", "-o", "jsonpath={.status.userInfo.username}", kubeconfig=path)
    with pytest.raises(KubernetesError, match=f'User "{name}" cannot list'):
        await KubernetesApi(path).get(PODS)


@pytest.mark.xdist_group("kubernetes")
async def test_an_exec_plugin_is_told_the_same_of_its_cluster_as_by_kubectl(cluster, tmp_path):
    token = cluster.namespace().token
    issued = json.dumps({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": {"token": token}})
    log = f"print(os.environ['KUBERNETES_EXEC_INFO'].strip(), file=open({str(tmp_path / 'log')!r}, 'a'))"
    user = plugin(f"import os; {log}; print({issued!r})", provideClusterInfo=True, interactiveMode="Never")
    details = {
        "tls-server-name": "127.0.0.1",
        "extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}],
    }
    path = write_kubeconfig(tmp_path / "config", cluster.url, cluster.ca, user, **details)
    cluster.kubectl("get", "--raw", "/version", kubeconfig=path)
    await KubernetesApi(path).get("/version")
    by_kubectl, by_us = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert by_us == by_kubectl


@pytest.mark.xdist_group("kubernetes")
async def test_a_request_outlasts_a_real_servers_throttling(cluster, monkeypatch):
    namespace = cluster.namespace()
    flow_control = "/apis/flowcontrol.apiserver.k8s.io/v1"
    no_seats = {
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    }
    level = {"metadata": {"name": "no-seats"}, "spec": {"type": "Limited", "limited": no_seats}}
    cluster.request("POST", f"{flow_control}/prioritylevelconfigurations", level)
    account = {"kind": "ServiceAccount", "serviceAccount": {"namespace": namespace.name, "name": "llmproxy"}}
    everything = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    rules = [{"subjects": [account], "resourceRules": [everything]}]
    spec = {"priorityLevelConfiguration": {"name": "no-seats"}, "matchingPrecedence": 100, "rules": rules}
    cluster.request("POST", f"{flow_control}/flowschemas", {"metadata": {"name": "throttled"}, "spec": spec})
    client = KubernetesApi(namespace.kubeconfig)
    scale = namespace.add_workload("deployments", "vllm")
    tls = ssl.create_default_context(cadata=cluster.ca.cert_pem.bytes().decode())
    unfinished = []

    async def refusal():
        # Even such a level runs one request at a time, so one whose body never comes takes that place.
        _, writer = await asyncio.open_connection("127.0.0.1", cluster.port, ssl=tls)
        head = f"PATCH {scale} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {namespace.token}\r\n"
        writer.write(
            f"{head}Content-Type: application/merge-patch+json\r\nContent-Length: 2\r\n\r\n".encode()
        )
        unfinished.append(writer)
        try:
            await client.get(namespace.pods)
        except KubernetesError as error:
            return error

    with monkeypatch.context() as impatient:
        impatient.setattr(api, "MAX_RETRY_WAIT", 0)
        error = await eventually(refusal)
    assert error.status == 429 and error.retry_after >= 1
    listing = asyncio.create_task(client.get(namespace.pods))
    done, _ = await asyncio.wait([listing], timeout=0.5)
    assert not done
    for writer in unfinished:
        writer.close()
    assert (await listing)["items"] == []
