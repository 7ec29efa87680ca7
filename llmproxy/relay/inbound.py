"""What a span says about how a request arrived. It is gathered only while tracing is on."""

from aiohttp import web

from llmproxy.contract import Inbound

# A client chooses these texts, and a record outlives its request.
_MAX_TEXT = 512


def read_inbound(request: web.BaseRequest) -> Inbound:
    def header(name: str) -> str:
        return request.headers.get(name, "")[:_MAX_TEXT]

    return Inbound(
        scheme=request.scheme,
        query=request.raw_path.partition("?")[2][:_MAX_TEXT],
        http_version=f"{request.version.major}.{request.version.minor}",
        host=header("Host"),
        user_agent=header("User-Agent"),
        traceparent=header("traceparent"),
    )
