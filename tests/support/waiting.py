import asyncio
import inspect
import time


async def eventually(check, timeout=15, what=None):
    """Polls `check`, which may be async, until it gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout} s: {what or inspect.getsource(check).strip()}")
        await asyncio.sleep(0.02)
