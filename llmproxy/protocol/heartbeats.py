"""What keeps a client waiting on a silent stream, without disturbing it.

Load balancers and the SDKs count any byte. OpenAI's stream helpers raise at an event that comes before
`response.created`, and programs index a chunk's `choices[0]`, so OpenAI's APIs get a comment. Codex alone
counts only events, and it skips those that it does not know.
"""

from collections.abc import Mapping

from llmproxy.protocol.routes import Api

HEARTBEAT = b": keep-alive\n\n"
PING = b'event: ping\ndata: {"type": "ping"}\n\n'
# OpenAI's own service sends this event. Ours has no sequence number, so the server's stay without a gap.
KEEPALIVE = b'event: keepalive\ndata: {"type":"keepalive"}\n\n'


def heartbeat_for(api: Api, headers: Mapping[str, str]) -> bytes:
    if api is Api.MESSAGES:
        return PING
    return KEEPALIVE if api is Api.RESPONSES and _is_codex(headers) else HEARTBEAT


def _is_codex(headers: Mapping[str, str]) -> bool:
    """A program that embeds Codex puts its own name in `originator`. Others send that through an SDK."""
    if "X-Stainless-Lang" in headers:
        return False
    return "originator" in headers or "codex" in headers.get("User-Agent", "").lower()
