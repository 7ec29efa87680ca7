"""What this process has served, by key and model, in periods of a minute, an hour and a day."""

import asyncio
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from llmproxy.protocol.replies.facts import Usage

COLUMNS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests")
# Past this many pairs of key and model in one period, a key's further models share one row.
MAX_ROWS = 2000
OTHER_MODELS = "(other)"

Pair = tuple[str, str]  # key and model
Rows = dict[Pair, "array[int]"]  # A row has the COLUMNS.


class Resolution(NamedTuple):
    length: int  # of a period, in seconds
    kept: int  # how many whole periods are kept, beside the current one

    def period_at(self, moment: float) -> "Period":
        return Period(self, int(moment // self.length) * self.length)

    def oldest_start(self, now: float) -> int:
        return self.period_at(now).start - self.kept * self.length


class Period(NamedTuple):
    resolution: Resolution
    start: int  # in Unix time

    @property
    def end(self) -> int:
        return self.start + self.resolution.length


RESOLUTIONS = (Resolution(60, 120), Resolution(3600, 72), Resolution(86400, 92))


def periods_between(since: float, until: float, now: float) -> list[Period]:
    """Gives the fewest periods that cover the span, to the finest resolution that is still kept for it."""
    usable = [each for each in RESOLUTIONS if each.oldest_start(now) <= since] or [RESOLUTIONS[-1]]
    finest = usable[0]
    start = max(finest.period_at(since).start, finest.oldest_start(now))
    periods = []
    while start < until and start <= now:
        # No period has anything after the present, so one that is not over may reach past `until`.
        fitting = [
            each for each in usable if start % each.length == 0 and min(start + each.length, now) <= until
        ]
        periods.append(Period(fitting[-1] if fitting else finest, start))
        start = periods[-1].end
    return periods


def add_row(rows: Rows, pair: Pair, counts: Iterable[int]) -> None:
    if (row := rows.get(pair)) is None:
        rows[pair] = array("q", counts)
    else:
        for column, count in enumerate(counts):
            row[column] += count


class Ledger:
    def __init__(self) -> None:
        self.periods: dict[Period, Rows] = {}
        self._changes: list[dict[Period, set[Pair]]] = []
        self._latest: dict[Pair, list[int]] = {}

    def track_changes(self) -> dict[Period, set[Pair]]:
        """Gives a map in which every row that changes is noted. The caller takes out what it has saved."""
        self._changes.append({})
        return self._changes[-1]

    def add(self, key: str, model: str, usage: Usage, is_estimated: bool) -> None:
        """It runs for each request, so it leaves the periods to `post`."""
        if (row := self._latest.get((key, model))) is None:
            row = self._latest[key, model] = [0] * len(COLUMNS)
        row[0] += 1
        row[1] += usage.prompt
        row[2] += usage.cached or 0
        row[3] += usage.output
        row[4] += is_estimated

    def post(self, now: float) -> None:
        """Enters what was added since the last call into the periods of this moment."""
        latest, self._latest = self._latest, {}
        if latest:
            self._enter(latest, now)

    async def add_up(self, periods: Sequence[Period], totals: Rows) -> None:
        for period in periods:
            for pair, counts in self.periods.get(period, {}).items():
                add_row(totals, pair, counts)
            await asyncio.sleep(0)

    def _enter(self, latest: Mapping[Pair, Sequence[int]], now: float) -> None:
        for resolution in RESOLUTIONS:
            period = resolution.period_at(now)
            if period not in self.periods:
                self._drop_old_periods(now)
                self.periods[period] = {}
            rows = self.periods[period]
            for pair, counts in latest.items():
                name = pair if pair in rows or len(rows) < MAX_ROWS else (pair[0], OTHER_MODELS)
                add_row(rows, name, counts)
                for changes in self._changes:
                    changes.setdefault(period, set()).add(name)

    def _drop_old_periods(self, now: float) -> None:
        for period in [each for each in self.periods if each.start < each.resolution.oldest_start(now)]:
            del self.periods[period]
            for changes in self._changes:
                changes.pop(period, None)
