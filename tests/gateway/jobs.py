"""Work for a worker process, in a module that is quick to import there."""

import json
import os
import time
from pathlib import Path


def process_id(body):
    return os.getpid()


def crash(body):
    os._exit(1)


def read_when_told(body, *arguments):
    """Leaves a file where the body says, and parses once that folder has a file named `go`."""
    from llmproxy.protocol.body import read_body

    mark = Path(json.loads(body)["user"])
    mark.touch()
    while not mark.with_name("go").exists():
        time.sleep(0.01)
    return read_body(body, *arguments)
