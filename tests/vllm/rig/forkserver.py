"""Imports vLLM once, which is most of the cost of a start, and forks a `vllm serve` for each request.

It runs in vLLM's own environment. A request is a line of JSON on standard input, and the answer is a line
with the server's process id. When the input closes, as it does however the tests end, every server is killed.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys

PRELOADED = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.worker.worker_base",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.parser.engine.registered_adapters",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
)


def serve(arguments, env, log):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(env)
    sys.argv = ["vllm", "serve", *arguments]
    main()


def fork_servers():
    """Returns a request in each child, and None in the parent."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    for module in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):  # Another release may have moved it.
            importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the tests, and so closes the input.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Servers that exit are reaped at once.
    servers = []
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            if not (pid := os.fork()):
                answers.close()
                return json.loads(line)
            servers.append(pid)
            print(pid, file=answers)
    for pid in servers:
        for kill in (os.kill, os.killpg):  # The newest may not lead its group yet.
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
    return None


if __name__ == "__main__" and (request := fork_servers()):
    serve(**request)
