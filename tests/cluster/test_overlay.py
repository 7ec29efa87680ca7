import pytest

from llmproxy.config.store_url import parse_store_url
from tests.support.kubernetes import MANIFESTS


@pytest.mark.xdist_group("kubernetes")
def test_a_real_server_accepts_two_replicas_that_point_at_their_valkey(cluster):
    name, restricted = "manifests-replicas", {"pod-security.kubernetes.io/warn": "restricted"}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": restricted}})
    cluster.kubectl("apply", "-n", name, "--warnings-as-errors", "-k", MANIFESTS / "replicas")

    def spec(group, path):
        return cluster.request("GET", f"/{group}/namespaces/{name}/{path}")["spec"]

    proxies, valkey = (
        spec("apis/apps/v1", f"deployments/{each}") for each in ("llmproxy", "llmproxy-valkey")
    )
    assert proxies["replicas"] == 2
    [container] = proxies["template"]["spec"]["containers"]
    assert (container["command"][:2], container["args"][0]) == (["llmproxy", "serve"], "--state")
    [(host, port)] = parse_store_url(container["args"][1]).hosts
    service, labels = spec("api/v1", f"services/{host}"), valkey["template"]["metadata"]["labels"]
    assert (service["selector"], service["ports"][0]["port"]) == (labels, port)
    assert spec("api/v1", "services/llmproxy")["selector"] != labels
    [rule] = spec("apis/networking.k8s.io/v1", "networkpolicies/llmproxy-valkey")["ingress"]
    assert rule["from"][0]["podSelector"]["matchLabels"] == proxies["template"]["metadata"]["labels"]
