"""A worker's process, as its supervisor sees it."""

import asyncio
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from llmproxy.app.workers.channel import waiting_connections
from llmproxy.app.workers.launch import Launch, Report
from llmproxy.clock import RunningClock
from llmproxy.state.ring import anonymous_file
from llmproxy.telemetry.log_relay import LogRelay


class Child:
    def __init__(
        self,
        command: list[str],
        launch_with: Callable[[int], Launch],
        relay: LogRelay,
        clock: RunningClock,
        on_report: Callable[["Child", set[Report]], None],
    ) -> None:
        """`launch_with` is given the descriptor of the worker's end of the channel. Raises OSError."""
        # We keep the worker's end too, to take back the connections that it never got to.
        self._channel, self._far_end = socket.socketpair()
        self._channel.setblocking(False)
        self._far_end.setblocking(False)
        launch = launch_with(self._far_end.fileno())
        self.member = launch.member
        self.slot = launch.slot
        self.settings = launch.settings
        self.reports: set[Report] = set()
        self._clock = clock
        self._on_report = on_report
        self._heard_at = clock.now()
        self._serving_since = math.inf
        self._process = _spawn(command, launch)
        self.pid = self._process.pid
        assert self._process.stderr
        relay.follow(self._process.stderr)
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._read_reports)

    @property
    def served_for(self) -> float:
        return max(self._clock.now() - self._serving_since, 0)

    @property
    def silent_for(self) -> float:
        return self._clock.now() - self._heard_at

    @property
    def has_started(self) -> bool:
        return Report.STARTED in self.reports

    @property
    def is_serving(self) -> bool:
        return Report.POLLED in self.reports and Report.DRAINING not in self.reports

    def hand_over(self, connection: socket.socket) -> bool:
        """Gives False if the worker has too many connections waiting."""
        try:
            socket.send_fds(self._channel, [b"c"], [connection.fileno()])
        except OSError:
            return False
        return True

    def take_back_connections(self) -> list[socket.socket]:
        return list(waiting_connections(self._far_end))

    def send_signal(self, number: int) -> None:
        """`Popen.send_signal` might reap the process, which is for the supervisor to do."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def record_exit(self, code: int) -> None:
        self._process.returncode = code
        asyncio.get_running_loop().remove_reader(self._channel.fileno())
        self._channel.close()
        self._far_end.close()

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            received = {Report(bytes([byte])) for byte in self._channel.recv(4096)}
            self._heard_at = self._clock.now()
            if Report.STARTED in received:
                self._serving_since = self._heard_at
            if news := received - self.reports:
                self.reports |= news
                self._on_report(self, news)


def worker_command() -> list[str]:
    """A worker imports from the working directory only if the supervisor does."""
    safe_path = [] if sys.path[0] in ("", os.getcwd()) else ["-P"]
    return [sys.executable, *safe_path, "-m", "llmproxy.app.workers"]


def _spawn(command: list[str], launch: Launch) -> "subprocess.Popen[bytes]":
    with open(anonymous_file(), "w+b") as file:
        pickle.dump(launch, file)
        file.seek(0)
        return subprocess.Popen(
            [*command, str(file.fileno())],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[file.fileno(), *launch.descriptors],
            process_group=0,  # Ctrl-C must reach the supervisor alone.
        )
