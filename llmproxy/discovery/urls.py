"""Reads an endpoint's URL the way people type it."""

import ipaddress
import re
from urllib.parse import quote

from llmproxy.config.urls import PORT_ADVICE, parse_http_url
from llmproxy.protocol.endpoint_spec import EndpointSpec, authority

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
# People copy these endings along with the address, from an SDK's `base_url` or from a curl command.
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
    """Gives the canonical spelling of a host name or an IP address, so that equal hosts compare equal."""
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
    if not text.isprintable() or re.search(r"[ ,;]", text):
        raise ValueError("write one URL, such as http://gpu-1:8000, with no spaces, commas or semicolons")
    has_scheme = bool(_SCHEME.match(text))
    absolute = text if has_scheme else f"http://{text}"
    url = parse_http_url(absolute)
    host = parse_host(url.raw_host or "")
    # A colon with no port is most likely an empty variable, which yarl would read as the default port.
    if url.explicit_port == 0 or absolute.split("/")[2].endswith(":"):
        raise ValueError(PORT_ADVICE)
    if url.explicit_port is None and not has_scheme:
        # This could mean HTTP's 80 or vLLM's 8000, and a stray word in a file must not pass for an endpoint.
        raise ValueError(f"add the port, as in {authority(host, 8000)}, or begin it with http:// for port 80")
    port = url.explicit_port or _DEFAULT_PORTS[url.scheme]
    path = _API_SUFFIX.sub("", url.raw_path.rstrip("/")).rstrip("/")
    path = quote(path, safe="/%:+=~!$&*()")
    return EndpointSpec(host, port, name=authority(host, port) + path, tls=url.scheme == "https", path=path)
