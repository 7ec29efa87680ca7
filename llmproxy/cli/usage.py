"""`llmproxy usage` prints the requests and tokens of each key and model over a period."""

import argparse
import csv
import json
import re
import sys
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.cli.tables import table
from llmproxy.telemetry.printable import printable

_HEADINGS = {
    "requests": "REQUESTS",
    "prompt_tokens": "PROMPT",
    "cached_tokens": "CACHED",
    "output_tokens": "OUTPUT",
    "estimated_requests": "ESTIMATED",
}
_FORMULA = r"[=+@-]"
_NUMBER = r"[$€£(]?\.?\d[\d.,:/%e )+-]*$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t?ember|t|ober)?"
_DATE = rf"(?:\d+[ /-]?{_MONTH}[\d ,/-]*|{_MONTH}[ /-]?\d[\d ,/-]*)$"
_NOT_TEXT = re.compile(rf'[ "]*(?:{_FORMULA}|{_NUMBER}|{_DATE}|(?:true|false)$)', re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", default="24h", metavar="TIME", help="such as 1h, 30d or 2026-03-01 (default: %(default)s)")
    add("--until", metavar="TIME", help="in the same forms (default: now)")
    add("--format", choices=("table", "json", "csv"), default="table", help="(default: %(default)s)")
    add("--json", dest="format", action="store_const", const="json", help="short for --format json")
    add("--csv", dest="format", action="store_const", const="csv", help="short for --format csv")
    add_admin_arguments(parser)


def run(args: argparse.Namespace) -> int:
    period = {"since": args.since} | ({"until": args.until} if args.until else {})
    report = call_admin(args, "GET", "/api/usage", **period)
    if report["store_is_down"]:
        print("llmproxy: the store is down, so this is only what one replica served", file=sys.stderr)
    if args.format == "json":
        print(json.dumps(report, indent=2))
    elif args.format == "csv":
        _print_csv(report["usage"])
    else:
        _print_table(report)
    return 0


def _print_table(report: dict[str, Any]) -> None:
    source = "the whole gateway" if report["scope"] == "deployment" else "this replica, since it started"
    print(f"From {report['since']} to {report['until']}, as served by {source}.\n")
    if not (usage := report["usage"]):
        print("No requests.")
        return
    rows = [
        (row["key"] or None, row["model"] or None, *(f"{row[name]:,}" for name in _HEADINGS)) for row in usage
    ]
    total = ("TOTAL", "", *(f"{sum(row[name] for row in usage):,}" for name in _HEADINGS))
    print(table([("KEY", "MODEL", *_HEADINGS.values()), *rows, total]))


def _print_csv(usage: list[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("key", "model", *_HEADINGS))
    for row in usage:
        writer.writerow((_as_text(row["key"]), _as_text(row["model"]), *(row[name] for name in _HEADINGS)))


def _as_text(name: str) -> str:
    """A spreadsheet runs a formula and reformats a number or a date, unless an apostrophe comes first.

    In many countries it also starts a new cell at a semicolon, so what follows one is treated alike.
    """
    return ";".join(f"'{part}" if _NOT_TEXT.match(part) else part for part in printable(name).split(";"))
