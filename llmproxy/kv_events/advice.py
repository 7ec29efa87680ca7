"""Why a server's KV events are not in use, and what to do about it."""

from llmproxy.protocol.errors import quoted

_SO = "so its cache is only estimated"

NO_EXTRA = (
    f"It publishes KV events, but the packages that read them are not installed, {_SO}. "
    "In llmproxy's source, run `pip install '.[events]'`, or set `kv_events: false` on the pool."
)
UNREADABLE = (
    f"Its KV events cannot be read, {_SO}. Check that the port belongs to vLLM's publisher, "
    "or set `kv_events: false` on the pool."
)
NO_TAGS = (
    f"Its KV events do not say which request a block belongs to, {_SO}. "
    "Upgrade vLLM, or set `kv_events: false` on the pool."
)
IGNORED = (
    f"Its KV events show none of the requests that it was sent, {_SO}. Check that the port belongs to this "
    "server, that the header X-Session-ID reaches it, and that clients put no `session_id` in their bodies."
)


def unreachable(address: str, cause: str) -> str:
    return (
        f"Its KV events cannot be reached at {quoted(address)} ({cause}), {_SO}. In --kv-events-config, give "
        "an endpoint with a star for its host, such as tcp://*:5557, and let the proxy reach that port."
    )
