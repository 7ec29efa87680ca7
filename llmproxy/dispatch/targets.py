"""What a relay is told of an endpoint, and what a client is told of who answers it."""

from urllib.parse import quote

from llmproxy.config.schema import ClientKey
from llmproxy.contract import Prefill, Target
from llmproxy.dispatch.fallbacks import Fallbacks
from llmproxy.dispatch.keyring import may_raise_priority
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.header_names import CREDENTIALS, PRIORITY, RANK
from llmproxy.protocol.routes import RESPONSES_PATH
from llmproxy.scheduling.request import Request

_NONE: frozenset[bytes] = frozenset()


def target_of(lease: Lease, request: Request, key: ClientKey | None, is_prefill: bool = False) -> Target:
    dropped = CREDENTIALS if key else _NONE
    if not may_raise_priority(key) and _raises_priority(request):
        dropped |= {PRIORITY.lower().encode()}
    if is_prefill:
        dropped |= {RANK.lower().encode()}  # A client that names a rank means one of its decode server.
    listed = lease.endpoint.vllm_model if request.path.startswith(RESPONSES_PATH) else None
    checkpoint = str(listed.root) if listed else ""
    is_known_engine = lease.endpoint.metrics is not None
    return Target(lease.endpoint.spec, lease.pinned_rank, lease.tag, dropped, checkpoint, is_known_engine)


def attribution(
    lease: Lease, model: str, prefill: Prefill | None, fallbacks: Fallbacks | None
) -> tuple[str, str]:
    """Gives the header lines that are true at once, and those that are true only once content goes out."""
    lines = f"X-LLMProxy-Endpoint: {lease.endpoint.name}\r\n"
    if prefill:
        lines += f"X-LLMProxy-Prefill-Endpoint: {prefill.target.spec.name}\r\n"
    if not fallbacks:
        return lines, ""
    of_model = (
        f"X-LLMProxy-Model: {quote(model, '/:@')}\r\nX-LLMProxy-Pool: {quote(lease.pool.name, '/:@')}\r\n"
    )
    # A head that goes out with a heartbeat must not name a model that may yet be replaced.
    return (lines + of_model, "") if fallbacks.is_last else (lines, of_model)


def _raises_priority(request: Request) -> bool:
    """The header may be repeated, and the engine may read any one."""
    headers = request.headers
    return PRIORITY in headers and any(
        "-" in value for name, value in headers.items() if name.lower() == PRIORITY.lower()
    )
