"""The `/metrics` page for callers without the admin key, which tells nothing of any one client key.

It is made from the finished page, so it does not matter how many processes have added to that.
"""

import asyncio
import re

_KEY = b"key"
_FAMILY_START = b"# HELP "
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_LINES_PER_SLICE = 500


class AnonymousPage:
    """Remembers its last result, so that all who share a rendering of the page share this step too."""

    def __init__(self) -> None:
        self._source = b""
        self._page = b""
        self._lock = asyncio.Lock()

    async def of(self, page: bytes) -> bytes:
        async with self._lock:
            if page is not self._source:
                self._source, self._page = page, await without_keys(page)
            return self._page


async def without_keys(page: bytes) -> bytes:
    """Sums each counter over the keys. A gauge by key, such as a budget, is left out."""
    # A line feed in a label's value is escaped, so no value can pass for the start of a family.
    families = page.removesuffix(b"\n").split(b"\n" + _FAMILY_START)
    parts = []
    for number, family in enumerate(families):
        text = _FAMILY_START + family if number else family
        parts.append(await _sum_over_keys(text) if _KEY + b'="' in text else text)
    return b"\n".join(parts) + b"\n"


async def _sum_over_keys(family: bytes) -> bytes:
    help_line, type_line, *samples = family.split(b"\n")
    is_gauge = type_line.endswith(b" gauge")
    totals: dict[bytes, float] = {}
    for number, sample in enumerate(samples, 1):
        series, _, value = sample.rpartition(b" ")
        labels = dict(_LABEL.findall(series))
        if labels.pop(_KEY, None) is not None:
            if is_gauge:
                continue
            others = b",".join(b'%b="%b"' % label for label in labels.items())
            series = b"%b{%b}" % (series.partition(b"{")[0], others)
        totals[series] = totals.get(series, 0) + float(value)
        if number % _LINES_PER_SLICE == 0:
            await asyncio.sleep(0)
    return b"\n".join([help_line, type_line, *(b"%b %r" % total for total in totals.items())])
