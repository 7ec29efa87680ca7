"""Lets pages from the configured origins call the proxy."""

from collections.abc import Mapping

from llmproxy.contract import Settings

_EXPOSED = ", ".join(
    (
        *("X-Request-Id", "request-id", "X-LLMProxy-Endpoint", "X-LLMProxy-Model", "X-LLMProxy-Pool"),
        *("X-LLMProxy-Prefill-Endpoint", "Retry-After", "x-should-retry"),
    )
)


def cors_headers(settings: Settings, headers: Mapping[str, str], preflight: bool) -> str:
    origin = headers.get("Origin", "")
    if not origin or not any(allowed.rstrip("/") in ("*", origin) for allowed in settings.cors_origins):
        return "Vary: Origin\r\n"
    lines = f"Vary: Origin\r\nAccess-Control-Allow-Origin: {origin}\r\n"
    if preflight:
        asked = headers.get("Access-Control-Request-Headers", "")
        lines += (
            f"Access-Control-Allow-Methods: GET, POST, DELETE\r\nAccess-Control-Allow-Headers: {asked}\r\n"
        )
        lines += "Access-Control-Max-Age: 600\r\n"
    else:
        lines += f"Access-Control-Expose-Headers: {', '.join(settings.exposed_headers)}, {_EXPOSED}\r\n"
    return lines
