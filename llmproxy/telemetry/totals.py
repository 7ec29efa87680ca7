"""Makes one `/metrics` page of the workers' pages, with the same names and labels.

A counter's total grows by what each worker has added since its last page. So it does not fall when a worker
is replaced, or when one drops a series before the others do.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# Each process has its own part of these gauges. Any other describes the fleet, which all see alike.
SUMMED_GAUGES = frozenset(
    b"llmproxy_" + name
    for name in (
        b"queued_requests",
        b"demand_requests",
        b"held_requests",
        b"in_flight_requests",
        b"process_virtual_memory_bytes",
        b"process_resident_memory_bytes",
        b"process_open_fds",
        b"process_max_fds",
    )
)
# Every worker counts the same events in these, so a sum would count each several times.
_COMMON_COUNTERS = frozenset(
    b"llmproxy_%b_total" % name
    for name in (b"ejections", b"scrape_errors", b"discovery_errors", b"state_ignored_messages")
)
_LIST_OF_ENDPOINTS = b"llmproxy_in_flight_requests"
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_LINES_PER_SLICE = 2000

_Values = dict[bytes, float]  # by series, which is a sample's name with its labels


@dataclass
class _Family:
    head: bytes  # Its HELP and TYPE lines.
    is_gauge: bool = False
    values: _Values = field(default_factory=dict)


_Page = dict[bytes, _Family]  # by name


class Totals:
    def __init__(self) -> None:
        self._pages: dict[str, _Page] = {}  # the latest of each process
        self._counters: dict[bytes, _Values] = {}  # by family, histograms included
        # For each process, the common counters as they stood before it was first heard from.
        self._offsets: dict[str, dict[bytes, _Values]] = {}

    async def add_up(self, texts: Mapping[str, bytes | None]) -> bytes:
        """Takes the page of every living process, the oldest first, or None for one that has not answered.

        Calls must not overlap.
        """
        self._pages = {name: page for name, page in self._pages.items() if name in texts}
        common = {name: dict(self._counters.get(name, {})) for name in _COMMON_COUNTERS}
        self._offsets = {name: self._offsets.get(name, common) for name in texts}
        for process, text in texts.items():
            if text is not None:
                page = await _parse(text)
                await self._count(process, page)
                self._pages[process] = page
        # A process that has not answered has its say last, since its gauges are old.
        order = sorted(self._pages, key=lambda name: (texts[name] is None, list(texts).index(name)))
        pages = [self._pages[name] for name in order]
        await self._drop_endpoints_that_left(pages)
        return await self._render(pages)

    async def _count(self, process: str, page: _Page) -> None:
        earlier_page = self._pages.get(process, {})
        for name, family in page.items():
            if family.is_gauge:
                continue
            totals = self._counters.setdefault(name, {})
            if name in _COMMON_COUNTERS:
                offsets = self._offsets[process][name]
                for series, value in family.values.items():
                    totals[series] = max(totals.get(series, 0), offsets.get(series, 0) + value)
            else:
                earlier = earlier_page[name].values if name in earlier_page else {}
                for series, value in family.values.items():
                    added = value - earlier.get(series, 0)
                    # A value falls when its endpoint has left and come back, and then counts from zero.
                    totals[series] = totals.get(series, 0) + (added if added >= 0 else value)
            await asyncio.sleep(0)

    async def _drop_endpoints_that_left(self, pages: Sequence[_Page]) -> None:
        """As in one process, their series go with them."""
        if not (lists := [page[_LIST_OF_ENDPOINTS].values for page in pages if _LIST_OF_ENDPOINTS in page]):
            return
        present = {_endpoint_of(series) for series in set[bytes]().union(*lists)}
        for name, totals in self._counters.items():
            reported = [page[name].values for page in pages if name in page]
            for series in set(totals).difference(*reported):
                if (endpoint := _endpoint_of(series)) and endpoint not in present:
                    del totals[series]
            await asyncio.sleep(0)

    async def _render(self, pages: Sequence[_Page]) -> bytes:
        lines = []
        for name in dict.fromkeys(name for page in pages for name in page):
            families = [page[name] for page in pages if name in page]
            values = families[0].values
            if not families[0].is_gauge:
                values = self._counters[name]
            elif name in SUMMED_GAUGES:
                values = _sum([family.values for family in families])
            lines.append(families[0].head)
            lines += [b"%b %r\n" % (series, float(value)) for series, value in values.items()]
            await asyncio.sleep(0)
        return b"".join(lines)


async def _parse(text: bytes) -> _Page:
    """Reads only what our own `MetricsPage` writes, which is many times quicker than a general parser."""
    page: _Page = {}
    family = _Family(b"")
    for number, line in enumerate(text.split(b"\n"), 1):
        if line.startswith(b"# HELP "):
            family = page[line.split(b" ", 3)[2]] = _Family(line + b"\n")
        elif line.startswith(b"# TYPE "):
            family.head += line + b"\n"
            family.is_gauge = line.endswith(b" gauge")
        elif line:
            series, _, value = line.rpartition(b" ")
            family.values[series] = float(value)
        if number % _LINES_PER_SLICE == 0:
            await asyncio.sleep(0)
    return page


def _sum(parts: Sequence[_Values]) -> _Values:
    total: _Values = {}
    for values in parts:
        for series, value in values.items():
            total[series] = total.get(series, 0) + value
    return total


def _endpoint_of(series: bytes) -> tuple[bytes, bytes] | None:
    labels = dict(_LABEL.findall(series))
    return (labels.get(b"pool", b""), labels[b"endpoint"]) if labels.get(b"endpoint") else None
