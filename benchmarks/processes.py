"""Starts the programs of a benchmark on loopback, and leaves none of them running."""

import argparse
import asyncio
import math
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from llmproxy.errors import CommandError

HOST = "127.0.0.1"
ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
_START_SECONDS = 90


class BenchmarkError(Exception):
    """The benchmark could not be run, which is not the same as a bad result."""


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"ended with code {self.process.returncode}")

    def family(self) -> list[psutil.Process]:
        self.check_running()
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return float(sum(sum(member.cpu_times()[:2]) for member in self.family()))

    def failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(
            f"{self.name} {what}. Its output ends:\n{self.log.read_text(errors='replace')[-2000:]}"
        )

    def kill(self) -> None:
        # Once the process is reaped, its id may be another's.
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    async def until(self, ready: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            self.check_running()
            with suppress(OSError, aiohttp.ClientError):
                if await ready():
                    return
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready within {_START_SECONDS} s")
            await asyncio.sleep(0.1)

    async def until_listening(self, port: int) -> None:
        async def accepts() -> bool:
            _, writer = await asyncio.open_connection(HOST, port)
            writer.close()
            return True

        await self.until(accepts)


class Testbed(ExitStack):
    """Owns programs, their ports and a scratch folder until the `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="llmproxy-benchmark-"))
        self.programs: list[Program] = []

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def port(self) -> int:
        """Stays bound without listening, so that no stranger is given the port while its server is down."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return int(holder.getsockname()[1])

    def start(self, name: str, *command: object, cores: list[int] | None = None) -> Program:
        pin = [find_program("taskset"), "-c", ",".join(map(str, cores))] if cores else []
        log = self.folder() / "output"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*pin, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env={**_environment(), "XDG_STATE_HOME": str(log.parent)},
                start_new_session=True,
            )
        program = Program(name, process, log)
        self.programs.append(program)
        self.callback(program.kill)
        return program


def _environment() -> dict[str, str]:
    """Leaves out what would change a router's defaults or lead its requests off this machine."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("LLMPROXY_") and not name.upper().endswith("_PROXY")
    }
    return {**kept, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}


def url_of(port: int) -> str:
    return f"http://{HOST}:{port}"


def find_program(*names: str) -> str:
    for name in names:
        if path := shutil.which(name):
            return os.path.abspath(path)
    raise BenchmarkError(f"this run needs {' or '.join(names)} on PATH")


def above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def publish(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(text)
    progress(f"Wrote {path}")


def run_benchmark(main: Coroutine[Any, Any, int]) -> int:
    """Gives the exit code. A signal cancels `main`, so that its programs are stopped."""

    async def cancellable() -> int:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        return uvloop.run(cancellable())
    except (BenchmarkError, CommandError) as error:
        progress(f"error: {error}")
        return 2
    except asyncio.CancelledError:
        return 130
