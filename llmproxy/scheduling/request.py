"""A request as plugins see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.topology import Place


@dataclass(slots=True, eq=False)
class Request:
    """The fields down to `session_endpoint`, `dry_run` and `cached_tokens` are public, to read."""

    pool: Pool
    model: str  # the name that the endpoints know, after aliases and targets
    path: str = "/v1/chat/completions"
    headers: Mapping[str, str] = field(default_factory=dict)  # in any letter case
    criticality: Criticality = Criticality.STANDARD
    stream: bool = False
    prompt_tokens: int = 1  # an estimate, at least 1
    max_tokens: int = 0  # 0 when the request sets no limit
    key_name: str = ""  # of the client's key, when keys are configured
    session_endpoint: str = ""  # the name of the endpoint that its session is bound to

    label: str = ""  # the model, from a bounded set
    blocks: Sequence[int] = ()  # the prompt's, last first
    place: Place | None = None  # where it comes from
    size: int = 0  # of the body
    pinned: str = ""  # the one endpoint that holds the stored response it refers to
    computes: bool = True
    dry_run: bool = False
    now: float = 0.0
    waited: float = 0.0  # seconds spent in pre-schedule and admission so far
    # The filters that ran in the current decision, each with what it kept.
    trail: list[tuple[object, Sequence[Endpoint]]] = field(default_factory=list)

    def cached_tokens(self, endpoint: Endpoint) -> float:
        """How many of the prompt's tokens the endpoint is likely to have cached."""
        matched = endpoint.prefixes.match(self.blocks) / self.pool.token_length.bytes_per_token
        return min(matched, self.prompt_tokens - 1)
