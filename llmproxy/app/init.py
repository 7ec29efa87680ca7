"""What a container's first process owes the others: it inherits every orphan, and must reap it."""

import os
import signal
from contextlib import suppress

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def is_first_process() -> bool:
    return os.getpid() == 1


def leave_init_behind() -> None:
    """Returns in a new child. The parent passes signals on to it, reaps orphans, and ends as the child does.

    The proxy cannot reap orphans itself, because it would also take the exit statuses of activators'
    commands from those who wait for them. Call this before any thread is started.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    child = os.fork()
    if child:
        for number in _PASSED_ON:
            signal.signal(number, lambda received, _: _pass_on(child, received))
    else:
        # Ctrl-C goes to a whole process group, and would count as two signals if it were passed on as well.
        os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    while child:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def _pass_on(child: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, number)
