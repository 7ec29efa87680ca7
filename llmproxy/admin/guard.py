"""Who may use the admin listener.

The key travels in a header that browsers never add by themselves, so no other site can borrow it.
Without a key the listener is on loopback, where the operator's own browser is the way in: a page can
send requests to it, or have its own name resolve to it (DNS rebinding).
"""

from collections.abc import Mapping
from types import MappingProxyType

from llmproxy.config.urls import parse_url
from llmproxy.config.values import Address
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.keys import key_digest, presented_keys

SECURITY_HEADERS = MappingProxyType(
    {
        "Content-Security-Policy": (
            "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
        ),
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "X-Frame-Options": "DENY",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
)


def check_host(headers: Mapping[str, str]) -> None:
    """Refuses a Host that is not loopback. Any port is accepted, so that a tunnel works."""
    try:
        host = parse_url("http://" + headers.get("Host", "localhost")).raw_host or ""
    except ValueError:
        host = ""
    if not Address(host.lower(), 0).is_loopback:
        message = "Without an admin key, only localhost and loopback addresses are accepted as Host."
        raise Refused(403, "foreign_host", message)


def check_site(headers: Mapping[str, str]) -> None:
    """Refuses a request that another site's page has made.

    A browser sends Sec-Fetch-Site, or only Origin if it is old or speaks plain HTTP. Other clients send
    neither header, and are accepted.
    """
    if site := headers.get("Sec-Fetch-Site"):
        same_origin = site in ("same-origin", "none")
    else:
        origin = headers.get("Origin")
        same_origin = origin is None or origin.partition("://")[2] == headers.get("Host")
    if not same_origin:
        raise Refused(403, "cross_site", "Requests from another site's page are not accepted.")


def has_key(headers: Mapping[str, str], digest: bytes) -> bool:
    return any(key_digest(key) == digest for key in presented_keys(headers))
