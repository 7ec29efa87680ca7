"""Reads an endpoint's URL the way people type it."""

import ipaddress
import re
from urllib.parse import quote

from llmproxy.fleet.spec import EndpointSpec, authority

_DEFAULT_PORTS = {"http": 80, "https": 443}
_URL = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+.-]*)://)?(?P<host>\[[^\]/]*\]|[^:/]*)(?::(?P<port>[^/]*))?(?P<path>/.*)?",
    re.IGNORECASE,
)
_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
# What people copy along with the address from an SDK's `base_url` or from a curl command.
_API_SUFFIX = re.compile(r"/v1(?:/(?:chat/completions|completions|embeddings|responses|messages|models))?$")
_LONGEST_URL = 2048


def parse_endpoint(text: str) -> EndpointSpec:
    """Raises ValueError with the fix. No message repeats a part of the URL that may be a secret."""
    text = text.strip()
    if "@" in text:
        raise ValueError("the URL has credentials in it; remove them and set the pool's api_key instead")
    if "?" in text or "#" in text:
        raise ValueError("the URL has a query or a fragment; remove everything from the ? or # on")
    if len(text) > _LONGEST_URL:
        raise ValueError(
            f"the URL is longer than {_LONGEST_URL} characters; write one such as http://gpu-1:8000"
        )
    try:
        return _parse(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not an endpoint's URL: {error}") from None


def parse_host(text: str) -> str:
    """Gives the one spelling of a host name or an IP address."""
    try:
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        pass
    try:
        name = text.lower().encode("idna").decode()
    except UnicodeError:
        name = ""
    # A numeric last label is a mistyped address, which the system's resolver may read as some other one.
    if not _HOST_NAME.fullmatch(name) or len(name) > 253 or name.rstrip(".").rpartition(".")[2].isdigit():
        raise ValueError(f"{text!r} is not a host; write a name or an address, such as gpu-1 or 10.0.0.7")
    return name


def _parse(text: str) -> EndpointSpec:
    match = _URL.fullmatch(text)
    if not match or not text.isprintable() or re.search(r"[ ,;]", text):
        raise ValueError("write one URL, such as http://gpu-1:8000, with no spaces, commas or semicolons")
    if ":" in (match["port"] or ""):
        raise ValueError("it has too many colons; an IPv6 address goes in brackets, as in [::1]:8000")
    scheme = (match["scheme"] or "http").lower()
    if scheme not in _DEFAULT_PORTS:
        raise ValueError("begin it with http:// or https://")
    if not match["host"]:
        raise ValueError("it has no host; write HOST:PORT, such as 127.0.0.1:8000")
    host = parse_host(match["host"])
    if match["port"] is None and not match["scheme"]:
        # This could mean HTTP's 80 or vLLM's 8000, and a stray word in a file must not pass for an endpoint.
        raise ValueError(f"add the port, as in {authority(host, 8000)}, or begin it with http:// for port 80")
    port = _DEFAULT_PORTS[scheme] if match["port"] is None else _port(match["port"])
    path = _API_SUFFIX.sub("", (match["path"] or "").rstrip("/")).rstrip("/")
    path = quote(path, safe="/%:+=~!$&*()")
    return EndpointSpec(host, port, name=authority(host, port) + path, tls=scheme == "https", path=path)


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 65536):
        raise ValueError("after the host's colon, write a port from 1 to 65535")
    return int(text)
