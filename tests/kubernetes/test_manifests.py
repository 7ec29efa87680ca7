import pytest
import yaml

from llmproxy.discovery.kubernetes import KubernetesDiscovery
from tests.support.kubernetes import MANIFESTS


@pytest.mark.xdist_group("kubernetes")
@pytest.mark.parametrize(("folder", "custom"), [("base", []), ("keda", ["ScaledObject"])])
def test_a_real_server_accepts_the_built_in_kinds(cluster, folder, custom):
    name = f"manifests-{folder}"
    restricted = {"pod-security.kubernetes.io/warn": "restricted"}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": restricted}})
    objects = {
        each["kind"]: each for each in yaml.safe_load_all(cluster.kubectl("kustomize", MANIFESTS / folder))
    }
    for kind in custom:
        del objects[kind]
    manifest = yaml.safe_dump_all(objects.values())
    cluster.kubectl("apply", "-n", name, "--warnings-as-errors", "-f", "-", stdin=manifest)

    template = cluster.request("GET", f"/apis/apps/v1/namespaces/{name}/deployments/llmproxy")["spec"][
        "template"
    ]
    assert objects["Service"]["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    mounted = template["spec"]["volumes"][0]["configMap"]["name"]
    files = cluster.request("GET", f"/api/v1/namespaces/{name}/configmaps/{mounted}")["data"]
    config = yaml.safe_load(files["llmproxy.yaml"])
    assert config["listen"].endswith(f":{template['spec']['containers'][0]['ports'][0]['containerPort']}")
    [source] = config["pools"]["default"]["discovery"]
    assert source.pop("type") == "kubernetes"
    KubernetesDiscovery(**source)
