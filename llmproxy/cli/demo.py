"""`llmproxy demo`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="port of the gateway (default: 8080, or a free one)")


def run(args: argparse.Namespace) -> int:
    from llmproxy.demo.run import run_demo

    run_demo(args.port)
    return 0
