"""`llmproxy plan` says how many servers the traffic of a recording needs."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

from llmproxy.cli.tables import table
from llmproxy.config.values import parse_duration
from llmproxy.telemetry.printable import printable

_MOST_SERVERS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", type=Path, help="a recording, as `llmproxy serve --record` writes it")
    add(
        "--ttft",
        metavar="DURATION",
        type=_within(0.001, 240, parse_duration, "a duration from 1ms to 4m, such as 500ms"),
        default="1s",
        help="the time to first token that nine streams in ten must meet (default: %(default)s)",
    )
    add(
        "--servers",
        metavar="N",
        type=_within(1, _MOST_SERVERS, int, f"a whole number from 1 to {_MOST_SERVERS}"),
        nargs="+",
        action="extend",
        help="the sizes of fleet to simulate (default: search for the least that meets --ttft)",
    )
    add(
        "--growth",
        metavar="FACTOR",
        type=_within(0.01, 1000, float, "a number from 0.01 to 1000"),
        default=1.0,
        help="plan for this many times the users, who share system prompts but no history (default: 1)",
    )
    add(
        "--model",
        metavar="NUMBER",
        type=int,
        help="plan the servers of this model, if the recording has several on separate servers",
    )
    add(
        "--cache-tokens",
        metavar="TOKENS",
        type=_within(1, 10**12, int, "a whole number above 0"),
        help="the size of one server's KV cache (default: what it reported, or what the recording shows)",
    )
    add(
        "--max-sequences",
        metavar="N",
        type=_within(1, 10**6, int, "a whole number above 0"),
        help="the requests that one server runs at once (default: what the recording shows, or else 256)",
    )
    add(
        "-o",
        "--output",
        metavar="PAGE",
        type=Path,
        help="the HTML file with the plot (default: TRACE, ending in .plan.html; none with --json)",
    )
    add("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    """Gives 1 if the recording cannot support a number. That no fleet meets the target is an answer."""
    from llmproxy.planning.plan import page, report
    from llmproxy.planning.plan.sizing import Question, make_plan
    from llmproxy.planning.trace import read_trace

    question = Question(
        args.ttft,
        args.growth,
        args.servers or (),
        args.model,
        args.cache_tokens or 0,
        args.max_sequences or 0,
    )
    output = args.output
    if not (output or args.json):
        output = args.trace.parent / f"{args.trace.stem}.plan.html"
    if output:
        page.check_replaceable(output)
    progress = _Progress()
    try:
        plan = make_plan(read_trace(args.trace), question, progress.show)
    finally:
        progress.clear()
    if args.json:
        print(json.dumps(report.as_json(plan), indent=2))
    else:
        rows = table([report.HEADINGS, *report.cells(plan)]) if plan.rows else ""
        grounds = "\n".join(map(printable, report.grounds(plan)))
        answer = f"{printable(report.answer(plan))}\n{report.caveat(plan)}".rstrip()
        print("\n\n".join(filter(None, (grounds, rows, answer))))
    # A page that says there is no number is worth writing only over one that gave a number.
    if output and (plan.rows or output.exists()):
        page.write_page(output, plan, args.trace.name)
        print(f"Wrote {printable(str(output))}", file=sys.stderr)
    return 1 if plan.problem else 0


def _within(
    least: float, most: float, parse: Callable[[str], float], expected: str
) -> Callable[[str], float]:
    def check(text: str) -> float:
        try:
            value = parse(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return value

    return check


class _Progress:
    """On a terminal it keeps one line up to date. Elsewhere it writes a line for each step."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._doing = ""

    def show(self, doing: str, share: float) -> None:
        if self._is_terminal:
            print(f"\r{doing}: {share:.0%}\x1b[K", end="", file=sys.stderr, flush=True)
        elif doing != self._doing:
            print(doing, file=sys.stderr, flush=True)
        self._doing = doing

    def clear(self) -> None:
        if self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
