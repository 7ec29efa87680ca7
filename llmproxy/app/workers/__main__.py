"""A worker's process. The dispatcher starts it, and names the descriptors of its link and its channel."""

import sys

from llmproxy.app.workers.worker import main

if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
