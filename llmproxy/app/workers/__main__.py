"""A worker's process. The supervisor starts it, and names the descriptor of its `Launch`."""

import sys

from llmproxy.app.workers.worker import main

if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
