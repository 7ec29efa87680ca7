"""Opens the gateway's port."""

import socket

from llmproxy.config.values import Address
from llmproxy.errors import cannot_listen

BACKLOG = 4096


def bind(address: Address, reuse_port: bool) -> list[socket.socket]:
    """Listens on every address of the host's name, on one port. Raises CommandError."""
    sockets: list[socket.socket] = []
    port = address.port
    try:
        found = socket.getaddrinfo(address.host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, *_, (host, _, *scope) in dict.fromkeys(found):
            place = (host, port, *scope)
            sockets.append(socket.create_server(place, family=family, backlog=BACKLOG, reuse_port=reuse_port))
            sockets[-1].setblocking(False)
            port = sockets[0].getsockname()[1]
    except OSError as error:
        raise cannot_listen(address, error, "--host or --port") from None
    return sockets
