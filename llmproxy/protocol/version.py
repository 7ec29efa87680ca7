"""Reads vLLM's `/version`."""

import re

Version = tuple[int, int]
# A server that does not tell its version is relied on only for what every version does.
OLDEST: Version = (0, 0)

_VERSION = re.compile(rb'"version"\s*:\s*"(\d{1,6})\.(\d{1,6})')


def parse_version(page: bytes) -> Version:
    found = _VERSION.search(page)
    return (int(found[1]), int(found[2])) if found else OLDEST
