"""The report behind `GET /api/usage`."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from llmproxy.config.values import parse_duration
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.tenants.accounts import Accounts
from llmproxy.tenants.ledger import COLUMNS, periods_between

_DEFAULT_SINCE = "24h"


async def usage_report(accounts: Accounts, query: Mapping[str, str]) -> dict[str, Any]:
    now = time.time()
    since = _moment("since", query.get("since", _DEFAULT_SINCE), now)
    until = _moment("until", query["until"], now) if "until" in query else now
    if since > now or until < since:
        raise Refused(400, "invalid_period", "`since` must lie in the past, and before `until`.")
    periods = periods_between(since, until, now)
    rows, covers_deployment = await accounts.totals(periods)
    return {
        "since": _timestamp(periods[0].start if periods else since),
        "until": _timestamp(min(periods[-1].end, now) if periods else since),
        "scope": "deployment" if covers_deployment else "process",
        "store_is_down": accounts.archive is not None and accounts.archive.is_store and not covers_deployment,
        "usage": [
            {"key": key, "model": model, **dict(zip(COLUMNS, rows[key, model], strict=True))}
            for key, model in sorted(rows)
        ],
    }


def _moment(name: str, text: str, now: float) -> float:
    """Reads a time ago, or a date or time that is in UTC unless it says otherwise."""
    try:
        if text[4:5] != "-":
            return max(now - parse_duration(text), 0)
        moment = datetime.fromisoformat(text)
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 0)
    except (ValueError, OverflowError):
        message = (
            f"`{name}` cannot be {quoted(text)}; write a time ago or a date, such as 1h, 30d or 2026-03-01."
        )
        raise Refused(400, "invalid_period", message) from None


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
