"""An event loop on which time passes only when nothing is left to run, so minutes take a moment."""

import asyncio
import selectors
import sys
import time
from contextlib import ExitStack
from unittest import mock


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and no timer is set"
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


def run_in_virtual_time(coroutine):
    """The product's modules read the same clock meanwhile."""
    loop = _Loop()
    with ExitStack() as patches, asyncio.Runner(loop_factory=lambda: loop) as runner:
        for name, module in list(sys.modules.items()):
            if name.startswith("llmproxy") and getattr(module, "monotonic", None) is time.monotonic:
                patches.enter_context(mock.patch.object(module, "monotonic", loop.time))
        return runner.run(coroutine)
