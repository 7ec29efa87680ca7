import asyncio
import sys

import psutil
import pytest

from llmproxy.sim.server import SimServer, SimSettings
from tests.scale_from_zero.scaled import ask, polls_pass, refusal, until_phase
from tests.support.backend import answer
from tests.support.kubernetes import cluster  # noqa: F401
from tests.support.programs import free_port
from tests.support.proxy import QUICK_POLLS, pool_of
from tests.support.waiting import eventually


def scaled(activator, url=None, discovery=None, **plugin):
    discovery = discovery or {"type": "static", "endpoints": [url or f"http://127.0.0.1:{free_port()}"]}
    plugin = {"type": "scale-from-zero", "activator": activator, **plugin}
    pool = {"discovery": [discovery], "monitor": QUICK_POLLS, "pre_schedule": plugin}
    return {"pools": {"default": pool}, "models": {"m": {}}}


def command(*up, **keys):
    return {"type": "command", "up": list(up), "down": [True], **keys}


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_command_runs_beside_the_config_with_no_shell_and_only_the_log_gets_its_output(
    proxy, tmp_path
):
    script = tmp_path / "start.sh"
    script.write_text('#!/bin/sh\necho "got $1"\nprintf "out of memory" >&2\nexit 3\n')
    script.chmod(0o755)
    client = await proxy(**scaled(command("./start.sh", "$HOME; *")))
    message = (await refusal(await client.chat()))["message"]
    assert "status 3" in message and "memory" not in message
    await eventually(lambda: "got $HOME; *" in client.log and "out of memory" in client.log)


async def test_a_missing_program_is_named_in_the_log_alone(proxy):
    client = await proxy(**scaled(command("./absent.sh")))
    message = (await refusal(await client.chat()))["message"]
    assert "could not be started" in message and "absent" not in message
    await eventually(lambda: "absent.sh" in client.log)


async def test_a_command_that_takes_too_long_is_ended_with_its_children(proxy, tmp_path):
    client = await proxy(**scaled(command("sh", "-c", "sleep 60 & echo $! > pid; wait", timeout=1)))
    assert "did not end within 1 s" in (await refusal(await client.chat()))["message"]
    await eventually(lambda: has_ended(tmp_path / "pid"))


async def test_a_flood_of_output_is_cut_short(proxy):
    client = await proxy(**scaled(command(sys.executable, "-c", "print('noise\\n' * 50_000); exit(1)")))
    await refusal(await client.chat())
    await eventually(lambda: "left out" in client.log)
    assert client.log.count("noise") == 1000


async def test_a_webhook_gets_its_headers_and_its_secrets_go_nowhere_else(backend, proxy):
    hook = await backend(script=lambda received: received.reply("s3cret-body", 403))
    url = f"{hook.url}/s3cret-path?token=s3cret"
    activator = {"type": "webhook", "up": url, "down": url, "headers": {"Authorization": "Bearer s3cret"}}
    client = await proxy(**scaled(activator), log={"level": "debug"})
    messages = [(await refusal(await client.chat()))["message"]]
    [call] = hook.requests
    assert (call.method, call.target) == ("POST", "/s3cret-path?token=s3cret")
    assert (call.json, call.headers["Authorization"]) == (
        {"pool": "default", "action": "up"},
        "Bearer s3cret",
    )

    hook.script = lambda received: received.hang()
    await client.reload(**scaled({**activator, "timeout": "100ms"}))
    messages.append((await refusal(await client.chat()))["message"])
    await hook.stop()
    await client.reload(**scaled(activator))
    messages.append((await refusal(await client.chat()))["message"])
    for message, cause in zip(messages, ["403", "did not answer", "could not be reached"], strict=True):
        assert cause in message
    await eventually(lambda: "ConnectionRefusedError" in client.log)
    assert "s3cret" not in client.log + "".join(messages)


async def test_a_simulated_vllm_is_put_to_sleep_and_woken(proxy):
    server = SimServer(SimSettings(model="m", speed=100))
    try:
        client = await proxy(**scaled("vllm-sleep", await server.start(), idle="50ms"))
        for _ in range(2):
            await until_phase(client, "asleep")
            assert server.model.sleep_level == 1
            assert (await client.chat()).status == 200
        assert "warning" not in client.log.lower()
    finally:
        await server.close()


class Engine:
    """Passes /health while it sleeps, and has no gauge that says so."""

    def __init__(self, asleep):
        self.asleep, self.served_asleep, self.may_wake = asleep, False, asyncio.Event()

    async def __call__(self, received):
        if received.target == "/is_sleeping":
            await received.reply({"is_sleeping": self.asleep})
        elif received.target == "/wake_up":
            await self.may_wake.wait()
            self.asleep = False
            await received.reply()
        else:
            self.served_asleep |= self.asleep
            await answer(received)


async def test_engines_found_or_put_asleep_get_no_request(backend, proxy):
    engines = [Engine(asleep=True), Engine(asleep=True)]
    a, b = [await backend(name, script=each, api_key="k") for name, each in zip("ab", engines, strict=True)]
    plugin = {"type": "scale-from-zero", "activator": "vllm-sleep"}
    client = await proxy(pools={"default": pool_of(a, b, api_key="k", pre_schedule=plugin)})
    asked = ask(client)
    await until_phase(client, "waking")
    await polls_pass(a)
    engines[1].may_wake.set()
    assert (await asked).headers["X-LLMProxy-Endpoint"] == "b"
    engines[0].may_wake.set()
    await client.until_metric("llmproxy_ready_endpoints", 2)
    for engine in engines:
        engine.asleep = True
    await until_phase(client, "unready")
    assert (await client.chat()).status == 200
    assert not any(engine.served_asleep for engine in engines)


async def test_an_engine_without_the_sleep_routes_keeps_serving_and_the_log_says_why(backend, proxy):
    a = await backend(script=lambda got: answer(got) if "/v1/" in got.target else got.reply(status=404))
    client = await proxy(**scaled("vllm-sleep", a.url, idle="50ms"))
    await eventually(lambda: "--enable-sleep-mode" in client.log)
    assert (await client.chat()).status == 200


def in_cluster(namespace, port, idle="1h", **activator):
    access = {"type": "kubernetes", "kubeconfig": str(namespace.kubeconfig)}
    discovery = {**access, "selector": "app=vllm", "ports": [port]}
    return scaled({**access, "name": "vllm", **activator}, discovery=discovery, idle=idle)


def replicas(namespace, scale):
    return namespace.cluster.request("GET", scale)["spec"].get("replicas", 0)


@pytest.mark.xdist_group("kubernetes")
@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "LeaderWorkerSet"])
async def test_a_workload_is_scaled_up_and_down_under_the_shipped_role(cluster, backend, proxy, kind):  # noqa: F811
    a, namespace = await backend(), cluster.namespace()
    if kind == "LeaderWorkerSet":
        scale = namespace.add_leader_worker_set("vllm")
    else:
        scale = namespace.add_workload(f"{kind.lower()}s", "vllm")
    client = await proxy(**in_cluster(namespace, a.port, "50ms", kind=kind, replicas=2))
    await until_phase(client, "asleep")
    asked = ask(client)
    await eventually(lambda: replicas(namespace, scale) == 2)
    namespace.add_pod("vllm-0", labels={"app": "vllm"})
    assert (await asked).headers["X-LLMProxy-Endpoint"] == "vllm-0"
    await eventually(lambda: replicas(namespace, scale) == 0)
    namespace.delete_pod("vllm-0")
    await until_phase(client, "asleep")


@pytest.mark.xdist_group("kubernetes")
async def test_a_workload_found_scaled_up_is_known_and_never_lowered_by_a_wake(cluster, backend, proxy):  # noqa: F811
    a, namespace = await backend(), cluster.namespace()
    scale = namespace.add_workload("deployments", "vllm", replicas=3)
    client = await proxy(**in_cluster(namespace, a.port))
    await until_phase(client, "unready")
    asked = ask(client)
    await client.until_metric("llmproxy_activations_total", 1, action="up", result="ok")
    namespace.add_pod("vllm-0", labels={"app": "vllm"})
    assert (await asked).status == 200
    assert replicas(namespace, scale) == 3


@pytest.mark.xdist_group("kubernetes")
async def test_a_missing_workload_fails_the_request_and_is_named_in_the_log(cluster, proxy):  # noqa: F811
    client = await proxy(**in_cluster(cluster.namespace(), free_port(), name="absent"))
    assert "status 404" in (await refusal(await client.chat()))["message"]
    await eventually(lambda: '"absent" not found' in client.log)
