"""Runs `llmproxy replay` for each URL, and shows its progress and its figures."""

import argparse
import asyncio
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import uvloop
from pydantic import ValidationError

from llmproxy.app.tuning import raise_file_limit
from llmproxy.cli.tables import duration, percent, table
from llmproxy.errors import CommandError
from llmproxy.planning.replay.report import Report, Times
from llmproxy.planning.replay.run import Options, Run
from llmproxy.planning.replay.target import Target, find_target
from llmproxy.planning.trace import Line, read_trace
from llmproxy.protocol.routes import Api
from llmproxy.telemetry.printable import printable

_TEXT_APIS = (Api.CHAT, Api.COMPLETIONS, Api.MESSAGES, Api.RESPONSES)
_SECONDS_PER_LOG_LINE = 10  # A terminal's one line is written anew every second.


def run_all(args: argparse.Namespace) -> int:
    """Gives 1 if a run had no good reply. After Ctrl-C, it reports on the requests that had ended."""
    earlier = [(path.name, report) for path in args.compare for report in _load(path)]
    trace = _requests(args.trace, args.first, args.block_size)
    keys = [key.strip() for key in args.key or [os.environ.get("OPENAI_API_KEY", "")]]
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise CommandError("the key has characters that no HTTP header can carry")
    targets = [uvloop.run(find_target(url, args.model, keys)) for url in args.url]
    if args.output:
        _check_output(args.output, args.trace)
    _note_merged(trace, targets[0])
    raise_file_limit()
    gc.freeze()  # A collection that went through a long trace would count as the server's latency.
    options = Options(args.speed, args.timeout, args.block_size, args.session_header)
    seconds = trace[-1].timestamp / 1000 / args.speed
    reports: list[Report] = []
    is_interrupted = False
    for target in targets:
        run = Run(trace, target, options)
        models = ", ".join(model.name for model in target.models)
        _say(f"Sending {len(trace)} requests over {seconds:.0f} s to {target.url}, for {models}.")
        started = monotonic()
        try:
            uvloop.run(_play(run, len(trace)))
        except KeyboardInterrupt:
            is_interrupted = True
        reports.append(run.tally.report(target.url, args.trace.name, args.speed, monotonic() - started))
        if is_interrupted:
            reports[-1].warnings.append(
                f"It was stopped after {run.tally.requests} of {len(trace)} requests."
            )
            break
    _publish(args, earlier, reports)
    return 130 if is_interrupted else int(any(report.errors == report.requests for report in reports))


def _requests(path: Path, first: float | None, block_tokens: int) -> list[Line]:
    lines = [line for line in read_trace(path) if first is None or line.timestamp < first * 1000]
    trace = [line for line in lines if line.api in _TEXT_APIS]
    if not trace:
        raise CommandError(f"{path} has no request that generates text")
    if len(trace) < len(lines):
        _say(f"Leaving out {len(lines) - len(trace)} requests that generate no text, such as embeddings.")
    if odd := sum((len(line.hash_ids) - 1) * block_tokens > line.input_length for line in trace):
        _say(f"Warning: {odd} requests have more hash_ids than blocks of {block_tokens}. Check --block-size.")
    return trace


def _note_merged(trace: Sequence[Line], target: Target) -> None:
    for kind, recorded, given in (
        ("model", {line.model for line in trace}, target.models),
        ("key", {line.key for line in trace}, target.keys),
    ):
        if len(recorded) > len(given):
            _say(f"The trace has {len(recorded)} {kind}s, but uses {len(given)} here. Repeat --{kind}.")


async def _play(run: Run, total: int) -> None:
    progress = asyncio.create_task(_show_progress(run, total))
    try:
        await run.play()
    finally:
        progress.cancel()
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


async def _show_progress(run: Run, total: int) -> None:
    is_terminal, started, tally = sys.stderr.isatty(), monotonic(), run.tally
    while True:
        await asyncio.sleep(1 if is_terminal else _SECONDS_PER_LOG_LINE)
        line = (
            f"{monotonic() - started:.0f} s: {tally.requests} of {total} done, "
            f"{tally.sent - tally.requests} open, {tally.errors} failed"
        )
        if tally.is_behind:
            line += f", {tally.late} sent late (cannot keep up)"
        print(f"\r\x1b[K{line}" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)


def _publish(args: argparse.Namespace, earlier: list[tuple[str, Report]], reports: list[Report]) -> None:
    lines = "".join(f"{report.model_dump_json()}\n" for report in reports)
    columns = [*earlier, *((report.url, report) for report in reports)]
    if args.json:
        print(lines, end="")
    else:
        print(table(zip(*_columns(columns), strict=True)), flush=True)
    for name, report in columns:
        place = f"{name}: " if len(columns) > 1 else ""
        for kind, failures in report.errors_by_kind.items():
            _say(f"{place}{failures.count} failed ({kind}): {failures.example}")
        for warning in report.warnings:
            _say(f"Warning: {place}{warning}")
    if len({(report.trace, report.speed, report.requests) for _, report in columns}) > 1:
        _say("Warning: These runs differ in their trace, their speed or their number of requests.")
    if args.output:
        _save(args.output, lines, "w")


def _columns(reports: list[tuple[str, Report]]) -> list[Sequence[object]]:
    figures = [{"": name, **dict(_figures(report))} for name, report in reports]
    return [list(figures[0]), *(list(each.values()) for each in figures)]


def _figures(report: Report) -> Iterator[tuple[str, object]]:
    yield "Requests", report.requests
    yield "Errors", report.errors
    yield "Run time", duration(report.seconds)
    yield from _times("First token", report.ttft, "mean", "p50", "p90", "p99")
    yield from _times("Gap between tokens", report.token_gap, "mean", "p50", "p99")
    yield from _times("Whole reply", report.total_time, "mean", "p99")
    yield "Requests a second", f"{report.requests_per_second:,.2f}"
    yield "Input tokens a second", f"{report.input_tokens_per_second:,.0f}"
    yield "Output tokens a second", f"{report.output_tokens_per_second:,.0f}"
    yield "Cache hits", percent(report.hit_rate)


def _times(title: str, times: Times | None, *names: str) -> Iterator[tuple[str, object]]:
    for name in names:
        yield f"{title}, {name}", duration(getattr(times, name)) if times else None


def _load(path: Path) -> list[Report]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    # A tool such as jq spreads one report over many lines.
    for documents in ([content], content.strip().split(b"\n")):
        with suppress(ValidationError):
            return [Report.model_validate_json(document) for document in documents]
    raise CommandError(f"{path} does not hold the figures of a replay; save them with -o")


def _check_output(path: Path, trace: Path) -> None:
    """A long run must not end in figures that cannot be saved."""
    _save(path, "", "a")
    if path.samefile(trace):
        raise CommandError(f"{path} is the trace; name another file for the figures")


def _save(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
