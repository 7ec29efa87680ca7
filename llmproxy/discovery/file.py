"""Endpoints that are listed in a file, which is read again and again.

Only the content counts. Timestamps and inodes miss a ConfigMap's symlink swap and a quick second edit.
"""

import asyncio
import stat
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from llmproxy.config.values import ConfigPath, Duration
from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.listing import ListingError, parse_listing
from llmproxy.discovery.polling import Reading, poll
from llmproxy.fleet.spec import EndpointSpec

MAX_BYTES = 2**20  # as much as a ConfigMap holds


class FileDiscovery:
    def __init__(self, path: ConfigPath, refresh: Duration = 1.0) -> None:
        self.path = Path(path)
        self.refresh = refresh
        self._parsed: tuple[bytes, Reading] | None = None

    def __str__(self) -> str:
        return f"file {self.path}"

    def check(self) -> Sequence[EndpointSpec]:
        """Reads the file once, blocking. Raises ValueError with the file, the line and the fix."""
        reading = self._read()
        if reading.failure:
            raise ValueError(reading.failure)
        return reading.specs

    def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        return poll(lambda: asyncio.to_thread(self._read))

    def _read(self) -> Reading:
        try:
            content = self._content()
        except FileNotFoundError:
            return Reading(self.refresh, failure=f"{self.path} does not exist; create it or correct the path")
        except OSError as error:
            return Reading(self.refresh, failure=f"{self.path} cannot be read: {error.strerror or error}")
        if self._parsed is None or self._parsed[0] != content:
            self._parsed = content, self._parse(content)
        return self._parsed[1]

    def _content(self) -> bytes:
        # Opening a pipe would hold the thread for ever.
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise OSError("it is not a regular file; name the file that lists the endpoints")
        with self.path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise OSError("it is larger than 1 MiB; check the path, or split the list into several files")
        return content

    def _parse(self, content: bytes) -> Reading:
        try:
            return Reading(self.refresh, parse_listing(content))
        except ListingError as error:
            return Reading(self.refresh, failure=f"{self.path}, {error}")
