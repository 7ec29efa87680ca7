"""Work for a worker process, in a module that is quick to import there."""

import os


def process_id(body):
    return os.getpid()


def crash(body):
    os._exit(1)
