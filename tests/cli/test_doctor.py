"""`llmproxy doctor` against sound and broken setups."""

import json
import re
import subprocess

import aiohttp
import pytest
import zmq

from llmproxy.app.doctor import discovery
from llmproxy.fleet.problems import problems_of
from tests.admin.conftest import llmproxy  # noqa: F401
from tests.gateway.wire import hanging, replying
from tests.support import llamacpp
from tests.support.backend import vllm_metrics
from tests.support.dns import mock_dns
from tests.support.kubernetes import cluster  # noqa: F401
from tests.support.programs import free_port
from tests.support.proxy import pool_of
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually

BARE = {"health": 404, "models": 404, "metrics": 404}


class Report:
    def __init__(self, code, text):
        self.code, self.text = code, text
        self.lines = re.findall(r"^(ok|warning|fault) +(.*?): (.*)$", text, re.MULTILINE)

    def on(self, subject):
        """Gives the one line about the subject, as `level: text`."""
        [line] = [f"{level}: {text}" for level, about, text in self.lines if subject in about]
        return line


@pytest.fixture
def doctor(llmproxy, config_file):  # noqa: F811
    """`await doctor("--backend", url)`, or `await doctor(pool={...}, **config)`."""

    async def run(*flags, pool=None, **config):
        if pool:
            flags += ("--config", config_file(json.dumps({"pools": {"default": pool}, **config})))
        return Report(*await llmproxy("doctor", *flags))

    return run


def scaled(pool, **activator):
    return {**pool, "pre_schedule": {"type": "scale-from-zero", "activator": activator}}


async def test_a_sound_fleet_is_asked_for_one_token_each_and_passes(backend, doctor):
    a, b = await backend(api_key="s3cret"), await backend(api_key="s3cret")
    report = await doctor("--backend", a.url, b.url, "--backend-key", "s3cret")
    assert (report.code, {level for level, _, _ in report.lines}) == (0, {"ok"})
    assert report.on("discovery") == "ok: It gives 2 endpoints."
    assert report.on(f"endpoint 127.0.0.1:{a.port}") == "ok: It is up, and serves 'm'."
    assert report.text.endswith("\n0 faults, 0 warnings.\n")
    assert [each.json["max_output_tokens"] for each in a.requests + b.requests] == [1, 1]


async def test_it_says_what_a_gateway_would_and_no_secret(backend, doctor, proxy):
    fleet = {
        "ok": await backend("sound", models=[{"id": "m", "max_model_len": 4096}]),
        "warning": await backend("short", models=[{"id": "m", "max_model_len": 512}], metrics=404),
        "fault: It refuses": await backend("key", api_key="other"),
        "fault: It has no": await backend("path", **BARE, script=replying(404)),
        "fault: It is not ready": await backend("stopped"),
    }
    await fleet["fault: It is not ready"].stop()
    pool = pool_of(*fleet.values(), api_key="s3cret")
    report = await doctor("--api-key", "s3cret-client", "--log-level", "debug", pool=pool)
    assert (report.code, "s3cret" in report.text) == (1, False)
    assert report.text.endswith("\n3 faults, 1 warning.\n")
    gateway = await proxy(pools={"default": pool})
    await eventually(lambda: len(problems_of(gateway.endpoint("short"))) == 2)
    for start, one in fleet.items():
        line = report.on(f"endpoint {one.name}")
        assert line.startswith(start)
        assert all(problem in line for problem in problems_of(gateway.endpoint(one.name)))


@pytest.mark.parametrize(
    ("options", "status", "code", "words"),
    [
        (BARE, 400, 0, "warning: The gateway cannot read /v1/models"),
        ({"models": "<html>"}, 405, 1, "fault: It has no /v1/chat/completions"),
        ({"models": 404}, 401, 1, "fault: It wants an API key"),
    ],
)
async def test_an_empty_request_settles_a_doubt(backend, doctor, options, status, code, words):
    a = await backend(**options, script=replying(status))
    report = await doctor(pool=pool_of(a))
    assert (report.code, report.on("endpoint a").startswith(words)) == (code, True)
    assert [received.body for received in a.requests] == [b""]


async def test_256_endpoints_that_hang_are_all_asked_at_once(backend, doctor):
    """One after another, they would outlast the test's time limit."""
    a = await backend(script=hanging)
    static = {"type": "static", "endpoints": [f"{a.url}/{number}" for number in range(256)]}
    report = await doctor(pool={"discovery": [static], "monitor": {"timeout": 1}})
    assert report.text.endswith("\n256 faults, 0 warnings.\n")


async def test_a_servers_text_cannot_forge_a_line(backend, doctor):
    report = await doctor(pool=pool_of(await backend(models=["m\nfault    x: \x1b[2J"])))
    assert ("\nfault" in report.text, "\x1b" in report.text) == (False, False)


async def test_each_source_has_its_own_line(backend, doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "_TIMEOUT", 1)
    (tmp_path / "empty").touch()
    pool = pool_of(await backend())
    async with mock_dns() as dns:
        dns.faults["vllm.test.", "A"] = dns.faults["vllm.test.", "AAAA"] = "SERVFAIL"
        pool["discovery"] += [
            {"type": "file", "path": "absent"},
            {"type": "file", "path": "empty"},
            {"type": "dns", "name": "vllm.test.", "port": 80, "nameservers": [dns.address]},
        ]
        report = await doctor(pool=pool)
    levels = [
        report.on(each).partition(":")[0] for each in ("static", "/absent", "/empty", "dns", "endpoint a")
    ]
    assert (report.code, levels) == (1, ["ok", "fault", "warning", "fault", "ok"])


async def test_no_endpoints_is_a_fault_unless_some_will_come(doctor, tmp_path):
    (tmp_path / "empty").touch()
    pool = {"discovery": [{"type": "file", "path": "empty"}]}
    assert (await doctor(pool=pool)).code == 1
    assert (await doctor(pool={**pool, "pre_schedule": "scale-from-zero"})).code == 0
    assert (await doctor(pool={"discovery": [{"type": "api"}]})).code == 0


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        ({"targets": [{"name": "m"}], "fallbacks": [{"name": "m"}]}, None),
        ({}, "target 'chat'"),
        ({"targets": [{"name": "m"}], "fallbacks": [{"name": "n"}]}, "fallback 'n'"),
    ],
)
async def test_a_configured_name_must_be_served(backend, doctor, model, missing):
    report = await doctor(pool=pool_of(await backend("a")), models={"chat": model})
    assert report.code == bool(missing)
    assert not missing or f"{missing}. They list 'm'." in report.on("model chat")


async def test_an_external_pool_is_not_contacted(backend, doctor):
    a = await backend()
    assert ((await doctor(pool=pool_of(a, external=True))).code, a.polls + a.requests) == (0, [])


@pytest.mark.parametrize(
    ("role", "code", "words"), [("prefill", 1, "No endpoint decodes"), ("decode", 0, "No endpoint prefills")]
)
async def test_a_split_pool_needs_both_roles(backend, doctor, role, code, words):
    entry = {**(await backend()).entry, "labels": {"llm-d.ai/role": role}}
    report = await doctor(
        pool={"discovery": [{"type": "static", "endpoints": [entry]}], "split": {"connector": "nixl"}}
    )
    assert (report.code, words in report.on("split")) == (code, True)


async def test_kv_events_that_a_server_lists_must_be_reachable(backend, doctor):
    def listing(port):
        return json.dumps({"0": {"endpoint": f"tcp://*:{port}"}})

    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        fleet = [await backend(name) for name in ("open", "closed", "silent")]
        fleet[0].pages["/kv_event_sources"] = listing(port)
        fleet[1].pages["/kv_event_sources"] = listing(free_port())
        report = await doctor(pool=pool_of(*fleet))
        assert (await doctor(pool=pool_of(*fleet, kv_events=False))).code == 0
    assert (report.code, report.on("KV events of open")[:2]) == (1, "ok")
    assert re.match("fault: .*cannot be reached.*--kv-events-config", report.on("KV events of closed"))
    assert "1 of 3 vLLM servers publish none" in report.text


async def test_the_store_is_tried(backend, doctor, valkey):  # noqa: F811
    a, store = await backend(), await valkey(password="s3cret")
    for password, port, start in [
        ("s3cret", store.port, "ok"),
        ("s3cret-wrong", store.port, "fault: It cannot be used: invalid username-password"),
        ("s3cret", free_port(), "fault"),
    ]:
        report = await doctor("--backend", a.url, "--state", f"redis://:{password}@127.0.0.1:{port}")
        assert report.on("store").startswith(start)
        assert (report.code, "s3cret" in report.text) == (start != "ok", False)


@pytest.mark.parametrize(("mode", "code"), [(0o755, 0), (0o644, 1)])
async def test_a_command_must_be_runnable_and_is_not_run(backend, doctor, tmp_path, mode, code):
    a = await backend()
    await a.stop()
    (tmp_path / "up.sh").write_text("#!/bin/sh\ntouch ran\n")
    (tmp_path / "up.sh").chmod(mode)
    report = await doctor(pool=scaled(pool_of(a), type="command", up=["./up.sh"], down=["true"]))
    assert (report.code, (tmp_path / "ran").exists()) == (code, False)
    assert report.on("endpoint a").startswith("ok: It is not running")


async def test_a_webhook_must_be_reachable_and_is_not_called(backend, doctor):
    a, hook = await backend(), await backend()
    pool = scaled(pool_of(a), type="webhook", up=f"{hook.url}/s3cret", down=f"{hook.url}/s3cret")
    assert ((await doctor(pool=pool)).code, hook.requests) == (0, [])
    await hook.stop()
    report = await doctor(pool=pool)
    assert (report.code, "s3cret" in report.text) == (1, False)
    assert "could not be reached" in report.on("activator")


async def test_a_sleeping_engine_stays_asleep_and_one_that_cannot_sleep_is_a_fault(backend, doctor):
    asleep = vllm_metrics(extra='vllm:engine_sleep_state{sleep_state="awake"} 0\n')
    a = await backend("a", script=replying(200, {"is_sleeping": True}), metrics=asleep)
    b = await backend("b", script=replying(404))
    report = await doctor(pool=scaled(pool_of(a, b), type="vllm-sleep"))
    assert report.on("endpoint a").startswith("ok: It is asleep")
    assert re.match("fault: .*VLLM_SERVER_DEV_MODE", report.on("endpoint b"))
    assert {(each.method, each.target) for each in a.requests + b.requests} == {("GET", "/is_sleeping")}


@pytest.mark.xdist_group("kubernetes")
async def test_kubernetes_permissions_are_tried_and_nothing_is_scaled(cluster, doctor):  # noqa: F811
    namespace = cluster.namespace()
    scale = namespace.add_workload("deployments", "vllm")
    before = cluster.request("GET", scale)
    access = {"type": "kubernetes", "kubeconfig": str(namespace.kubeconfig)}

    async def run(name="vllm", **elsewhere):
        source = {**access, "selector": "app=vllm", "ports": [8000], **elsewhere}
        report = await doctor(pool=scaled({"discovery": [source]}, **access, name=name))
        assert namespace.token not in report.text
        return report

    assert (await run()).code == 0
    assert re.match('fault: .*"absent" not found', (await run("absent")).on("activator"))
    assert re.match("fault: .*RBAC", (await run(namespace="default")).on("discovery"))

    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/roles"
    for role in cluster.request("GET", path)["items"]:
        rules = [{**rule, "verbs": ["get", "list", "watch"]} for rule in role["rules"]]
        cluster.request("PATCH", f"{path}/{role['metadata']['name']}", {"rules": rules})

    async def cannot_patch():
        return re.match("fault: .*cannot patch", (await run()).on("activator"))

    await eventually(cannot_patch)
    assert cluster.request("GET", scale) == before


@pytest.mark.xdist_group("llamacpp")
@pytest.mark.timeout(300)
async def test_a_real_llamacpp_with_another_key_or_path_is_found_and_avoided(backend, llmproxy, proxy):  # noqa: F811
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*llamacpp.command(port, "m"), "--api-key", "right"]

    async def is_loaded():
        async with aiohttp.ClientSession() as http:
            try:
                return (await http.get(f"{url}/health")).ok
            except aiohttp.ClientError:
                return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as engine:
        try:
            await eventually(is_loaded, timeout=120)
            assert Report(*await llmproxy("doctor", "--backend", url, "--backend-key", "right")).code == 0
            for path, key, words in [("", "wrong", "refuses the pool's"), ("/api", "right", "Remove /api")]:
                report = Report(*await llmproxy("doctor", "--backend", url + path, "--backend-key", key))
                assert (report.code, words in report.on("endpoint")) == (1, True)
                pool = pool_of(await backend("sound"), api_key=key, scheduler="round-robin")
                pool["discovery"][0]["endpoints"].append(url + path)
                gateway = await proxy(pools={"default": pool})
                assert {await gateway.served_by() for _ in range(6)} == {"sound"}
                assert await gateway.metric("llmproxy_retries_total") == 0
        finally:
            engine.kill()
