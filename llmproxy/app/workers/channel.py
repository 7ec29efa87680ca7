"""Passes clients' connections from the dispatcher to a worker. Each byte on the channel carries one."""

import socket
from collections.abc import Iterator
from contextlib import suppress


def hand_over(channel: socket.socket, connection: socket.socket) -> bool:
    """Gives False if too many connections are waiting already."""
    try:
        socket.send_fds(channel, [b"c"], [connection.fileno()])
    except OSError:
        return False
    return True


def waiting_connections(channel: socket.socket) -> Iterator[socket.socket]:
    with suppress(OSError):
        while True:
            data, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not data:
                return
            # The kernel closes a connection for which this process has no descriptor left.
            for descriptor in descriptors:
                connection = socket.socket(fileno=descriptor)
                connection.set_inheritable(False)
                yield connection
