"""Runs a program to start a pool, and another to stop it."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from llmproxy.config.values import Context, Duration
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.02
_READ_SIZE = 2**20  # No pipe holds more, so one read empties it.
_MAX_LINES = 1000
_MAX_LINE = 2000
# This program reads and discards its input. It forks, so that the proxy has no child left to wait for.
_DISCARD_INPUT = "import os\nif not os.fork():\n    while os.read(0, 65536): pass"


class _Program(NamedTuple):
    arguments: tuple[str, ...]
    folder: Path


def _parse_program(value: object, info: ValidationInfo) -> _Program:
    if not isinstance(value, list) or not value or not all(isinstance(v, str | int | float) for v in value):
        raise ValueError("must be a program and its arguments, such as [./start.sh, llama]; no shell runs it")
    # YAML reads the program `true` as a boolean.
    arguments = tuple(str(word).lower() if isinstance(word, bool) else str(word) for word in value)
    if not arguments[0] or any("\0" in word for word in arguments):
        raise ValueError("the program's name is empty, or an argument holds a NUL")
    return _Program(arguments, info.context.folder if isinstance(info.context, Context) else Path.cwd())


Program = Annotated[_Program, PlainValidator(_parse_program), WithJsonSchema({"type": "array"})]


class CommandActivator:
    def __init__(self, *, up: Program, down: Program, timeout: Duration = 300) -> None:
        self._programs = {"up": up, "down": down}
        self._timeout = timeout

    async def up(self, target: ActivationTarget) -> None:
        await self._run("up", target)

    async def down(self, target: ActivationTarget) -> None:
        await self._run("down", target)

    async def check(self, target: ActivationTarget) -> None:
        for action, program in self._programs.items():
            name = program.arguments[0]
            path = program.folder.absolute() / name if os.sep in name else name
            if not await asyncio.to_thread(shutil.which, path):
                fix = "correct its path, which starts from the config's folder, or make it executable"
                raise ActivationError(
                    f"the `{action}` command cannot be run", f"{name!r} is no program; {fix}"
                )

    async def _run(self, action: str, target: ActivationTarget) -> None:
        subject = f"the `{action}` command"
        try:
            process = _spawn(self._programs[action])
        except OSError as error:
            raise ActivationError(f"{subject} could not be started", str(error)) from None
        output = _Output(process, f"Pool {target.pool.name}, {action}")
        try:
            async with asyncio.timeout(self._timeout):
                # We wait for its exit, because a server that it started may keep its output open for ever.
                while process.poll() is None:
                    output.read()
                    await asyncio.sleep(_POLL_INTERVAL)
        except TimeoutError:
            raise ActivationError(f"{subject} did not end within {self._timeout:g} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, 1)
            await output.close()
        if code := process.returncode:
            how = f"status {code}" if code > 0 else f"signal {-code}"
            raise ActivationError(f"{subject} ended with {how}")


def _spawn(program: _Program) -> "subprocess.Popen[bytes]":
    """The program gets its own session, so that Ctrl-C on the proxy spares the servers that it starts."""
    return subprocess.Popen(
        program.arguments,
        cwd=program.folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


class _Output:
    """Copies what a command prints into the log."""

    def __init__(self, process: "subprocess.Popen[bytes]", prefix: str) -> None:
        assert process.stdout is not None
        self._pipe = process.stdout
        self._prefix = prefix
        self._partial = b""  # the start of a line that has not ended yet
        self._lines = 0
        os.set_blocking(self._pipe.fileno(), False)

    def read(self) -> bool:
        """Logs what has arrived. Gives False once every writer has closed the pipe."""
        try:
            data = os.read(self._pipe.fileno(), _READ_SIZE)
        except BlockingIOError:
            return True
        if self._lines <= _MAX_LINES:
            *lines, rest = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
            self._partial = rest[:_MAX_LINE]
            for line in lines:
                self._log(line)
        return bool(data)

    def _log(self, line: bytes) -> None:
        if line.strip():
            self._lines += 1
            if self._lines <= _MAX_LINES:
                log.info("%s: %s", self._prefix, line[:_MAX_LINE].decode(errors="replace"))
            elif self._lines == _MAX_LINES + 1:
                log.info("%s: the rest of the output is left out", self._prefix)

    async def close(self) -> None:
        with self._pipe:
            self.read()  # The first read empties the pipe, so that the second can see its end.
            still_open = self.read()
            self._log(self._partial)
            if still_open:
                await asyncio.to_thread(self._discard_in_background)

    def _discard_in_background(self) -> None:
        """A server blocks on a full pipe and dies on a closed one, so its reader must outlive the proxy."""
        os.set_blocking(self._pipe.fileno(), True)
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DISCARD_INPUT],
            stdin=self._pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )
