"""Outside programs that some tests run, and the ports they listen on."""

import os
import shutil
import socket

import pytest


def unavailable(reason):
    """Skips the test, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program):
    return shutil.which(program) or unavailable(f"{program} is not on PATH; .ci/run shows how to install it")


def free_port(host="127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]
