"""What a request asks of the engine beside its prompt and its limits."""

from dataclasses import dataclass

from aiohttp import web

from llmproxy.sim.bodies import Body, optional


@dataclass(frozen=True)
class Hints:
    rank: int | None = None
    session_id: str | None = None
    # The KV events name the blocks that the request reused too.
    full_report: bool = False


def read_hints(request: web.Request, body: Body) -> Hints:
    extra = optional(body, "vllm_xargs", dict) or {}
    return Hints(
        rank=_rank(request),
        session_id=optional(body, "session_id", str) or request.headers.get("X-Session-ID") or None,
        full_report=extra.get("kv_cache_report_mode") == "full",
    )


def _rank(request: web.Request) -> int | None:
    """As in vLLM, a header that is not an integer is ignored."""
    try:
        return int(request.headers.get("X-data-parallel-rank", ""))
    except ValueError:
        return None
