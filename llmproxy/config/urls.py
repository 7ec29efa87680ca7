"""Splits the URLs that operators write. No error quotes the URL, because any part may be a secret."""

import ipaddress
import re
from urllib.parse import quote

from yarl import URL

PORT_ADVICE = (
    "after the host's colon, write a port from 1 to 65535; an IPv6 address goes in brackets, as in [::1]:8000"
)
_HOST_ADVICE = "the host cannot be read; write a name or an address, such as gpu-1, 10.0.0.7 or [::1]"

_LOGIN = re.compile(r"^([^/?#]*//)([^/?#]*)@")
_BRACKETED_IPV4 = re.compile(r"^([^/?#]*//(?:[^/?#]*@)?)\[([0-9.]+)\](?=[:/?#]|$)")


def parse_url(text: str) -> URL:
    """Gives a URL that has a host, or raises ValueError with the fix.

    Nothing is normalised, so read the `raw_` parts. An endpoint's name contains its path as it was written.
    """
    # People paste passwords that have a bracket or a backslash, which yarl takes only percent-encoded.
    text = _LOGIN.sub(lambda match: f"{match[1]}{quote(match[2], safe='%:')}@", text)
    # yarl would silently drop a tab or a line break, even from a password.
    text = re.sub(r"[\t\r\n]", lambda match: quote(match[0]), text)
    # A template such as `[${POD_IP}]:8000` brackets an address of either family, and yarl allows only IPv6.
    text = _BRACKETED_IPV4.sub(r"\1\2", text)
    try:
        url = URL(text, encoded=True)
    except (ValueError, IndexError):
        raise ValueError(_HOST_ADVICE) from None
    try:
        host = url.raw_host  # yarl reads the port only now, along with the host.
    except ValueError:
        raise ValueError(PORT_ADVICE) from None
    if not host:
        raise ValueError("it has no host; write HOST:PORT, such as 127.0.0.1:8000")
    if ":" in host:
        try:
            ipaddress.IPv6Address(host)
        except ValueError:
            raise ValueError(_HOST_ADVICE) from None
    return url


def parse_http_url(text: str) -> URL:
    """Works like `parse_url`, and requires the scheme http or https."""
    if not text.lstrip().lower().startswith(("http://", "https://")):
        raise ValueError("begin it with http:// or https://")
    return parse_url(text)
