"""The activator finds any kind that has `scale`, on a real API server."""

import pytest

from llmproxy.kubernetes.api import KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.kubernetes.kinds import find_scalable
from llmproxy.scale_from_zero.activators.contract import ActivationError
from llmproxy.scale_from_zero.activators.kubernetes import KubernetesActivator
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.fixture(scope="module")
def namespace(cluster):
    namespace = cluster.namespace()
    namespace.add_leader_worker_set("vllm")
    for group in ("one", "two"):
        cluster.define(f"{group}.example.com/v1beta1", "Colony", "colonies", scalable=True)
    cluster.define("one.example.com/v1beta1", "StatefulSet", "statefulsets", scalable=True)
    return namespace


@pytest.mark.parametrize(
    ("kind", "api_version", "found"),
    [
        ("LeaderWorkerSet", None, ("leaderworkerset.x-k8s.io/v1", "leaderworkersets")),
        ("lws", None, ("leaderworkerset.x-k8s.io/v1", "leaderworkersets")),
        ("ReplicationController", None, ("v1", "replicationcontrollers")),
        ("Colony", "two.example.com/v1beta1", ("two.example.com/v1beta1", "colonies")),
        ("StatefulSet", None, ("apps/v1", "statefulsets")),
        ("StatefulSet", "one.example.com/v1beta1", ("one.example.com/v1beta1", "statefulsets")),
    ],
)
async def test_a_kind_is_found(namespace, kind, api_version, found):
    assert await find_scalable(KubernetesApi(namespace.kubeconfig), kind, api_version) == found


async def test_a_group_that_cannot_be_read_hides_no_other(namespace):
    class OneGroupDown(KubernetesApi):
        async def get(self, path, query=None):
            if path.startswith("/apis/one.example.com"):
                raise KubernetesError("it is down", 503)
            return await super().get(path, query)

    api = OneGroupDown(namespace.kubeconfig)
    assert (await find_scalable(api, "lws", None)).plural == "leaderworkersets"
    with pytest.raises(KubernetesError, match=r"no kind Absent.*it is down") as caught:
        await find_scalable(api, "Absent", None)
    assert caught.value.status == 503


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "Deploymnet"}, "has no kind Deploymnet"),
        ({"kind": "lws", "api_version": "leaderworkerset.x-k8s.io/v9"}, "v9 has no kind lws"),
        ({"kind": "DaemonSet"}, "no `scale` subresource"),
        ({"kind": "Colony"}, "`api_version` to one.example.com/v1beta1 or two.example.com/v1beta1"),
        ({"kind": "ReplicaSet"}, "`get` and `patch` on replicasets/scale in the API group 'apps'"),
        ({"kind": "lws", "name": "absent"}, "not found; check the activator's `kind`, `name`"),
    ],
)
async def test_the_check_names_the_cause_and_the_cure(namespace, keys, message):
    activator = KubernetesActivator(**{"name": "vllm", **keys}, kubeconfig=namespace.kubeconfig)
    with pytest.raises(ActivationError, match=message):
        await activator.check(None)


async def test_the_check_changes_nothing_and_finds_a_role_that_cannot_patch(cluster):
    namespace = cluster.namespace()
    scale = namespace.add_workload("deployments", "vllm")
    before = cluster.request("GET", scale)
    activator = KubernetesActivator(name="vllm", kubeconfig=namespace.kubeconfig)
    await activator.check(None)
    assert cluster.request("GET", scale) == before

    rules = [{"apiGroups": ["apps"], "resources": ["deployments/scale"], "verbs": ["get"]}]
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/roles/llmproxy"
    cluster.request("PATCH", role, {"rules": rules})

    async def refusal():
        try:
            await activator.check(None)
        except ActivationError as error:
            return str(error)

    assert "cannot patch" in await eventually(refusal)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"kind": "apps/Deployment"}, "not a kind"), ({"api_version": "example.com"}, "not an API version")],
)
def test_bad_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        KubernetesActivator(name="vllm", **keys)
