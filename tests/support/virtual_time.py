"""An event loop on which time passes only when nothing is left to run, so minutes take a moment."""

import asyncio
import selectors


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
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(coroutine)
