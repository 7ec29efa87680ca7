"""An endpoint as discovery reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class EndpointSpec:
    host: str  # A name or an IP address, without brackets.
    port: int
    # The name is shown in headers, metrics and logs. It is printable ASCII, and the same on every replica.
    name: str
    tls: bool = False
    # The path goes before every route. It is empty, or has a leading and no trailing slash.
    path: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # The name for `Host` and the certificate check, when `host` is an address that it resolved to.
    server_name: str = ""
    # The machine it runs on, as far as the source knows. A hostname label wins over this.
    hostname: str = ""

    @cached_property
    def url(self) -> str:
        scheme = "https" if self.tls else "http"
        return f"{scheme}://{authority(self.host, self.port)}{self.path}"

    @cached_property
    def host_header(self) -> str:
        return authority(self.server_name or self.host, self.port)


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
