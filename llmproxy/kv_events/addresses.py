"""Turns the address that a publisher listens on into one that we can connect to."""

import ipaddress
import re

from llmproxy.protocol.endpoint_spec import EndpointSpec, authority

_TCP = re.compile(r"tcp://\[?([\w.:*-]{1,253}?)\]?:(\d{1,5})")
_IPC = re.compile(r"ipc://[ -~]{1,200}")


def reachable(address: str, spec: EndpointSpec) -> str | None:
    """Gives None for an address that means nothing from here."""
    if tcp := _TCP.fullmatch(address):
        host, port = tcp.groups()
        # Any other host is the machine of a rank that runs apart from its API server.
        return f"tcp://{authority(spec.host if host == '*' or _is_own(host) else host, int(port))}"
    return address if _IPC.fullmatch(address) and _is_own(spec.host) else None


def _is_own(host: str) -> bool:
    """Whether a machine means itself by it."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
