"""`llmproxy demo` runs a simulated fleet behind the gateway."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="port of the gateway (default: 8080, or a free one)")
    parser.add_argument(
        "--admin",
        metavar="HOST:PORT",
        help="loopback address of the dashboard (default: port 8081, or a free one)",
    )


def run(args: argparse.Namespace) -> int:
    from llmproxy.demo.run import run_demo

    run_demo(args.port, args.admin)
    return 0
