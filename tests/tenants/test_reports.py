"""The ledger, `GET /api/usage` and `llmproxy usage`."""

import csv
import io
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmproxy.protocol.replies.facts import Usage
from llmproxy.tenants.ledger import MAX_ROWS, RESOLUTIONS, Ledger, periods_between
from tests.tenants.teams import TEAM, auth, metered, using

NOW = 1_800_000_123
DAY = 86400


async def test_usage_prints_a_table_json_and_csv(with_admin, backend, llmproxy):
    gateway = await with_admin(await backend(script=using(1200, 30, 1000)), auth=auth())
    await gateway.chat(headers=TEAM)
    await metered(gateway)
    command = "usage", "--since", "1h", "--admin", gateway.admin_url
    assert re.search(r"\nteam +m +1 +1,200 +1,000 +30 +0\n", (await llmproxy(*command))[1])
    [row] = json.loads((await llmproxy(*command, "--json"))[1])["usage"]
    assert list(row.values()) == ["team", "m", 1, 1200, 1000, 30, 0]
    assert (await llmproxy(*command, "--csv"))[1] == f"{','.join(row)}\nteam,m,1,1200,1000,30,0\n"
    assert "No requests" in (await llmproxy(*command, "--until", "10m"))[1]


@pytest.mark.parametrize(
    "name",
    ["=1+1", "+1", "-1", "@sum", '=A1,"x"', "007", "1e5", "2026-03-01", "TRUE", "march-1", "1-Dec", "$5"],
)
async def test_a_keys_name_stays_text_in_a_spreadsheet(with_admin, backend, llmproxy, name):
    gateway = await with_admin(await backend(), auth={"keys": [{"name": name, "key": "secret-team"}]})
    await gateway.chat(headers=TEAM)
    await metered(gateway)
    _, text = await llmproxy("usage", "--csv", "--admin", gateway.admin_url)
    assert [row["key"] for row in csv.DictReader(io.StringIO(text))] == [f"'{name}"]


@pytest.mark.parametrize(
    "query", ["since=soon", "since=", "since=2999-01-01", "since=1h&until=2h", "until=nan"]
)
async def test_a_period_that_makes_no_sense_is_refused(with_admin, backend, query):
    reply = await (await with_admin(await backend())).admin.get(f"/api/usage?{query}")
    assert (reply.status, (await reply.json())["error"]["code"]) == (400, "invalid_period")


@given(st.integers(0, 92 * DAY))
def test_periods_cover_a_span_without_gap_or_overlap(age):
    periods = periods_between(NOW - age, NOW + 1, NOW)
    assert periods[0].start <= NOW - age and periods[-1].end > NOW
    assert all(earlier.end == later.start for earlier, later in pairwise(periods))
    assert all(period.start >= period.resolution.oldest_start(NOW) for period in periods)


def test_the_ledger_is_bounded_in_periods_and_in_rows():
    ledger = Ledger()
    for hour in range(100 * 24):
        ledger.add("team", "m", Usage(1, 1, None), False)
        ledger.post(NOW + hour * 3600)
    assert len(ledger.periods) <= sum(resolution.kept + 1 for resolution in RESOLUTIONS)

    for number in range(2 * MAX_ROWS):
        ledger.add("team", str(number), Usage(1, 1, None), False)
    ledger.post(later := NOW + 200 * DAY)
    rows = ledger.periods[RESOLUTIONS[0].period_at(later)]
    assert (len(rows), sum(row[0] for row in rows.values())) == (MAX_ROWS + 1, 2 * MAX_ROWS)
