"""Endpoints that are listed in a file, which is read again and again.

A change is detected by comparing content, because timestamps and inodes miss a ConfigMap's symlink swap
and a quick second edit.
"""

import asyncio
import stat
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from llmproxy.config.values import ConfigPath, Duration
from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.listing import ListingError, parse_listing
from llmproxy.discovery.polling import PollResult, poll
from llmproxy.protocol.endpoint_spec import EndpointSpec

MAX_BYTES = 2**20  # A ConfigMap holds no more than this.


class FileDiscovery:
    def __init__(self, path: ConfigPath, refresh: Duration = 1.0) -> None:
        self.path = Path(path)
        self.refresh = refresh
        self._last_content: bytes | None = None
        self._last_result = PollResult(refresh)

    def __str__(self) -> str:
        return f"file {self.path}"

    def check(self) -> Sequence[EndpointSpec]:
        """Reads the file once, blocking. Raises ValueError with the file, the line and the fix."""
        result = self._read()
        if result.failure:
            raise ValueError(result.failure)
        return result.specs

    def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        return poll(lambda: asyncio.to_thread(self._read))

    def _read(self) -> PollResult:
        try:
            content = self._content()
        except FileNotFoundError:
            return PollResult(
                self.refresh, failure=f"{self.path} does not exist; create it or correct the path"
            )
        except OSError as error:
            return PollResult(self.refresh, failure=f"{self.path} cannot be read: {error.strerror or error}")
        if content != self._last_content:
            self._last_result = self._parse(content)
            self._last_content = content
        return self._last_result

    def _content(self) -> bytes:
        # The type is checked first, because opening a pipe would block the thread for ever.
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise OSError("it is not a regular file; name the file that lists the endpoints")
        with self.path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise OSError("it is larger than 1 MiB; check the path, or split the list into several files")
        return content

    def _parse(self, content: bytes) -> PollResult:
        try:
            return PollResult(self.refresh, parse_listing(content))
        except ListingError as error:
            return PollResult(self.refresh, failure=f"{self.path}, {error}")
