"""A real kube-apiserver with etcd. No controllers or kubelets run, so tests set each pod's status.

Import the `cluster` fixture into a conftest (with `noqa: F401`), and mark its tests
`@pytest.mark.xdist_group("kubernetes")`.
"""

import contextlib
import itertools
import json
import secrets
import ssl
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import trustme

from tests.support.kubernetes_mock import pod, write_kubeconfig
from tests.support.programs import free_port, require

MANIFESTS = Path(__file__).parents[2] / "config" / "kubernetes"
_CLUSTER = pytest.StashKey()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.ca = trustme.CA()
        self._token = secrets.token_hex()
        self._numbers = itertools.count()
        self.admin_config = self.kubeconfig("admin", {"token": self._token})
        tls = ssl.create_default_context(cadata=self.ca.cert_pem.bytes().decode())
        headers = {"Authorization": f"Bearer {self._token}"}
        self._admin = httpx.Client(
            base_url=self.url, verify=tls, headers=headers, trust_env=False, timeout=30
        )

    def kubeconfig(self, name, user, namespace=None):
        return write_kubeconfig(self.folder / f"{name}.kubeconfig", self.url, self.ca, user, namespace)

    def request(self, method, path, body=None):
        """As the administrator. A PATCH is a merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body)
        response = self._admin.request(method, path, content=content, headers={"Content-Type": kind})
        assert response.is_success, response.text
        return response.json()

    def kubectl(self, *arguments, stdin=None, kubeconfig=None):
        own = [f"--kubeconfig={kubeconfig or self.admin_config}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run(
            [require("kubectl"), *own, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def define(self, api_version, kind, plural, scalable=False, **names):
        """Adds a custom kind whose objects may hold anything."""
        group, version = api_version.split("/")
        scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        served = {
            "name": version,
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            "subresources": {"status": {}, "scale": scale} if scalable else {},
        }
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural, **names},
                "versions": [served],
            },
        }
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", stdin=json.dumps(definition))
        _wait(lambda: f'"{plural}"' in self._admin.get(f"/apis/{api_version}").text)
        _wait(lambda: f'"{group}"' in self._admin.get("/apis").text)

    def namespace(self):
        """A new namespace whose `kubeconfig` is a service account that has only the shipped Role."""
        name = f"test-{next(self._numbers)}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self.kubectl("create", "-n", name, "--validate=false", "-f", MANIFESTS / "base" / "rbac.yaml")
        issued = self.request(
            "POST", f"/api/v1/namespaces/{name}/serviceaccounts/llmproxy/token", {"spec": {}}
        )
        token = issued["status"]["token"]
        # The authorizer learns of a new binding a moment after it was stored.
        headers = {"Authorization": f"Bearer {token}"}
        _wait(lambda: self._admin.get(f"/api/v1/namespaces/{name}/pods", headers=headers).is_success)
        return Namespace(self, name, token, self.kubeconfig(name, {"token": token}, name))

    @contextlib.contextmanager
    def running(self):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        serving = self.ca.issue_cert("127.0.0.1")
        serving.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        serving.private_key_pem.write_to_path(self.folder / "tls.key")
        self.ca.cert_pem.write_to_path(self.folder / "ca.crt")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        etcd_flags = f"""--data-dir etcd --unsafe-no-fsync --listen-client-urls {etcd}
            --advertise-client-urls {etcd} --listen-peer-urls {peer}
            --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"""
        api_flags = f"""--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
            --secure-port {self.port} --tls-cert-file tls.crt --tls-private-key-file tls.key
            --client-ca-file ca.crt --token-auth-file tokens.csv --authorization-mode RBAC
            --service-account-key-file tls.key --service-account-signing-key-file tls.key
            --service-account-issuer {self.url} --disable-admission-plugins ServiceAccount
            --endpoint-reconciler-type none --feature-gates WatchList=false
            --service-cluster-ip-range 10.0.0.0/24"""
        with self._admin, self._run("etcd", etcd_flags), self._run("kube-apiserver", api_flags) as server:
            _wait(lambda: self._is_ready(server))
            yield self

    @contextlib.contextmanager
    def _run(self, program, flags):
        command = [require(program), *flags.split()]
        with (
            (self.folder / f"{program}.log").open("w") as log,
            subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def _is_ready(self, server):
        assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return self._admin.get("/readyz").is_success


@dataclass
class Namespace:
    cluster: Cluster
    name: str
    token: str
    kubeconfig: Path

    @property
    def pods(self):
        return f"/api/v1/namespaces/{self.name}/pods"

    def add_pod(self, name, ip="127.0.0.1", **fields):
        """Takes the keywords of `kubernetes_mock.pod`."""
        wanted = pod(name, ip, **fields)
        self.cluster.request("POST", self.pods, wanted)
        self.cluster.request("PATCH", f"{self.pods}/{name}/status", {"status": wanted["status"]})

    def set_ready(self, name, ready):
        conditions = pod(name, ready=ready)["status"]["conditions"]
        self.cluster.request("PATCH", f"{self.pods}/{name}/status", {"status": {"conditions": conditions}})

    def delete_pod(self, name, grace=0):
        """With a grace period, a pod that has a node stays Terminating."""
        self.cluster.request("DELETE", f"{self.pods}/{name}?gracePeriodSeconds={grace}")

    def add_workload(self, resource, name, replicas=0):
        """Creates one of "deployments" or "statefulsets", and gives the path of its scale subresource."""
        template = {"metadata": {"labels": {"app": name}}, "spec": pod(name)["spec"]}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        path = f"/apis/apps/v1/namespaces/{self.name}/{resource}"
        self.cluster.request("POST", path, {"metadata": {"name": name}, "spec": spec})
        return f"{path}/{name}/scale"

    def add_leader_worker_set(self, name, replicas=0):
        """The kind has the names and the scale paths of the real one. Gives the path of its scale."""
        version = "leaderworkerset.x-k8s.io/v1"
        self.cluster.define(version, "LeaderWorkerSet", "leaderworkersets", scalable=True, shortNames=["lws"])
        path = f"/apis/{version}/namespaces/{self.name}/leaderworkersets"
        body = {"apiVersion": version, "kind": "LeaderWorkerSet", "metadata": {"name": name}}
        self.cluster.request("POST", path, {**body, "spec": {"replicas": replicas}})
        return f"{path}/{name}/scale"


def _wait(check, timeout=100):
    deadline = time.monotonic() + timeout
    while not check():
        assert time.monotonic() < deadline, "the Kubernetes API did not become ready"
        time.sleep(0.1)


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    # pytest makes a separate fixture for each module that imports this one; the stash lets them share.
    if _CLUSTER not in request.config.stash:
        for program in ("etcd", "kube-apiserver", "kubectl"):
            require(program)
        stack = contextlib.ExitStack()
        request.config.add_cleanup(stack.close)
        running = Cluster(tmp_path_factory.mktemp("kubernetes")).running()
        request.config.stash[_CLUSTER] = stack.enter_context(running)
    return request.config.stash[_CLUSTER]
