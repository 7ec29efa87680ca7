"""Runs NVIDIA Dynamo in front of simulated servers. Dynamo's own Python runs this file, in an empty folder.

Dynamo routes only to workers of its own, so each server gets one that relays to it. The model's template
renders a chat as JSON and its tokenizer makes each byte a token, so a worker can read the chat back. That
costs more CPU than a real tokenizer, so compare Dynamo's routing and never its overhead.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import aiohttp

_ENDPOINT = "dynamo.backend.generate"
_BLOCK = 256  # In bytes, as all of Dynamo's counts are here.
_END = 128  # The simulator's text is ASCII, so this id is free.
_MODEL_FOLDER = Path("model").absolute()


def _write_model() -> None:
    vocabulary = {chr(byte): byte for byte in range(_END)} | {"<end>": _END}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
            "decoder": {"type": "Fuse"},
        },
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": "{{ messages | tojson }}"},
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(vocabulary),
            "bos_token_id": _END,
            "eos_token_id": _END,
            "max_position_embeddings": 2**20,
        },
    }
    _MODEL_FOLDER.mkdir()
    for name, content in files.items():
        (_MODEL_FOLDER / name).write_text(json.dumps(content))


async def _relay(
    session: aiohttp.ClientSession, model: str, request: dict[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    body = {
        "model": model,
        "messages": json.loads(bytes(request["token_ids"])),
        "max_tokens": request["stop_conditions"]["max_tokens"],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            event = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
            if usage := event.get("usage"):
                yield {"token_ids": [], "finish_reason": "length", "completion_usage": usage}
            elif event and (text := event["choices"][0]["delta"].get("content")):
                yield {"token_ids": list(text.encode())}


async def _work(args: argparse.Namespace) -> None:
    llm, runtime = import_module("dynamo.llm"), import_module("dynamo.runtime")
    limits = llm.ModelRuntimeConfig()
    limits.total_kv_blocks = args.cache_bytes // _BLOCK
    node = runtime.DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = node.endpoint(_ENDPOINT)
    # The scheduler for agents registers the model itself, and stands between the front end and the workers.
    routes = llm.ModelType.Empty if args.agents else llm.ModelType.Chat
    await llm.register_model(
        llm.ModelInput.Tokens,
        routes,
        endpoint,
        str(_MODEL_FOLDER),
        args.model,
        worker_type=llm.WorkerType.Aggregated,
        kv_cache_block_size=_BLOCK,
        runtime_config=limits,
    )
    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        args.worker, connector=unlimited, timeout=aiohttp.ClientTimeout()
    ) as session:
        await endpoint.serve_endpoint(partial(_relay, session, args.model))


def _run_all(args: argparse.Namespace) -> None:
    """Returns when any of its processes ends."""
    _write_model()
    os.environ.update(
        HOME=os.getcwd(),
        DYN_LOG="error",
        DYN_DISCOVERY_BACKEND="file",
        DYN_FILE_KV=os.path.abspath("discovery"),
        DYN_REQUEST_PLANE="tcp",
        DYN_EVENT_PLANE="zmq",
        DYN_TCP_RPC_HOST=args.host,
        DYN_TCP_RESPONSE_STREAM_HOST=args.host,
        DYN_EVENT_PLANE_HOST=args.host,
    )
    commands = [["-P", *sys.argv, "--worker", url] for url in args.servers]
    front_end = ["-m", "dynamo.frontend", "--http-host", args.host, "--http-port", args.port]
    if args.agents:
        scheduler = ["-m", "dynamo.thunderagent_router", "--endpoint", _ENDPOINT, "--no-router-kv-events"]
        scheduler += ["--model-name", args.model, "--model-path", str(_MODEL_FOLDER)]
        commands += [
            [*scheduler, "--router-block-size", str(_BLOCK)],
            [*front_end, "--router-mode", "round-robin"],
        ]
    else:
        by_cache = [
            "--router-mode",
            "kv",
            "--no-router-kv-events",
            "--router-approximate-cache-policy",
            "lru",
        ]
        commands.append([*front_end, *by_cache])
    for command in commands:
        subprocess.Popen([sys.executable, *command])
    os.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--host", "--port", "--model"):
        parser.add_argument(option, required=True)
    parser.add_argument("--cache-bytes", type=int, required=True, help="of each server")
    parser.add_argument("--servers", nargs="+", required=True, metavar="URL")
    parser.add_argument("--agents", action="store_true", help="use its scheduler for agents")
    parser.add_argument("--worker", metavar="URL", help="be the worker of this server")
    arguments = parser.parse_args()
    if arguments.worker:
        asyncio.run(_work(arguments))
    else:
        _run_all(arguments)
