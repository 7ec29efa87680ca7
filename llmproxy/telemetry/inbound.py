"""What a span says about how a request arrived. It is gathered only while tracing is on."""

from typing import NamedTuple

from aiohttp import web

# A client chooses these texts, and a record outlives its request. W3C Trace Context asks for 512 at least.
_MAX_TEXT = 512


class Inbound(NamedTuple):
    scheme: str
    query: str
    http_version: str
    host: str  # The `Host` header.
    client_address: str
    user_agent: str
    traceparent: str
    tracestate: str


def read_inbound(request: web.BaseRequest) -> Inbound:
    def header(name: str) -> str:
        return request.headers.get(name, "")[:_MAX_TEXT]

    return Inbound(
        scheme=request.scheme,
        query=request.raw_path.partition("?")[2][:_MAX_TEXT],
        http_version=f"{request.version.major}.{request.version.minor}",
        host=header("Host"),
        client_address=request.remote or "",
        user_agent=header("User-Agent"),
        traceparent=header("traceparent"),
        tracestate=",".join(request.headers.getall("tracestate", ()))[:_MAX_TEXT],
    )
