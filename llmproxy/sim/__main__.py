"""`python -m llmproxy.sim` is `llmproxy sim` without the rest of the command line."""

import argparse

from llmproxy.sim.command import add_arguments, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="llmproxy sim", description="One simulated vLLM server.")
    add_arguments(parser)
    raise SystemExit(run(parser.parse_args()))
