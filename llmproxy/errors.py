import os


class CommandError(Exception):
    """Ends a command with this message and exit code 1, and no traceback."""


def cannot_listen(address: object, error: OSError, flags: str) -> CommandError:
    # asyncio's own text for a failed bind repeats the address. A failed look-up has a negative errno.
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
    return CommandError(f"cannot listen on {address}: {cause}; choose another {flags}")
