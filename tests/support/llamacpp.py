"""How to start a real llama.cpp server on a small chat model."""

import os
from pathlib import Path

from tests.support import programs


def model_path():
    path = Path(os.environ.get("LLMPROXY_TEST_GGUF", ""))
    if not path.is_file():
        programs.unavailable("LLMPROXY_TEST_GGUF does not name a GGUF file; .ci/run shows how to make one")
    return path.absolute()


def command(port, alias):
    """One thread and a small context, so that several servers fit beside the tests."""
    return [
        programs.require("llama-server"),
        *("--model", str(model_path()), "--alias", alias),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--ctx-size", "4096", "--parallel", "2", "--threads", "1", "--metrics"),
    ]
