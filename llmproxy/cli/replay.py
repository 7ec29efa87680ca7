"""`llmproxy replay` sends a trace to any OpenAI-compatible address, and reports how it was served."""

import argparse
import math
import re
from pathlib import Path

from llmproxy.config.urls import parse_http_url
from llmproxy.config.values import parse_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        type=Path,
        help="a recording, or a trace in Mooncake's format; may be gzipped",
    )
    add(
        "--url",
        action="append",
        required=True,
        type=_url,
        help="where to send it; repeat it to try several in turn, and see them side by side",
    )
    add(
        "--model",
        action="append",
        default=[],
        metavar="NAME",
        help="the model; repeat it for a recording's models 0, 1 and so on (default: the first listed)",
    )
    add(
        "--key",
        action="append",
        help="a client key; repeat it for a recording's keys 0, 1 and so on (default: OPENAI_API_KEY)",
    )
    add("--speed", type=_speed, default=1.0, metavar="N", help="go N times as fast as the trace (default: 1)")
    add("--first", type=_duration, metavar="TIME", help="send only this much of the trace, such as 10m")
    add("--timeout", type=_duration, default=600.0, metavar="TIME", help="for each request (default: 10m)")
    add(
        "--block-size",
        type=_block_size,
        default=512,
        metavar="TOKENS",
        help="what each of a trace's hash_ids stands for (default: %(default)s)",
    )
    add(
        "--session-header",
        type=_header_name,
        default="Session-ID",
        metavar="NAME",
        help="names a conversation, if its client did (default: %(default)s)",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="also save the figures here, as --json prints them")
    add(
        "--compare",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="show the figures that an earlier run saved beside this one's; repeatable",
    )
    add("--json", action="store_true", help="print a line of JSON for each URL, with times in seconds")


def run(args: argparse.Namespace) -> int:
    from llmproxy.cli.replay_runs import run_all

    return run_all(args)


def _url(text: str) -> str:
    try:
        url = parse_http_url(text.strip())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if url.raw_user or url.raw_password or url.raw_query_string or url.raw_fragment:
        raise argparse.ArgumentTypeError("leave out any login or query; a key goes in --key")
    return str(url).rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


def _speed(text: str) -> float:
    try:
        speed = float(text.removesuffix("x"))
    except ValueError:
        speed = math.nan
    if not 0 < speed < math.inf:
        raise argparse.ArgumentTypeError("write a number above 0, such as 2 or 0.5")
    return speed


def _duration(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("write a time above 0, such as 90s or 10m")
    return seconds


def _block_size(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError("write a number of tokens, such as 16 or 512")
    return int(text)


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise argparse.ArgumentTypeError("use letters, digits, - and _")
    return text
