"""The response headers that tell a client which endpoint, and which model, answered it."""

from urllib.parse import quote

from llmproxy.dispatch.fallbacks import Fallbacks
from llmproxy.fleet.lease import Lease
from llmproxy.relay.reply import ClientReply


def say_who_answers(
    reply: ClientReply, lease: Lease, model: str, prefill_endpoint: str, fallbacks: Fallbacks | None
) -> None:
    reply.attempt_headers = f"X-LLMProxy-Endpoint: {lease.endpoint.name}\r\n"
    if prefill_endpoint:
        reply.attempt_headers += f"X-LLMProxy-Prefill-Endpoint: {prefill_endpoint}\r\n"
    if fallbacks:
        model, pool = (quote(name, safe="/:@") for name in (model, lease.pool.name))
        lines = f"X-LLMProxy-Model: {model}\r\nX-LLMProxy-Pool: {pool}\r\n"
        # A head that goes out with a heartbeat must not name a model that may yet be replaced.
        reply.attempt_headers += lines if fallbacks.is_last else ""
        reply.content_headers = "" if fallbacks.is_last else lines
