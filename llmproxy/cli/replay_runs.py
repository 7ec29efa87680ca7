"""Runs `llmproxy replay` for each URL, and shows its progress and its figures."""

import argparse
import asyncio
import gc
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from time import monotonic

import uvloop
from pydantic import ValidationError

from llmproxy.app.tuning import raise_file_limit
from llmproxy.cli.tables import duration, percent, table
from llmproxy.config.schema import Criticality
from llmproxy.errors import CommandError
from llmproxy.planning.replay.report import Report, Times
from llmproxy.planning.replay.run import Options, Run
from llmproxy.planning.replay.target import Target, find_targets
from llmproxy.planning.trace import Line, read_trace
from llmproxy.protocol.routes import Api
from llmproxy.telemetry.printable import printable

_TEXT_APIS = (Api.CHAT, Api.COMPLETIONS, Api.MESSAGES, Api.RESPONSES)
_SECONDS_PER_LOG_LINE = 10  # A terminal's one line is written anew every second.


def run_all(args: argparse.Namespace) -> int:
    """Gives 1 if a run had no good reply. After Ctrl-C or SIGTERM, it reports on those that had ended."""
    earlier = [(path.name, report) for path in args.compare for report in _load(path)]
    trace = _requests(args.trace, args.first, args.block_size)
    keys = [key.strip() for key in args.key or [os.environ.get("OPENAI_API_KEY", "")]]
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise CommandError("the key has characters that no HTTP header can carry")
    targets = uvloop.run(find_targets(args.url, args.model, keys))
    if args.output:
        _check_output(args.output, args.trace)
    _note_mismatches(trace, targets)
    raise_file_limit()
    gc.freeze()  # A collection that went through a long trace would count as the server's latency.
    options = Options(args.speed, args.timeout, args.block_size, args.session_header)
    seconds = trace[-1].timestamp / 1000 / args.speed
    reports: list[Report] = []
    stop_signal = 0
    for target in targets:
        run = Run(trace, target, options)
        models = ", ".join(model.name for model in target.models)
        _say(f"Sending {len(trace)} requests over {seconds:.0f} s to {target.url}, for {models}.")
        started = monotonic()
        stop_signal = uvloop.run(_play(run, len(trace)))
        reports.append(run.tally.report(target, args.trace.name, args.speed, monotonic() - started))
        if stop_signal:
            reports[-1].warnings.append(
                f"It was stopped after {run.tally.requests} of {len(trace)} requests."
            )
            break
    try:
        _show(earlier, reports, args.json)
    finally:  # The figures are saved even if nobody reads the output any more.
        if args.output:
            _save(args.output, _json_lines(reports), "w")
    return (
        128 + stop_signal if stop_signal else int(any(report.errors == report.requests for report in reports))
    )


def _requests(path: Path, first: float | None, block_tokens: int) -> list[Line]:
    lines = [line for line in read_trace(path) if first is None or line.timestamp < first * 1000]
    trace = [line for line in lines if not _reason_to_skip(line)]
    for reason, skipped in Counter(filter(None, map(_reason_to_skip, lines))).items():
        _say(f"Leaving out {skipped} of {len(lines)} requests, {reason}.")
    if not trace:
        raise CommandError(f"{path} has no request that can be replayed")
    if odd := sum((len(line.hash_ids) - 1) * block_tokens > line.input_length for line in trace):
        _say(f"Warning: {odd} requests have more hash_ids than blocks of {block_tokens}. Check --block-size.")
    return trace


def _reason_to_skip(line: Line) -> str:
    if 400 <= line.status < 499 and line.status not in (408, 429):
        return "refused as invalid when they were recorded"  # No fleet would have worked on them.
    if line.api not in _TEXT_APIS:
        return "such as embeddings, that generate no text"
    if line.criticality == Criticality.BACKGROUND:
        return "background work that only filled idle time"  # Sent as they are, they would slow the others.
    return ""


def _note_mismatches(trace: Sequence[Line], targets: Sequence[Target]) -> None:
    for target in targets:
        for model in target.models:
            if not model.is_listed:
                _say(f"Warning: {target.url} does not list the model {model.name}. Check --url and --model.")
    runs = len({line.run for line in trace})
    for kind, recorded, given in (
        ("model", {line.model for line in trace}, targets[0].models),
        ("key", {line.key for line in trace}, targets[0].keys),
    ):
        if len(recorded) > len(given):
            _say(f"The trace has {len(recorded)} {kind}s, but uses {len(given)} here. Repeat --{kind}.")
        if runs > 1 and len(given) > 1:
            _say(f"Warning: The trace joins {runs} recordings, and each numbers its {kind}s anew.")


async def _play(run: Run, total: int) -> int:
    """Gives the signal that stopped the run, or 0."""
    playing = asyncio.create_task(run.play())
    progress = asyncio.create_task(_show_progress(run, total))
    stop_signal = 0

    def stop(number: int) -> None:
        nonlocal stop_signal
        stop_signal = number
        playing.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        with suppress(asyncio.CancelledError):
            await playing
        return stop_signal
    finally:
        progress.cancel()
        _erase_progress()


async def _show_progress(run: Run, total: int) -> None:
    """Each kind of error is shown at once, so that nobody waits for the end of a run that is set up wrong."""
    is_terminal, started, tally = sys.stderr.isatty(), monotonic(), run.tally
    kinds_shown = 0
    for second in count(1):
        await asyncio.sleep(1)
        for kind, failures in list(tally.failures.items())[kinds_shown:]:
            _erase_progress()
            _say(f"A request failed ({kind}): {failures.example}")
        kinds_shown = len(tally.failures)
        if not is_terminal and second % _SECONDS_PER_LOG_LINE:
            continue
        line = (
            f"{monotonic() - started:.0f} s: {tally.requests} of {total} done, "
            f"{tally.sent - tally.requests} open, {tally.errors} failed"
        )
        if tally.is_behind:
            line += f", {tally.late} sent late (cannot keep up)"
        _erase_progress()
        print(line, end="" if is_terminal else "\n", file=sys.stderr, flush=True)


def _erase_progress() -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _json_lines(reports: list[Report]) -> str:
    return "".join(f"{report.model_dump_json()}\n" for report in reports)


def _show(earlier: list[tuple[str, Report]], reports: list[Report], as_json: bool) -> None:
    columns = [*earlier, *((report.url, report) for report in reports)]
    if as_json:
        print(_json_lines(reports), end="")
    else:
        print(table(zip(*_columns(columns), strict=True)), flush=True)
    for name, report in columns:
        place = f"{name}: " if len(columns) > 1 else ""
        for kind, failures in report.errors_by_kind.items():
            _say(f"{place}{failures.count} failed ({kind}): {failures.example}")
        for warning in report.warnings:
            _say(f"Warning: {place}{warning}")
    for setting in ("trace", "speed", "requests", "models"):
        values = [str(getattr(report, setting)) for _, report in columns]
        if len(set(values)) > 1:
            _say(f"Warning: These runs differ in their {setting}: {', '.join(values)}.")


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
