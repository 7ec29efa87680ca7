"""Real vLLM servers with no GPU. Run these tests with `make test-vllm`.

All but the worker is vLLM's own. The worker says scripted words, steered by the last user turn: `[[n=40]]`,
`[[think]]`, `[[tool]]`, `[[say:text]]` and `[[die]]`. See `rig/plugin/dryvllm/script.py`.

Every server has the model `m`, Qwen3's template, reasoning and tool parsers, steps of 3 ms, and the routes of
development mode, such as `/abort_requests`, `/pause` and `/sleep`. Pass a server or a relay to `proxy(...)`.
The parser takes all output for reasoning until `</think>`, so text needs `[[think]]` or thinking off.

Shared servers start when a test first needs them. Leave them as you found them: awake, not paused, and with
no adapter. Their caches and counters carry over from test to test.

    vllm_pair      two servers, `a` and `b`, that also load adapters at run time
    vllm           the first of the two
    vllm_with_ids  a server that takes a chat's prompt as token ids
    vllm_embedder  a server of embeddings
    vllm_version   such as (0, 36)
    start_vllm     starts a server for one test, to kill, to freeze or to give other flags
    relay          puts a relay that can cut streams in front of a server
    adapter_path   a folder that loads as a LoRA adapter
"""

import asyncio
import os
from pathlib import Path

import pytest

from tests.vllm.relay import Relay
from tests.vllm.servers import START_TIMEOUT, Installation

EXTRAS = ("--enable-lora", "--max-loras", "4", "--enable-sleep-mode", "--enable-tokenizer-info-endpoint")


def pytest_itemcollected(item):
    """Any test may be the one that waits for the servers."""
    item.add_marker(pytest.mark.timeout(START_TIMEOUT + 60))


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    """For a server that a whole module shares: `installation.launch(name, *flags).wait()`, then `kill()`."""
    home = Path(os.environ.get("LLMPROXY_TEST_VLLM", "")).absolute()
    if not (home / "thinker").is_dir():
        pytest.fail("LLMPROXY_TEST_VLLM does not name an installation; run `make test-vllm`", pytrace=False)
    installed = Installation(home, tmp_path_factory.mktemp("vllm"))
    yield installed
    installed.close()


@pytest.fixture(scope="session")
def vllm_version(installation):
    return installation.version


@pytest.fixture(scope="session")
def vllm(installation):
    return installation.launch("a", *EXTRAS).wait()


@pytest.fixture(scope="session")
def vllm_pair(installation, request):
    second = installation.launch("b", *EXTRAS)
    return request.getfixturevalue("vllm"), second.wait()


@pytest.fixture(scope="session")
def vllm_with_ids(installation):
    """Before 0.36 there is no flag, and every server takes them."""
    flags = ["--enable-prompt-token-ids"] if installation.version >= (0, 36) else []
    return installation.launch("ids", *flags).wait()


@pytest.fixture(scope="session")
def vllm_embedder(installation):
    return installation.launch("embedder", "--runner", "pooling", parsers=False).wait()


@pytest.fixture
async def start_vllm(installation):
    """`await start_vllm(name, *flags, env={...})` takes the options of `Installation.launch`.

    Use `asyncio.gather` to start several at once.
    """
    started = []

    async def start(name="own", *flags, **options):
        started.append(server := installation.launch(name, *flags, **options))
        return await asyncio.to_thread(server.wait)

    yield start
    for server in started:
        server.kill()


@pytest.fixture
async def relay():
    """`cutting = await relay(server)`, then `cutting.cut_after(5)`. It has the server's name by default."""
    started = []

    async def start(server, name=None):
        started.append(await Relay(server, name or server.name).start())
        return started[-1]

    yield start
    for each in started:
        await each.close()


@pytest.fixture(scope="session")
def adapter_path(tmp_path_factory):
    """The worker reads no weights. Its words depend on the name that the adapter is loaded under."""
    path = tmp_path_factory.mktemp("adapter")
    (path / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}')
    return str(path)
