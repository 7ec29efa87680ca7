"""The chart: linted, rendered, read by the proxy, and installed on a real API server."""

import argparse
import re
import subprocess

import psutil
import pytest
import yaml

from llmproxy import __version__
from llmproxy.app.plan import load_plan
from llmproxy.cli import serve as serve_command
from llmproxy.cli.options import config_source
from tests.support.helm import CHART, HelmError
from tests.support.programs import free_port, require
from tests.support.waiting import eventually

EVERYTHING = {
    "image": {"repository": "registry.test/llmproxy", "digest": f"sha256:{'0' * 64}"},
    "imagePullSecrets": [{"name": "registry"}],
    "replicaCount": 2,
    "workers": "auto",
    "resources": {"limits": {"cpu": 2}},
    "config": {"models": {"m": {"pool": "default"}}, "topology": {"hostname": "${NODE_NAME}"}},
    "secrets": {name: {"name": "keys"} for name in ("apiKey", "backendKey", "adminKey", "valkeyPassword")},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "gateway"}],
    "envFrom": [{"secretRef": {"name": "more"}}],
    "extraArgs": ["--log-format", "json"],
    "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
    "admin": {"service": {"enabled": True}},
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "hosts": ["*.llm.test"],
        "tls": [{"hosts": ["*.llm.test"], "secretName": "tls"}],
    },
    "rbac": {"scale": True, "extraRules": [{"apiGroups": ["a.test"], "resources": ["b"], "verbs": ["get"]}]},
    "podLabels": {"team": "a"},
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"gpu": "false"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "priorityClassName": "system-cluster-critical",
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "valkey": {"enabled": True, "nodeSelector": {"gpu": "false"}},
    "keda": {"enabled": True, "authenticationRef": {"name": "a"}, "metadata": {"authModes": "bearer"}},
}
PAGE = (CHART.parents[1] / "docs" / "helm.md").read_text()
DOCUMENTED = re.findall(r"```yaml\n(# values\.yaml\n.*?)```", PAGE, re.DOTALL)


def container_of(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def environment_of(container):
    """Does the kubelet's work. The value of a Secret's key is made from the key's name."""
    environ = {}
    for variable in container["env"]:
        if "value" in variable:
            value = re.sub(r"\$\((\w+)\)", lambda match: environ[match[1]], variable["value"])
        elif secret := variable["valueFrom"].get("secretKeyRef"):
            value = "redis://own:6379" if secret["key"] == "state-url" else f"the-{secret['key']}"
        else:
            value = "node-1"
        environ[variable["name"]] = value
    return environ


def config_of(objects, folder):
    """Reads the config as `llmproxy serve` would in the pod."""
    container = container_of(objects["Deployment", "llmproxy"])
    environ = environment_of(container)
    (name, text), *_ = objects["ConfigMap", "llmproxy"]["data"].items()
    assert environ["LLMPROXY_CONFIG"] == f"{container['volumeMounts'][0]['mountPath']}/{name}"
    (folder / name).write_bytes(text.encode())
    parser = argparse.ArgumentParser()
    serve_command.add_arguments(parser)
    flags = parser.parse_args(container.get("args", []))
    return load_plan(config_source(flags, {**environ, "LLMPROXY_CONFIG": str(folder / name)})).config


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_lint(helm, values):
    assert "0 chart(s) failed" in helm.run("lint", "--strict", CHART, values=values)


def test_the_defaults_give_one_proxy_that_may_only_read_pods(helm, tmp_path):
    objects = helm.render()
    kinds = {"ConfigMap", "Deployment", "Role", "RoleBinding", "Service", "ServiceAccount"}
    assert {kind for kind, _ in objects} == kinds
    assert [rule["resources"] for rule in objects["Role", "llmproxy"]["rules"]] == [["pods"]]
    assert container_of(objects["Deployment", "llmproxy"])["image"].endswith(f":{__version__}")
    config = config_of(objects, tmp_path)
    assert (str(config.listen), str(config.admin.listen)) == ("0.0.0.0:8080", "127.0.0.1:8081")
    pod = objects["Deployment", "llmproxy"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > config.timeouts.drain + 5


def test_values_are_taken_as_they_are_typed(helm, tmp_path):
    values = {
        "image": {"tag": 1234567},
        "replicaCount": "2",
        "backends": {"ports": ["8000"]},
        "podAnnotations": {"scrape": True},
        "podLabels": None,
        "env": [{"name": "THREADS", "value": 4}],
        "service": {"type": "NodePort", "nodePort": 30080},
        "keda": {"enabled": True, "threshold": "0.5"},
    }
    objects = helm.render(values)
    deployment = objects["Deployment", "llmproxy"]
    assert deployment["spec"]["replicas"] == 2
    assert deployment["spec"]["template"]["metadata"]["annotations"]["scrape"] == "true"
    assert container_of(deployment)["image"].endswith(":1234567")
    assert environment_of(container_of(deployment))["THREADS"] == "4"
    assert objects["Service", "llmproxy"]["spec"]["ports"][0]["nodePort"] == 30080
    assert list(config_of(objects, tmp_path).pools) == ["default"]


@pytest.mark.parametrize("values", [{"secrets": {"backendKey": {"name": "k"}}}, {"keda": {"enabled": True}}])
def test_values_for_the_pool_default_are_refused_without_that_pool(helm, values):
    config = {"pools": {"llama": {"discovery": [{"type": "api"}]}}}
    with pytest.raises(HelmError, match="the pool `default`"):
        helm.render({"config": config, **values})


def test_secrets_and_the_store_reach_the_config(helm, tmp_path):
    objects = helm.render({**EVERYTHING, "listen": {"host": "::", "port": 9000}})
    config = config_of(objects, tmp_path)
    secrets = config.auth.keys[0].key, config.pools["default"].api_key, config.admin.key, config.state.url
    assert [secret.get_secret_value() for secret in secrets] == [
        "the-api-key",
        "the-backend-key",
        "the-admin-key",
        "redis://:the-password@llmproxy-valkey:6379",
    ]
    assert (str(config.listen), str(config.admin.listen)) == ("[::]:9000", "[::]:8081")
    assert config.topology.hostname == "node-1"
    assert config.pools["default"].pre_schedule["type"] == "scale-from-zero"
    assert config.log.format == "json"
    assert environment_of(container_of(objects["Deployment", "llmproxy"]))["LLMPROXY_WORKERS"] == "auto"


@pytest.mark.parametrize("values", DOCUMENTED, ids=range(len(DOCUMENTED)))
def test_the_documented_values_give_a_config_that_loads(helm, tmp_path, values):
    assert config_of(helm.render(values), tmp_path).pools


def test_own_pools_replace_the_default_and_large_numbers_stay_whole(helm, tmp_path):
    values = """
    config:
      auth: {keys: [{name: a, key: "{{ b }}", tokens_per_day: 50000000000}]}
      pools: {own: {discovery: [{type: static, endpoints: ["gpu:8000"]}]}}
    """
    config = config_of(helm.render(values), tmp_path)
    assert list(config.pools) == ["own"]
    key = config.auth.keys[0]
    assert (key.key.get_secret_value(), key.tokens_per_day) == ("{{ b }}", 50_000_000_000)


def test_a_file_is_used_as_it_was_saved(helm, tmp_path):
    pool = '{discovery: [{type: static, endpoints: ["gpu:8000"]}]}'
    (tmp_path / "own.yaml").write_bytes(f"\ufeffpools:\r\n  z: {pool}\r\n  a: {pool}  # é\r\n".encode())
    objects = helm.render(None, "--set-file", f"configText={tmp_path / 'own.yaml'}")
    assert list(config_of(objects, tmp_path).pools) == ["z", "a"]


def test_a_new_config_restarts_the_pods_unless_that_is_turned_off(helm):
    def pod(level, **values):
        objects = helm.render({"config": {"log": {"level": level}}, **values})
        return objects["Deployment", "llmproxy"]["spec"]["template"]

    assert pod("info") != pod("debug")
    assert pod("info", restartOnConfigChange=False) == pod("debug", restartOnConfigChange=False)


def test_an_existing_config_map_is_mounted(helm):
    objects = helm.render({"existingConfigMap": "own"})
    assert ("ConfigMap", "llmproxy") not in objects
    volumes = objects["Deployment", "llmproxy"]["spec"]["template"]["spec"]["volumes"]
    assert volumes[0]["configMap"] == {"name": "own"}


def test_persistence_puts_the_data_folder_on_a_claim_that_one_pod_can_write(helm):
    objects = helm.render({"persistence": {"enabled": True}})
    deployment = objects["Deployment", "llmproxy"]
    pod, container = deployment["spec"]["template"]["spec"], container_of(deployment)
    folder = f"{environment_of(container)['XDG_STATE_HOME']}/llmproxy"
    [mounted] = [each["name"] for each in container["volumeMounts"] if each["mountPath"] == folder]
    [claim] = [each["persistentVolumeClaim"] for each in pod["volumes"] if each["name"] == mounted]
    assert ("PersistentVolumeClaim", claim["claimName"]) in objects
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    without = container_of(helm.render({})["Deployment", "llmproxy"])
    assert environment_of(without).keys() - environment_of(container).keys() == {"LLMPROXY_TEMPORARY_DATA"}
    with pytest.raises(HelmError, match="for one pod"):
        helm.render({"persistence": {"enabled": True}, "replicaCount": 2})


def test_each_selector_picks_only_its_own(helm):
    objects = helm.render(EVERYTHING)

    def picked(selector, kind):
        def labels(each):
            return (each["spec"]["template"] if kind == "Deployment" else each)["metadata"]["labels"]

        found = [each for key, each in objects.items() if key[0] == kind]
        return [each["metadata"]["name"] for each in found if selector.items() <= labels(each).items()]

    for service, pods in (("", ""), ("-admin", ""), ("-valkey", "-valkey")):
        selector = objects["Service", f"llmproxy{service}"]["spec"]["selector"]
        assert picked(selector, "Deployment") == [f"llmproxy{pods}"]
    for kind, target in (("PodDisruptionBudget", "Deployment"), ("ServiceMonitor", "Service")):
        assert picked(objects[kind, "llmproxy"]["spec"]["selector"]["matchLabels"], target) == ["llmproxy"]
    policy = objects["NetworkPolicy", "llmproxy-valkey"]["spec"]
    assert picked(policy["podSelector"]["matchLabels"], "Deployment") == ["llmproxy-valkey"]
    assert picked(policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"], "Deployment") == ["llmproxy"]


def test_the_service_monitor_sends_the_admin_key_if_there_is_one(helm):
    def authorization(secrets, **endpoint):
        values = {"serviceMonitor": {"enabled": True, "endpoint": endpoint}, "secrets": secrets}
        return helm.render(values)["ServiceMonitor", "llmproxy"]["spec"]["endpoints"][0].get("authorization")

    with_key = {"adminKey": {"name": "keys"}}
    assert authorization(with_key) == {"credentials": {"name": "keys", "key": "admin-key"}}
    assert authorization({}) is None
    assert authorization(with_key, basicAuth={"username": {"name": "own", "key": "user"}}) is None


def test_a_keda_target_overrides_the_defaults_even_with_zero(helm):
    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "name": "big"}
    targets = [{"pool": "a", "name": "small"}, {"pool": "b", **kind, "minReplicaCount": 0, "threshold": 8}]
    keda = {"enabled": True, "minReplicaCount": 1, "targets": targets}
    objects = helm.render({"keda": keda, "serviceMonitor": {"enabled": True}, "existingConfigMap": "mine"})
    small, big = (objects["ScaledObject", name]["spec"] for name in ("small", "big"))
    assert (small["minReplicaCount"], big["minReplicaCount"], big["scaleTargetRef"]) == (1, 0, kind)
    trigger = big["triggers"][0]["metadata"]
    assert trigger["threshold"] == "8"
    assert set(re.findall(r"{(.*?)}", trigger["query"])) == {'namespace="llm",pool="b",service="llmproxy"'}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicas": 2}, "replicas"),
        ({"workers": "many"}, "workers"),
        ({"workers": 0}, "workers"),
        ({"admin": {"service": {"enabled": True}}}, "secrets.adminKey.name"),
        ({"valkey": {"enabled": True}, "secrets": {"stateUrl": {"name": "a"}}}, "each give a store"),
        ({"config": {"log": {}}, "existingConfigMap": "a"}, "only one of config"),
        ({"serviceAccount": {"create": False}}, "set serviceAccount.name"),
    ],
)
def test_bad_values_name_the_cause(helm, values, message):
    with pytest.raises(HelmError, match=message):
        helm.render(values)


async def test_valkey_starts_with_its_arguments_and_wants_its_password(helm, tmp_path):
    container = container_of(helm.render(EVERYTHING)["Deployment", "llmproxy-valkey"])
    password = environment_of(container)["VALKEY_PASSWORD"]
    arguments = [each.replace("$(VALKEY_PASSWORD)", password) for each in container["args"]]
    port = str(free_port())
    command = [require(*container["command"]), *arguments, "--bind", "127.0.0.1", "--port", port]

    def ping(*flags):
        probe = [*container["livenessProbe"]["exec"]["command"]]
        probe[1:1] = ["-p", port, *flags]
        return subprocess.run(probe, capture_output=True, text=True, check=False)

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            await eventually(lambda: "PONG" in ping("-a", password).stdout)
            probed = ping()
            assert "NOAUTH" in probed.stdout + probed.stderr and probed.returncode == 0
        finally:
            server.kill()


def new_namespace(cluster, name):
    restricted = {"pod-security.kubernetes.io/warn": "restricted"}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": restricted}})
    return name


@pytest.mark.xdist_group("kubernetes")
def test_a_real_server_takes_an_install_and_upgrades_to_everything_and_back(cluster, helm):
    cluster.define("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors")
    cluster.define("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
    namespace = new_namespace(cluster, "chart")
    release = "a" * 53  # Helm allows none longer.
    where = ["--namespace", namespace, "--kubeconfig", cluster.admin_config]
    notes = helm.run("install", release, CHART, *where)
    assert "image.repository is a placeholder" in notes and "anyone who can reach" in notes
    assert "WARNING" not in helm.run("upgrade", release, CHART, *where, values=EVERYTHING)

    # kubectl, unlike helm, fails on an unknown field and on a breach of the restricted Pod Security level.
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    renamed = helm.run("template", "other", CHART, "--namespace", namespace, values=EVERYTHING)
    cluster.kubectl("apply", "--server-side", "--force-conflicts", *strictly, "-f", "-", stdin=renamed)

    manifest = helm.run("template", release, CHART, "--namespace", namespace, values=EVERYTHING)
    listed = ["get", "--ignore-not-found", "-o", "name", "-f", "-"]
    count = len([each for each in yaml.safe_load_all(manifest) if each])
    assert len(cluster.kubectl(*listed, stdin=manifest).split()) == count
    helm.run("upgrade", release, CHART, *where, "--reset-values")
    assert len(cluster.kubectl(*listed, stdin=manifest).split()) == 6


@pytest.mark.xdist_group("kubernetes")
async def test_the_pods_command_serves_from_another_namespace_under_the_charts_account(
    cluster, helm, backend, serve, tmp_path
):
    models, vllm = cluster.namespace(), await backend(api_key="the-backend-key")
    models.add_pod("vllm-0")
    namespace = new_namespace(cluster, "gateway")
    values = {
        "backends": {"namespace": models.name, "ports": [vllm.port]},
        "secrets": {"apiKey": {"name": "keys"}, "backendKey": {"name": "keys"}},
        "listen": {"host": "127.0.0.1"},
        "admin": {"port": free_port()},
        "workers": 2,
    }
    where = ["--namespace", namespace, "--kubeconfig", cluster.admin_config]
    helm.run("install", "llmproxy", CHART, *where, values=values)

    deployment = cluster.request("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/llmproxy")
    pod, container = deployment["spec"]["template"]["spec"], container_of(deployment)
    core = f"/api/v1/namespaces/{namespace}"
    files = cluster.request("GET", f"{core}/configmaps/{pod['volumes'][0]['configMap']['name']}")["data"]
    (tmp_path / "llmproxy.yaml").write_text(files["llmproxy.yaml"])
    issued = cluster.request(
        "POST", f"{core}/serviceaccounts/{pod['serviceAccountName']}/token", {"spec": {}}
    )
    environ = environment_of(container) | {
        "LLMPROXY_CONFIG": str(tmp_path / "llmproxy.yaml"),
        "KUBECONFIG": str(cluster.kubeconfig("chart", {"token": issued["status"]["token"]}, namespace)),
    }
    assert container["command"] == ["llmproxy", "serve"]
    running = await serve(env=environ)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert (await running.http.get(container[probe]["httpGet"]["path"])).status == 200
    await running.until_metric("llmproxy_ready_endpoints", 1)
    assert len(psutil.Process(running.process.pid).children()) >= values["workers"]
    assert (await running.chat()).status == 401
    assert await running.served_by(headers={"Authorization": "Bearer the-api-key"}) == "vllm-0"
