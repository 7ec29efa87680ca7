"""`llmproxy batch` runs a file of requests as a batch job, and writes the results in the file's order."""

import argparse
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="the requests, in the JSONL of OpenAI's Batch API")
    add("--url", default="http://127.0.0.1:8080", help="the gateway (default: %(default)s)")
    add("--key", default=os.environ.get("OPENAI_API_KEY", ""), help="a client key (default: OPENAI_API_KEY)")
    add("-o", "--output", metavar="RESULTS", type=Path, help="default: FILE, ending in .results.jsonl")
    add("--json", action="store_true", help="print the ended batch as JSON")


def run(args: argparse.Namespace) -> int:
    from llmproxy.cli.batch_job import run_job

    return run_job(
        args.file, args.output or args.file.with_suffix(".results.jsonl"), args.url, args.key, args.json
    )
