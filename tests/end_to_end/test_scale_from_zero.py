"""The real command, starting and stopping real processes."""

import shlex
import signal
import sys
from contextlib import suppress

import openai
import psutil
import pytest

from tests.support import llamacpp
from tests.support.programs import free_port
from tests.support.proxy import write_config
from tests.support.waiting import eventually

# The server stays in the background with the command's output pipe, as it does after a plain `&`.
START = """#!/bin/sh
name=$1; shift
if ls ./*.pid 2>/dev/null; then echo "the slot is taken"; exit 1; fi
"$@" &
echo $! > "$name.pid"
echo "$name up" >> moves
"""
STOP = """#!/bin/sh
kill "$(cat "$1.pid")" && rm "$1.pid"
echo "$1 down" >> moves
"""


@pytest.fixture
def pool_running(tmp_path):
    for name, text in (("start.sh", START), ("stop.sh", STOP)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def pool(name, port, command, **plugin):
        activator = {"type": "command", "up": ["./start.sh", name, *command], "down": ["./stop.sh", name]}
        return {
            "discovery": [{"type": "static", "endpoints": [f"http://127.0.0.1:{port}"]}],
            "pre_schedule": {"type": "scale-from-zero", "wait": "100s", "activator": activator, **plugin},
        }

    yield pool
    for pid_file in tmp_path.glob("*.pid"):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid_file.read_text())).kill()


async def test_two_llamacpp_pools_share_one_slot_and_the_sdk_sees_no_error(pool_running, serve, tmp_path):
    ports = {"red": free_port(), "blue": free_port()}
    config = write_config(
        tmp_path / "llmproxy.yaml",
        groups={"gpu": {"capacity": 1, "min_awake": "200ms"}},
        pools={
            name: pool_running(name, port, llamacpp.command(port, name), group="gpu")
            for name, port in ports.items()
        },
        models={name: {"pool": name} for name in ports},
    )
    proxy = await serve("--config", config)
    question = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4, "temperature": 0}
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as sdk:
        for name in ports:
            reply = await sdk.chat.completions.create(model=name, **question)
            assert reply.model == name and reply.choices[0].message.content
        for name in ports:
            stream = await sdk.chat.completions.create(model=name, stream=True, **question)
            assert {chunk.model async for chunk in stream} == {name}
        assert {model.id async for model in sdk.models.list()} == set(ports)
    turns = ["red up", "red down", "blue up", "blue down"] * 2
    assert (tmp_path / "moves").read_text().splitlines() == turns[:-1]


async def test_a_server_that_writes_on_outlives_the_proxy_and_the_next_proxy_finds_it(
    pool_running, serve, tmp_path
):
    port = free_port()
    sim = shlex.join([sys.executable, "-m", "llmproxy", "sim", "--port", str(port), "--model", "m"])
    # Once asked to, it prints more than a pipe holds.
    talk = (
        "until [ -e talk ] || [ ! -e m.pid ]; do sleep 0.1; done; head -c 1000000 /dev/zero && touch talked"
    )
    command = ["sh", "-c", f"({talk}) & exec {sim}"]

    def config(**plugin):
        pools = {"default": pool_running("m", port, command, **plugin)}
        return write_config(tmp_path / "llmproxy.yaml", pools=pools, models={"m": {}})

    try:
        first = await serve("--config", config())
        assert (await first.chat(max_tokens=1)).status == 200
        first.process.send_signal(signal.SIGINT)
        assert await first.process.wait() == 0
    finally:
        (tmp_path / "talk").touch()
    await eventually((tmp_path / "talked").exists, what="the server could still write")

    second = await serve("--config", config())
    assert (await second.chat(max_tokens=1)).status == 200
    config(idle="100ms")
    await second.until_metric("llmproxy_pool_phase", 1, phase="asleep")
    assert (tmp_path / "moves").read_text().splitlines() == ["m up", "m down"]
