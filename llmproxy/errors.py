class CommandError(Exception):
    """Ends a command with this message and exit code 1, and no traceback."""
